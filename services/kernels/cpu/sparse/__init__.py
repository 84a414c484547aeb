"""Sparse and compressed attention. Each token is computed by itself, so that prefill and decode give the same bits."""

from transom.services.kernels.cpu.sparse.launch import CpuSparse

__all__ = ["CpuSparse"]
