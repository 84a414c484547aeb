"""Checkpoints, their configs, and the one decoder that runs them all."""
