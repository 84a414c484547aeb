"""Recurrent layers. Prefill and decode both go token by token, so that they give the same bits."""

from transom.services.kernels.cpu.recurrent.launch import CpuRecurrent

__all__ = ["CpuRecurrent"]
