"""Bounds the time and the memory that reading requests takes, for each of them and for all together."""
