"""Notes what drafts would do to a state, and later does it for the accepted ones, in all layers at once."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from transom.services.kernels.triton.recurrent.state import States, matrix_of, tail_of
from transom.services.kernels.triton.recurrent.tokens import key_channels, value_channels


class Drafts(NamedTuple):
    """The Batch's `draft_depths`, and the arrays of a DraftUpdates. In a kernel they are pointers."""

    depths: Tensor | None
    inputs: Tensor
    keys: Tensor
    updates: Tensor
    decays: Tensor
    tails: int
    """In all layers."""


@triton.jit
def count_drafts(drafts: Drafts, sequence: tl.tensor, decodes: tl.tensor) -> tl.tensor:
    row = sequence + 1
    while tl.load(drafts.depths + row, row < decodes, 0) > 0:
        row += 1
    return row - sequence - 1


@triton.jit
def _place(drafts: Drafts, row: tl.tensor, number: tl.tensor, FOR_EACH_TAIL: tl.constexpr) -> tl.tensor:
    """Count the tails, or the matrices, that come before a row's own in the arrays."""
    return tl.cast(row, tl.int64) * drafts.tails * FOR_EACH_TAIL + number


@triton.jit
def note_inputs(
    drafts: Drafts,
    projected: tl.tensor,
    row: tl.tensor,
    first_tail: tl.tensor,
    key_head: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    source = projected + row * SHAPE.projected_width
    target = drafts.inputs + _place(drafts, row, first_tail + key_head, 1) * SHAPE.tail_channels
    for which in tl.static_range(2):
        keys = key_channels(key_head, which, SHAPE)
        tl.store(target + keys.in_tail, tl.load(source + keys.in_row, keys.inside), keys.inside)
    for head in range(key_head * SHAPE.heads_per_key, (key_head + 1) * SHAPE.heads_per_key):
        values = value_channels(head, tl.arange(0, SHAPE.padded_value), SHAPE)
        tl.store(target + values.in_tail, tl.load(source + values.in_row, values.inside), values.inside)


@triton.jit
def note_update(
    drafts: Drafts,
    row: tl.tensor,
    number: tl.tensor,
    columns: tl.tensor,
    decay: tl.tensor,
    key: tl.tensor,
    update: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """`key` is a column, and `update` a row. Programs that share a decay or a key all write the same."""
    matrix = _place(drafts, row, number, SHAPE.heads_per_key)
    tl.store(drafts.decays + matrix, decay)
    lines = tl.arange(0, SHAPE.padded_key)[:, None]
    is_wanted = (lines < SHAPE.key_size) & (number % SHAPE.heads_per_key == 0)
    tl.store(drafts.keys + matrix // SHAPE.heads_per_key * SHAPE.key_size + lines, key, is_wanted)
    places = drafts.updates + matrix * SHAPE.value_size + columns[None, :]
    tl.store(places, update, (columns < SHAPE.value_size)[None, :])


@triton.jit(do_not_specialize=["pages_per_block"])
def keep_drafts(
    states: States,
    pages_per_block: tl.tensor,
    drafts: Drafts,
    first_rows: tl.tensor,
    last_rows: tl.tensor,
    SHAPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """There is a program for each `COLUMNS` of each matrix of each stream. A tail's first also advances the tail."""
    TILES: tl.constexpr = (SHAPE.value_size + COLUMNS - 1) // COLUMNS
    stream = tl.program_id(1)
    first_row = tl.load(first_rows + stream)
    last_row = tl.load(last_rows + stream)
    if last_row == first_row:
        return
    offset = stream * pages_per_block
    number = tl.program_id(0) // TILES
    lines = tl.arange(0, SHAPE.padded_key)[:, None]
    columns = (tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    places = matrix_of(states, offset, number, SHAPE) + lines * SHAPE.value_size + columns
    inside = (lines < SHAPE.key_size) & (columns < SHAPE.value_size)
    state = tl.zeros(places.shape, tl.float32)
    for row in range(first_row + 1, last_row + 1):
        matrix = _place(drafts, row, number, SHAPE.heads_per_key)
        key = tl.load(drafts.keys + matrix // SHAPE.heads_per_key * SHAPE.key_size + lines, lines < SHAPE.key_size, 0.0)
        update = tl.load(drafts.updates + matrix * SHAPE.value_size + columns, columns < SHAPE.value_size, 0.0)
        if row == first_row + 1:  # It is loaded after the key for the reason that `_step_draft` gives.
            state = tl.load(places, inside, 0.0)
        state *= tl.load(drafts.decays + matrix)
        state += key * update
    tl.debug_barrier()  # Several threads have each loaded the elements of a small matrix.
    tl.store(places, state, inside)

    if tl.program_id(0) % (TILES * SHAPE.heads_per_key) == 0:
        tail = number // SHAPE.heads_per_key
        _push_inputs(tail_of(states, offset, tail, SHAPE), drafts, tail, first_row, last_row, SHAPE)


@triton.jit
def _push_inputs(
    tail: tl.tensor, drafts: Drafts, number: tl.tensor, first_row: tl.tensor, last_row: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """Add the inputs of the rows after the first to a tail, and drop as many of its oldest."""
    AT_ONCE: tl.constexpr = 256
    tokens = tl.arange(0, SHAPE.padded_width)[:, None]
    rows = last_row + 1 - SHAPE.tail_tokens + tokens
    is_new = rows > first_row
    for first in range(0, SHAPE.tail_channels, AT_ONCE):
        channels = first + tl.arange(0, AT_ONCE)[None, :]
        inside = (tokens < SHAPE.tail_tokens) & (channels < SHAPE.tail_channels)
        places = tail + tokens * SHAPE.tail_channels + channels
        old = tl.load(places + (last_row - first_row) * SHAPE.tail_channels, inside & ~is_new)
        new = tl.load(drafts.inputs + _place(drafts, rows, number, 1) * SHAPE.tail_channels + channels, inside & is_new)
        tl.debug_barrier()  # Other threads have been reading what this one overwrites.
        tl.store(places, tl.where(is_new, new, old), inside)
