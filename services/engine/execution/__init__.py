"""Runs steps on the devices: the model runner, the sampler, CUDA graphs, the rank group and their threads."""
