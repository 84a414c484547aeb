"""Recurrent layers."""

import torch

from transom.services.kernels.batch import Batch
from transom.services.kernels.cpu.jit import Array
from transom.services.kernels.cpu.team import Team
from transom.services.kernels.recurrent import Recurrence


class CpuRecurrent:
    def __init__(self, team: Team, dtype: torch.dtype) -> None:
        self._team = team
        self._dtype = dtype

    def scan(self, projected: Array, layer: Recurrence[Array], batch: Batch[Array], pool: Array) -> Array:
        raise NotImplementedError
