"""Turns the options' `auto` values into a device, a dtype and a backend."""

import os
import re
from typing import Any

import torch

from transom import TransomError
from transom.services.engine.options import Share
from transom.services.kernels.backend import Backend
from transom.services.kernels.plain import TorchBackend

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def share_of_cores(share: Share) -> int:
    return max(1, len(os.sched_getaffinity(0)) // share.workers)


def choose_device(name: str, share: Share) -> torch.device:
    """Unless one is named, workers take the GPUs in turn. All stay visible, so UCX can copy between them."""
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::([0-9]+))?", name)):
        raise TransomError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    gpus = torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if int(match[1] or 0) >= gpus:
        raise TransomError(f"--device is {name}, but torch sees {gpus} GPUs")
    return torch.device("cuda", int(match[1] or share.place % gpus))


def choose_dtype(name: str, checkpoint_dtype: str) -> torch.dtype:
    if (name := checkpoint_dtype if name == "auto" else name) not in _DTYPES:
        raise TransomError(f"the checkpoint's dtype {name} is not supported; choose one with --dtype")
    return _DTYPES[name]


def choose_backend(name: str, device: torch.device) -> str:
    if name == "auto":
        return "cpu" if device.type == "cpu" else "torch"
    if name == "cpu" and device.type != "cpu":
        raise TransomError(f"--backend cpu cannot run on --device {device}")
    return name


def create_backend(name: str, device: torch.device, dtype: torch.dtype, threads: int) -> Backend[Any]:
    torch.set_num_threads(threads)
    if name == "cpu":
        from transom.services.kernels.cpu.backend import CpuBackend

        return CpuBackend(dtype, threads)
    return TorchBackend(device, dtype)
