"""Runs steps on the devices: the model runner, CUDA graphs, sampling, and the ranks and stages of a replica."""
