"""Sparse and compressed attention: the compressors, the indexer's scores and choice, and attention to entries."""

from transom.services.kernels.triton.sparse.launch import TritonSparse

__all__ = ["TritonSparse"]
