"""The cpu backend's `LoraKernels`, and the packing of adapters' weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from transom.services.kernels.cpu.cores import FixedCores
from transom.services.kernels.cpu.huge_pages import HugePages
from transom.services.kernels.cpu.intrinsics import LANES
from transom.services.kernels.cpu.jit import Array
from transom.services.kernels.cpu.lora import kernels
from transom.services.kernels.cpu.lora.intrinsics import STRIP, VECTORS
from transom.services.kernels.cpu.team import Team
from transom.services.kernels.lora import LoraRows, LoraWeights


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _strips_of(module: LoraWeights) -> list[Tensor]:
    """Return A and B, padded with zeros, with their axes in the order in which the kernel reads them."""
    rank, inputs = module.a.shape
    a = functional.pad(module.a, (0, -inputs % LANES, 0, -rank % VECTORS))
    b = functional.pad(module.b, (0, 0, 0, -len(module.b) % STRIP))
    return [a.reshape(len(a) // VECTORS, VECTORS, -1, LANES).transpose(1, 2), b.reshape(-1, STRIP, rank).mT]


class CpuLoraTable:
    def __init__(self, weights: Tensor, stored: Array, outputs: Sequence[int], most_rank: int, team: Team) -> None:
        """`weights` has a flat row for each slot, and `stored` is the kernels' view of it."""
        self._weights = weights
        self._stored = stored
        self._ranks = np.zeros((len(weights), len(outputs)), np.int64)
        self._scales = np.zeros((len(weights), len(outputs)), np.float32)
        self._widths = np.array(outputs, np.int64)
        self._padded_rank = _round_up(most_rank, VECTORS)
        self._team = team
        self.nbytes = weights.nbytes

    def write(self, slot: int, parts: Sequence[LoraWeights | None]) -> None:
        matrices = [matrix for part in parts if part is not None for matrix in _strips_of(part)]
        start = 0
        for matrix in matrices:
            self._weights[slot].narrow(0, start, matrix.numel()).view(matrix.shape).copy_(matrix)
            start += matrix.numel()
        self._ranks[slot] = [0 if part is None else len(part.a) for part in parts]
        self._scales[slot] = [0.0 if part is None else part.scale for part in parts]

    def add(self, x: Array, out: Array, rows: LoraRows[Array]) -> None:
        shrunk = np.empty((len(x) + self._team.most_threads, self._padded_rank), np.float32)
        self._team.launch(kernels.add, x, *rows, self._stored, self._ranks, self._scales, self._widths, shrunk, out)


@dataclass(frozen=True)
class CpuLora:
    team: Team
    memory: HugePages
    dtype: torch.dtype
    as_array: Callable[[Tensor], Array]

    def table(self, slots: int, inputs: int, outputs: Sequence[int], most_rank: int) -> CpuLoraTable:
        a_size = _round_up(most_rank, VECTORS) * _round_up(inputs, LANES)
        size = sum(a_size + most_rank * _round_up(width, STRIP) for width in outputs)
        weights = self.memory.zeros((slots, size), self.dtype)
        return CpuLoraTable(weights, self.as_array(weights), outputs, most_rank, self.team)

    def group(self, row_slots: Array, slots: int) -> LoraRows[Array]:
        rows = LoraRows(np.empty_like(row_slots), np.empty(slots + 1, np.int32))
        self.team.launch(kernels.group, row_slots, *rows)
        return rows

    def compile(self) -> None:
        # The backend's team and memory are for the thread that runs steps.
        own = replace(self, team=Team(FixedCores(1)), memory=HugePages())
        x, out = np.zeros((2, 1, 1), np.float32)
        own.table(1, 1, [1], 1).add(x, out, own.group(np.zeros(1, np.int32), 1))
