"""Takes the states of a model's recurrent layers through the drafts that are accepted: see kernels/recurrent.py."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np
import torch
from torch import Tensor

from transom.services.kernels.backend import Backend
from transom.services.kernels.batch import Array, Batch, Indices
from transom.services.kernels.recurrent import DraftRuns, DraftUpdates, StateSlot
from transom.services.models.layers.specs import DecoderSpec, RecurrentSpec
from transom.services.models.loading.shard import Shard


@dataclass(frozen=True)
class DraftStates(Generic[Array]):
    backend: Backend[Array]
    updates: DraftUpdates[Array]
    pages_per_block: int

    def runs_of(self, batch: Batch[Indices]) -> DraftRuns[Indices] | None:
        """What `keep` needs of a batch, on the host. None if it has no drafts."""
        depths = batch.draft_depths
        if depths is None or not depths.any():
            return None
        last_draft = depths.nonzero()[0][-1]
        first_rows = np.flatnonzero(depths[:last_draft] == 0).astype(np.int32)
        offsets = batch.table_offsets[self.updates.slot.group, first_rows]
        return DraftRuns(first_rows, batch.page_table[offsets[:, None] + np.arange(self.pages_per_block)])

    def keep(self, runs: DraftRuns[Tensor], last_rows: Tensor, pools: Sequence[Array]) -> None:
        """Queue the accepted drafts' updates, before the next forward pass and before any copy of a state.

        `last_rows` is int32, and has the last row that was kept for each of the batch's streams in turn.
        """
        array = self.backend.array
        pool = pools[self.updates.slot.group]
        self.backend.recurrent.keep_drafts(self.updates, runs.converted(array), array(last_rows), pool)


def draft_states_for(shard: Shard[Array], spec: DecoderSpec, slots: Sequence[object]) -> DraftStates[Array] | None:
    """None if the worker verifies no drafts, or the model has no recurrent layer."""
    state_slots = [slot for slot in slots if isinstance(slot, StateSlot)]
    if not shard.most_decode_rows or not state_slots:
        return None
    # The layers are all of one group, and so of one shape.
    mixer = next(layer.mixer for layer in spec.layers if isinstance(layer.mixer, RecurrentSpec))
    slot = state_slots[0]
    tails = len(state_slots) * mixer.key_heads // shard.for_mixers.ranks.count
    matrices = tails * mixer.values_per_key
    backend = shard.backend

    def for_each_row(*shape: int, dtype: torch.dtype = torch.float32) -> Array:
        return backend.array(torch.empty(shard.most_decode_rows, *shape, dtype=dtype))

    tail_channels = 2 * mixer.key_size + mixer.channels_per_head("v")
    updates = DraftUpdates(
        slot=slot,
        tail_tokens=mixer.convolution_width - 1,
        inputs=for_each_row(tails, tail_channels, dtype=backend.activation_dtype),
        keys=for_each_row(tails, mixer.key_size),
        updates=for_each_row(matrices, mixer.value_size),
        decays=for_each_row(matrices),
    )
    return DraftStates(backend, updates, slot.tail_column + -(-tails // slot.tails_per_page))
