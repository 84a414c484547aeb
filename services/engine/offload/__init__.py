"""Copies blocks between the device, host memory and the disk."""
