"""A whole fleet in one thread, replayable from a seed: the real logic, on a fake clock, link and model."""
