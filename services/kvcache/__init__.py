"""Bookkeeping for the paged KV cache, in integers only: the tensors belong to the engine.

Start with `manager`, which explains how the parts work together.
"""
