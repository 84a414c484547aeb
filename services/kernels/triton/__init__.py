"""The `triton` backend, for NVIDIA GPUs."""
