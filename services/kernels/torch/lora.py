"""The reference for `kernels.lora`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from transom.services.kernels.batch import NO_ADAPTER
from transom.services.kernels.lora import LoraRows, LoraTable, LoraWeights


def _send(source: Tensor, target: Tensor) -> None:
    """Queue a copy behind the steps that are on the device, without waiting for them."""
    staged = torch.empty(source.shape, dtype=target.dtype, pin_memory=target.is_cuda).copy_(source)
    target.copy_(staged, non_blocking=True)


class TorchLoraTable:
    def __init__(
        self, slots: int, inputs: int, outputs: Sequence[int], most_rank: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._outputs = list(outputs)
        self._a = torch.zeros(slots, len(outputs), most_rank, inputs, device=device, dtype=dtype)
        self._b = torch.zeros(slots, most_rank, sum(outputs), device=device, dtype=dtype)
        self._ranks = torch.zeros(slots, len(outputs), device=device, dtype=torch.int32)
        self._scales = torch.zeros(slots, len(outputs), device=device, dtype=torch.float32)
        self.nbytes = self._a.nbytes + self._b.nbytes

    def write(self, slot: int, parts: Sequence[LoraWeights | None]) -> None:
        columns = self._b[slot].split_with_sizes(self._outputs, dim=1)
        for a, b, part in zip(self._a[slot], columns, parts, strict=True):
            if part is not None:
                _send(part.a, a[: len(part.a)])
                _send(part.b.T, b[: len(part.a)])
        _send(torch.tensor([0 if part is None else len(part.a) for part in parts]), self._ranks[slot])
        _send(torch.tensor([0.0 if part is None else part.scale for part in parts]), self._scales[slot])

    def add(self, x: Tensor, out: Tensor, rows: LoraRows[Tensor]) -> None:
        out_parts = out.split_with_sizes(self._outputs, dim=1)
        for slot, (start, end) in enumerate(pairwise(rows.starts.tolist())):
            own = rows.order[start:end]
            b_parts = self._b[slot].split_with_sizes(self._outputs, dim=1)
            for part, rank in enumerate(self._ranks[slot].tolist()):
                if rank and start < end:
                    shrunk = x[own].float() @ self._a[slot, part, :rank].float().T * self._scales[slot, part]
                    adapted = out_parts[part][own] + shrunk @ b_parts[part][:rank].float()
                    out_parts[part][own] = adapted.to(out.dtype)


@dataclass(frozen=True)
class TorchLora:
    device: torch.device
    dtype: torch.dtype

    def table(self, slots: int, inputs: int, outputs: Sequence[int], most_rank: int) -> LoraTable[Tensor]:
        return TorchLoraTable(slots, inputs, outputs, most_rank, self.device, self.dtype)

    def group(self, row_slots: Tensor, slots: int) -> LoraRows[Tensor]:
        in_order, order = torch.where(row_slots == NO_ADAPTER, slots, row_slots).sort(stable=True)
        each_slot = torch.arange(slots + 1, device=row_slots.device, dtype=row_slots.dtype)
        return LoraRows(order.int(), torch.searchsorted(in_order, each_slot, out_int32=True))

    def compile(self) -> None:
        pass
