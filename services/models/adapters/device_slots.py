"""A rank's adapter slots, and the projections that add what those hold to the base's product."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor

from transom.services.kernels.backend import Backend, Layers
from transom.services.kernels.batch import NO_ADAPTER, Array, Batch
from transom.services.kernels.lora import LoraRows, LoraTable, LoraWeights
from transom.services.models.adapters.adapter import Adapter, HostTensor
from transom.services.models.adapters.targets import HEAD
from transom.services.models.loading.cuts import Cut, Selection


class _Switch:
    """Calls whatever was last assigned to its `__call__`, with no Python frame in between.

    So a step without adapters runs the very code that it would if there were no slots.
    """

    __slots__ = ("__call__",)
    __call__: Any


class DeviceSlots(Generic[Array]):
    """Layers register their projections as they load. Memory is taken by `allocate`, or with the first adapter."""

    def __init__(self, backend: Backend[Array], count: int, max_rank: int) -> None:
        self.backend = backend
        self.count = count
        self.max_rank = max_rank
        self.is_allocated = False
        self.rows: LoraRows[Array]
        self._row_slots: Array
        self._rows_by_head: dict[int, LoraRows[Array]] = {}
        self._sites: list[_Site[Array]] = []
        self._adapts_head = [False] * count

    # While the model loads

    def adaptable(self, projection: Callable[[Any], Any], cuts: Sequence[Cut]) -> Callable[[Any], Any]:
        return self._register(_Site(self, projection, cuts))

    def adaptable_by_head(
        self, projection: Callable[[Tensor], Tensor], cuts: Sequence[Cut], is_transposed: bool
    ) -> Callable[[Tensor], Tensor]:
        return self._register(_SiteByHead(self, projection, cuts, is_transposed))

    def selecting(self, layers: Layers[Array]) -> Layers[Array]:
        """Let layers group their rows themselves, so that a replay of them does it too."""

        def run(residual: Array, extra: Array | None, batch: Batch[Array], pools: Sequence[Array]) -> Array | None:
            if batch.adapter_slots is not None:
                self.select(batch.adapter_slots)
            return layers(residual, extra, batch, pools)

        return run

    def _register(self, site: "_Site[Array]") -> _Switch:
        self._sites.append(site)
        return site.switch

    # Between steps

    def allocate(self) -> None:
        for site in self._sites:
            site.allocate()
        self.is_allocated = True

    @property
    def nbytes(self) -> int:
        return sum(site.table.nbytes for site in self._sites) if self.is_allocated else 0

    def rehearse(self, adapter: Adapter) -> None:
        """On a CPU, do what makes first uses slow: compile the kernels, and have the system map each slot's pages.

        Any thread may call this while steps run, but only before the first `write`.
        """
        self.backend.lora.compile()
        if not self.is_allocated:
            self.allocate()
        for site, slot in product(self._sites, range(self.count)):
            site.write(slot, adapter)

    def write(self, slot: int, adapter: Adapter) -> None:
        """Copy this rank's part of an adapter into a slot, behind the steps that are queued."""
        if not self.is_allocated:
            self.allocate()
        for site in self._sites:
            site.write(slot, adapter)
        self._adapts_head[slot] = HEAD in adapter.updates

    @property
    def adapts_head(self) -> bool:
        return any(self._adapts_head)

    # During a step

    @contextmanager
    def applied(self, row_slots: Array) -> Iterator[None]:
        """Within this, projections add to each row what its slot holds."""
        self.select(row_slots)
        for site in self._sites:
            site.switch.__call__ = site.adapted
        try:
            yield
        finally:
            for site in self._sites:
                site.switch.__call__ = site.base

    def select(self, row_slots: Array) -> None:
        self._row_slots = row_slots
        self.rows = self.backend.lora.group(row_slots, self.count)
        self._rows_by_head.clear()

    def rows_by_head(self, heads: int) -> LoraRows[Array]:
        """With a row for each token and head, and a slot for each adapter and head."""
        if heads not in self._rows_by_head:
            slots = self.backend.tensor(self._row_slots)[:, None]
            each_head = torch.arange(heads, dtype=slots.dtype, device=slots.device)
            by_head = torch.where(slots == NO_ADAPTER, NO_ADAPTER, slots * heads + each_head)
            row_slots = self.backend.array(by_head.flatten())
            self._rows_by_head[heads] = self.backend.lora.group(row_slots, self.count * heads)
        return self._rows_by_head[heads]


class _Site(Generic[Array]):
    """One projection, with its table."""

    table: LoraTable[Array]

    def __init__(self, slots: DeviceSlots[Array], base: Callable[[Any], Any], cuts: Sequence[Cut]) -> None:
        self.base = base
        self.switch = _Switch()
        self.switch.__call__ = base
        self._slots = slots
        self._cuts = cuts

    def allocate(self) -> None:
        slots = self._slots
        outputs = [len(cut.rows) for cut in self._cuts]
        self.table = slots.backend.lora.table(slots.count, len(self._cuts[0].columns), outputs, slots.max_rank)

    def write(self, slot: int, adapter: Adapter) -> None:
        self.table.write(slot, [_weights_for(cut, adapter) for cut in self._cuts])

    def adapted(self, x: Any) -> Any:
        output = self.base(x)
        self.table.add(x, output, self._slots.rows)
        return output


class _SiteByHead(_Site[Array]):
    """MLA's absorbed matrices. The kernels take each head of a slot for a slot of its own."""

    def __init__(
        self, slots: DeviceSlots[Array], base: Callable[[Any], Any], cuts: Sequence[Cut], is_transposed: bool
    ) -> None:
        super().__init__(slots, base, cuts)
        self._is_transposed = is_transposed

    def allocate(self) -> None:
        slots = self._slots
        _, rows, columns = self._cuts[0]
        inputs, outputs = (rows, columns) if self._is_transposed else (columns, rows)
        self.table = slots.backend.lora.table(
            slots.count * len(self._cuts), len(inputs), [len(outputs)], slots.max_rank
        )

    def write(self, slot: int, adapter: Adapter) -> None:
        for index, cut in enumerate(self._cuts, start=slot * len(self._cuts)):
            weights = _weights_for(cut, adapter)
            if weights is not None and self._is_transposed:
                weights = LoraWeights(weights.b.T, weights.a.T, weights.scale)
            self.table.write(index, [weights])

    def adapted(self, x: Tensor) -> Tensor:
        array = self._slots.backend.array
        output: Tensor = self.base(x).contiguous()
        rows = self._slots.rows_by_head(len(self._cuts))
        self.table.add(array(x.contiguous().flatten(0, 1)), array(output.flatten(0, 1)), rows)
        return output


def as_tensor(stored: HostTensor) -> Tensor:
    tensor = torch.from_numpy(stored)
    return tensor.view(torch.bfloat16) if stored.dtype == np.uint16 else tensor


def _weights_for(cut: Cut, adapter: Adapter) -> LoraWeights | None:
    """A rank with some columns has all of B, so the all-reduce of the base's terms adds up the adapter's too."""
    update = adapter.updates.get(cut.name)
    if update is None:
        return None
    a = as_tensor(update.a)[:, _as_index(cut.columns)]
    return LoraWeights(a, as_tensor(update.b)[_as_index(cut.rows)], update.scale)


def _as_index(selection: Selection) -> slice | Tensor:
    return slice(selection.start, selection.stop, selection.step) if isinstance(selection, range) else selection
