"""Runs the sublayers of one stage in order. Without a pipeline, the last stage has them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import torch

from transom.services.kernels.backend import Backend
from transom.services.kernels.batch import Array, Batch
from transom.services.kernels.hyper_connections import Reader
from transom.services.models.layers.sublayers import MixerFront, Pass, Sublayer
from transom.services.models.loading.cuts import Adapting
from transom.services.models.loading.projections import Projection


@dataclass(frozen=True)
class Ending(Generic[Array]):
    """All that follows the last write to the cache. Only the rows whose hidden state is wanted need it."""

    backend: Backend[Array]
    mixer_output: Projection[Array]
    sublayers: list[Sublayer[Array]]
    read: Reader[Array]
    """With the final norm."""
    reads_pass: bool
    """Some sublayer needs more of a token than its residual: another layer's KV, its own input, or its id."""
    adapters: Adapting | None = None

    def __call__(self, residual: Any, mixed: Any, step: Pass) -> Any:
        batch = step.batch
        rows = batch.output_rows
        is_every_row_in_order = batch.decodes == len(rows) == len(residual)
        if is_every_row_in_order:
            return self._run(residual, mixed, step)
        # A scored prompt wants all of its rows, and they attend faster together than each on its own.
        if self.reads_pass and len(rows) >= len(batch.query_starts):
            return self._run(residual, mixed, step)[rows]
        if self.adapters is not None and batch.adapter_slots is not None:
            self.adapters.select(batch.adapter_slots[rows])
        if not self.reads_pass:
            return self._run(residual[rows], mixed[rows], step)
        extra = None if step.extra is None else step.extra[rows]
        return self._run(residual[rows], mixed[rows], Pass(self._as_decodes(batch), step.pools, extra))

    def _run(self, residual: Array, mixed: Array, step: Pass) -> Any:
        update: Array | None = self.mixer_output(mixed)
        for sublayer in self.sublayers:
            update = sublayer(residual, update, step)
        return self.read(residual, update)

    def _as_decodes(self, batch: Batch[Any]) -> Batch[Array]:
        """Make each output row a sequence with a single token, which reads the pages that it would have read."""
        rows = batch.output_rows
        table_offsets = self.backend.tensor(batch.table_offsets)
        sequences = self.backend.tensor(batch.sequence_of_token[rows])
        starts: Any = self.backend.array(torch.arange(len(rows) + 1, dtype=torch.int32, device=sequences.device))
        return Batch(
            tokens=batch.tokens[rows],
            positions=batch.positions[rows],
            sequence_of_token=starts[:-1],
            query_starts=starts,
            output_rows=starts[:-1],
            table_offsets=self.backend.array(table_offsets.index_select(1, sequences)),
            page_table=batch.page_table,
            decodes=len(rows),
        )


@dataclass(frozen=True)
class LayerStack(Generic[Array]):
    """The last stage's layers, cut at the last write to the cache. A decoder that only makes KV has no ending."""

    sublayers: list[Sublayer[Array]]
    last_writer: MixerFront[Array]
    ending: Ending[Array] | None

    def __call__(self, residual: Array, extra: Array | None, batch: Batch[Any], pools: Sequence[Array]) -> Any:
        step = Pass(batch, pools, extra)
        update = None
        for sublayer in self.sublayers:
            update = sublayer(residual, update, step)
        stored = self.last_writer.store(residual, update, step)
        if self.ending is None or len(batch.output_rows) == 0:
            return None
        return self.ending(residual, self.last_writer.mixer.attend(stored, step), step)


@dataclass(frozen=True)
class UncutStack(Generic[Array]):
    """The last stage's layers, where a head needs every token's state from beyond the last write to the cache."""

    sublayers: list[Sublayer[Array]]
    later: list[Sublayer[Array]]
    """Those after the last feature."""
    read: Reader[Array] | None
    """With the final norm. None if neither the features nor any output row need it."""
    is_read_tapped: bool

    def __call__(self, residual: Any, extra: Array | None, batch: Batch[Any], pools: Sequence[Array]) -> Any:
        step = Pass(batch, pools, extra)
        update = None
        for sublayer in self.sublayers:
            update = sublayer(residual, update, step)
        rows = batch.output_rows
        if self.read is None or not (len(rows) or self.is_read_tapped):
            return None
        for sublayer in self.later:
            update = sublayer(residual, update, step)
        hidden: Any = self.read(residual, update)
        if len(rows) == 0:
            return None
        is_every_row_in_order = batch.decodes == len(rows) == len(residual)
        return hidden if is_every_row_in_order else hidden[rows]


@dataclass(frozen=True)
class EarlierStack(Generic[Array]):
    """The layers of a stage before the last. It returns the residual, with the last update in it."""

    sublayers: list[Sublayer[Array]]
    add_update: Callable[[Array, Array], object]

    def __call__(self, residual: Array, extra: Array | None, batch: Batch[Any], pools: Sequence[Array]) -> Array:
        step = Pass(batch, pools, extra)
        update = None
        for sublayer in self.sublayers:
            update = sublayer(residual, update, step)
        if update is not None:
            self.add_update(residual, update)
        return residual
