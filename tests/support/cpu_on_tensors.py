"""The cpu backend, called as `kernel_cases` and `sparse_cases` call the others."""

from dataclasses import is_dataclass, replace

import numpy as np
import torch

from transom.services.kernels.cpu.backend import CpuBackend
from transom.services.kernels.cpu.cores import FixedCores
from transom.services.kernels.hyper_connections import HyperConnection

_STORED_AS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}


class OnTensors:
    """Has the methods of `kernels`, but they take and return tensors."""

    def __init__(self, kernels):
        self._kernels = kernels

    def __getattr__(self, name):
        return on_tensors(getattr(self._kernels, name))


class CpuOnTensors(OnTensors):
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, threads=1):
        backend = CpuBackend(self.dtype, FixedCores(threads))
        super().__init__(backend)
        self.sparse = OnTensors(backend.sparse)
        self.moe = OnTensors(backend.moe)
        self.hyper_connections = OnTensors(backend.hyper_connections)


def on_tensors(value):
    """The same value with a tensor in place of each array, or the same function for tensors."""
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    if isinstance(value, list | tuple):
        return [on_tensors(each) for each in value]
    if callable(value):
        return lambda *arguments: on_tensors(value(*map(on_arrays, arguments)))
    return value


def on_arrays(value):
    """The same value, with a NumPy view in place of each tensor."""
    if isinstance(value, torch.Tensor):
        return value.view(_STORED_AS.get(value.dtype, value.dtype)).numpy()
    if isinstance(value, list):
        return [on_arrays(each) for each in value]
    if is_dataclass(value) and not isinstance(value, HyperConnection):  # which has tensors on every backend
        return replace(value, **{name: on_arrays(field) for name, field in vars(value).items()})
    return value
