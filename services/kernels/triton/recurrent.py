"""Recurrent layers."""

import torch
from torch import Tensor

from transom.services.kernels.batch import Batch
from transom.services.kernels.recurrent import Recurrence


class TritonRecurrent:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def scan(self, projected: Tensor, layer: Recurrence[Tensor], batch: Batch[Tensor], pool: Tensor) -> Tensor:
        raise NotImplementedError
