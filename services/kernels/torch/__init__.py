"""The `torch` backend, which is the reference for the others."""
