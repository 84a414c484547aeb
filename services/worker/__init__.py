"""Composes a worker from an engine and its roles, and changes it between context and generation."""
