"""Turns the options' `auto` values into a device, a dtype and a backend."""

import os
from typing import Any

import torch

from transom import TransomError
from transom.services.kernels.backend import Backend
from transom.services.kernels.plain import TorchBackend

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def available_cores() -> int:
    return len(os.sched_getaffinity(0))


def gpu_count() -> int:
    return torch.cuda.device_count()


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if gpu_count() else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (name == kind or index.isdecimal())):
        raise TransomError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and int(index or 0) >= gpu_count():
        raise TransomError(f"--device is {name}, but torch sees {gpu_count()} GPUs")
    return torch.device("cpu") if kind == "cpu" else torch.device("cuda", int(index or 0))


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
