"""Recurrent layers: a fused step for decodes, and a chunked scan for prefill."""

from transom.services.kernels.triton.recurrent.launch import TritonRecurrent

__all__ = ["TritonRecurrent"]
