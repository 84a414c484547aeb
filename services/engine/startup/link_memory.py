"""Presents a rank's pool to its link."""

import torch

from transom.services.engine.startup.sizing import Staging
from transom.transceiver.ucx.gpu_memory import GpuMemory
from transom.transceiver.ucx.memory import HostMemory, Memory


def link_memory(pool: torch.Tensor, staging: Staging) -> Memory:
    """Allocate staging buffers on the pool's device."""
    if pool.is_cuda:
        return GpuMemory(pool, staging.buffers, staging.buffer_bytes)
    return HostMemory(pool.numpy(), staging.buffers, staging.buffer_bytes)
