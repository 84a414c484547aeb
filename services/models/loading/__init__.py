"""Finds a checkpoint, and reads each rank's share of its tensors."""
