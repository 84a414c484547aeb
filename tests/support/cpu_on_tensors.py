"""The cpu backend, called as `kernel_cases` calls the others."""

from dataclasses import is_dataclass, replace

import numpy as np
import torch

from transom.services.kernels.cpu.backend import CpuBackend
from transom.services.kernels.cpu.cores import FixedCores


class CpuOnTensors:
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, threads=1):
        self._backend = CpuBackend(self.dtype, FixedCores(threads))

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self._backend, name)(*map(on_arrays, arguments))
            return torch.from_numpy(result) if isinstance(result, np.ndarray) else result

        return call


def on_arrays(value):
    """The same value, with a NumPy view in place of each tensor."""
    if isinstance(value, torch.Tensor):
        return value.numpy()
    if isinstance(value, list):
        return [on_arrays(each) for each in value]
    if is_dataclass(value):
        return replace(value, **{name: on_arrays(field) for name, field in vars(value).items()})
    return value
