"""Numba kernels whose results do not depend on batch, chunk size or thread count."""
