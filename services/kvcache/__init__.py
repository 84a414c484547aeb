"""Bookkeeping for the paged KV cache. Integers only: the tensor belongs to the engine."""
