"""Turns logits into tokens, on the first rank's device. sampler.py has the order of the parts."""
