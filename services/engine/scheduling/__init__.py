"""Decides which sequences get blocks, and which of their tokens each step runs."""
