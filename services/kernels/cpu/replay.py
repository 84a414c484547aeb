"""Replays the kernels of a decode step without Python, as a CUDA graph does on a GPU.

For a small model and a few streams, launching kernels takes a quarter of the time of running them, and holds the GIL,
which the scheduler needs meanwhile. So the first such step is recorded, and its arrays are kept. Later steps
overwrite its inputs, and repeat the same calls on the same memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from transom.services.kernels.backend import Layers
from transom.services.kernels.batch import Batch
from transom.services.kernels.cpu.attention import keys_to_hold
from transom.services.kernels.cpu.jit import Array
from transom.services.kernels.cpu.team import Tape, Team

# A tape keeps every activation of its step. For a larger step that costs more, and launching matters less.
MOST_STREAMS = 4
_MOST_RESIDUAL_ELEMENTS = 4096
# Drafts make a step hardly any longer, so launching matters as much with them.
_MOST_ROWS_WITH_DRAFTS = 12
_MOST_ELEMENTS_WITH_DRAFTS = 8192


@dataclass(frozen=True)
class _Recording:
    tape: Tape
    residual: Array
    update: Array | None
    batch: Batch[Array]
    pools: Sequence[Array]
    most_keys: int
    """What attention's scratch has room for."""
    hidden: Array

    def fits(self, batch: Batch[Array], pools: Sequence[Array]) -> bool:
        has_table = len(batch.page_table) <= len(self.batch.page_table)
        return pools is self.pools and has_table and keys_to_hold(batch.positions) <= self.most_keys


def _kind_of(batch: Batch[Array]) -> tuple[int, bool, bool]:
    """Steps of one kind launch the same kernels."""
    return batch.decodes, batch.adapter_slots is not None, batch.draft_depths is not None


def _is_small(residual: Array, batch: Batch[Array]) -> bool:
    rows, width = residual.shape
    streams = rows if batch.draft_depths is None else rows - np.count_nonzero(batch.draft_depths)
    has_few_rows = rows <= _MOST_ROWS_WITH_DRAFTS and residual.size <= _MOST_ELEMENTS_WITH_DRAFTS
    return bool(has_few_rows and streams <= MOST_STREAMS and streams * width <= _MOST_RESIDUAL_ELEMENTS)


class ReplayedLayers:
    """Computes what `layers` does, to the last bit."""

    def __init__(self, layers: Layers[Any], team: Team) -> None:
        self._layers = layers
        self._team = team
        self._is_replayable = True
        self._by_kind: dict[tuple[int, bool, bool], _Recording] = {}
        team.replay(Tape())  # so that no request waits for the compiler

    def __call__(self, residual: Array, update: Array | None, batch: Batch[Array], pools: Sequence[Array]) -> Array:
        only_decodes = batch.decodes == len(batch.output_rows) == len(residual)
        if not (only_decodes and self._is_replayable and _is_small(residual, batch)):
            return self._layers(residual, update, batch, pools)

        recording = self._by_kind.get(_kind_of(batch))
        if recording is None or not recording.fits(batch, pools):
            return self._record(residual, update, batch, pools)

        recording.residual[:] = residual
        if recording.update is not None:
            recording.update[:] = update
        for kept, given in zip(recording.batch.arrays().values(), batch.arrays().values(), strict=True):
            kept[: len(given)] = given
        self._team.replay(recording.tape)
        return recording.hidden.copy()

    def _record(self, residual: Array, update: Array | None, batch: Batch[Array], pools: Sequence[Array]) -> Array:
        # Recordings for fewer keys would keep scratch alive that attention has outgrown.
        keys = keys_to_hold(batch.positions)
        self._by_kind = {kind: each for kind, each in self._by_kind.items() if each.most_keys >= keys}
        # The page table grows with the sequences.
        own_batch = replace(batch.converted(np.copy), page_table=np.tile(batch.page_table, 2))
        with self._team.recording() as tape:
            hidden: Array = self._layers(residual, update, own_batch, pools)
        self._is_replayable = tape.is_complete
        if tape.is_complete:
            self._by_kind[_kind_of(batch)] = _Recording(tape, residual, update, own_batch, pools, keys, hidden)
        return hidden.copy()
