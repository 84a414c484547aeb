"""Adds the rows of drafts to a step. Each is a decode of its own, behind the row of the token before it.

slot        3              5     8
row       │ a │ d1 │ d2 │  b  │  c │ d1 │ a prompt's chunk ...
depth       0   1    2     0     0   1
"""

from dataclasses import replace

import numpy as np

from transom.services.engine.scheduling.decode_batch import Slots
from transom.services.engine.step import Drafting, SampledRows, Step
from transom.services.engine.tiles import tile_rows
from transom.services.kernels.batch import Batch, Indices


def with_drafts(step: Step, drafting: Drafting, draft_tokens: Indices) -> Step:
    """`draft_tokens` has a line of drafts for each of the drafting's slots."""
    batch = step.batch
    assert batch is not None
    if not drafting.to_verify.any():
        return replace(with_no_drafts(step), drafting=drafting)

    decodes = step.tokens - step.prefill_tokens
    batch = _batch_with_drafts(batch, drafting.to_verify[:decodes], draft_tokens)
    places, depths = rows_of(drafting.to_verify)
    slots, positions, tenancies, _ = step.sampled
    sampled = SampledRows(slots[places], positions[places] + depths, tenancies[places])
    tiles = tile_rows(step.chunks, first_row=len(batch.tokens) - step.prefill_tokens)
    return replace(step, batch=batch, sampled=sampled, tiles=tiles, drafting=drafting)


def with_no_drafts(step: Step) -> Step:
    """Give the batch its `draft_depths` all the same, since graphs and replays were recorded with them."""
    if step.batch is None:
        return step
    return replace(step, batch=replace(step.batch, draft_depths=np.zeros(len(step.batch.query_starts) - 1, np.int32)))


def pending_drafts(slots: Slots, most_drafts: int, capacity: int) -> Indices:
    """What stands for each slot's drafts while they are on the device: see execution/drafting/pending.py."""
    lines = np.arange(1, most_drafts + 1)
    elements: Indices = (slots[:, None] + lines * capacity).astype(np.int32)
    return ~elements


def rows_of(drafts: Indices) -> tuple[Indices, Indices]:
    """Given how many drafts each slot has, return for each row its slot's place among them, and its depth."""
    places = np.arange(len(drafts), dtype=np.int32).repeat(drafts + 1)
    return places, np.arange(len(places), dtype=np.int32) - first_rows(drafts)[places]


def first_rows(drafts: Indices) -> Indices:
    """Each slot's row of depth 0."""
    rows = drafts + 1
    firsts: Indices = rows.cumsum(dtype=np.int32) - rows
    return firsts


def _batch_with_drafts(batch: Batch[Indices], drafts: Indices, draft_tokens: Indices) -> Batch[Indices]:
    """`drafts` has a count for each of the batch's first sequences, which are decodes."""
    decodes = len(drafts)
    places, depths = rows_of(drafts)
    added = len(places) - decodes
    rows = np.arange(len(places), dtype=np.int32)
    sequences = np.concatenate([places, np.arange(decodes, len(batch.query_starts) - 1)])

    def before_chunks(of_decodes: Indices, of_all: Indices, shift: int = 0) -> Indices:
        return np.concatenate([of_decodes, of_all[decodes:] + shift])

    return replace(
        batch,
        tokens=before_chunks(np.where(depths, draft_tokens[places, depths - 1], batch.tokens[places]), batch.tokens),
        positions=before_chunks(batch.positions[places] + depths, batch.positions),
        sequence_of_token=before_chunks(rows, batch.sequence_of_token, added),
        query_starts=before_chunks(rows, batch.query_starts, added),
        output_rows=before_chunks(rows, batch.output_rows, added),
        table_offsets=batch.table_offsets.take(sequences, axis=1),
        decodes=batch.decodes + added,
        draft_depths=np.concatenate([depths, np.zeros(len(sequences) - len(depths), np.int32)]),
    )
