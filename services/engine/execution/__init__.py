"""Runs a step on the devices: the model runner, the sampler, CUDA graphs and the group of ranks."""
