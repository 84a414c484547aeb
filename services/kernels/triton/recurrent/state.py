"""How the recurrent kernels find a sequence's matrices and tails.

Those that do begin with a `States`, and then the integers of `SLOT_ARGUMENTS`, which differ between layers.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

SLOT_ARGUMENTS = ["group_start", "first_matrix", "first_tail"]
"""`group_start` is where the group's row starts in the flat `table_offsets`."""


class States(NamedTuple):
    """The pool, and the arrays of the Batch. In a kernel they are pointers."""

    matrices: Tensor
    """The pool as float32."""
    tails: Tensor
    """The pool in the model's dtype."""
    page_table: Tensor
    table_offsets: Tensor | None = None
    positions: Tensor | None = None
    query_starts: Tensor | None = None
    """`keep_drafts` has no batch, and so lacks these three."""


class Geometry(NamedTuple):
    """What a kernel is compiled for. A padded size is the next power of two that a tile can have."""

    is_delta: bool
    key_heads: int
    value_heads: int
    heads_per_key: int
    key_size: int
    padded_key: int
    value_size: int
    padded_value: int
    tail_tokens: int
    padded_width: int
    """Of the convolution."""
    tail_channels: int
    channels: int
    """Of q, k and v, which a projected row begins with."""
    gates_start: int
    """Where a is in a projected row."""
    projected_width: int
    page_floats: int
    page_items: int
    """A page's size in the model's dtype."""
    matrices_per_page: int
    tails_per_page: int
    tail_column: int


class BlockShape(NamedTuple):
    """The part of a Geometry that says where things are in a block, which is all that `keep_drafts` needs."""

    heads_per_key: int
    key_size: int
    padded_key: int
    value_size: int
    padded_value: int
    tail_tokens: int
    padded_width: int
    tail_channels: int
    page_floats: int
    page_items: int
    matrices_per_page: int
    tails_per_page: int
    tail_column: int


@triton.jit
def matrix_of(states: States, offset: tl.tensor, number: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Point to a matrix of the block whose pages are listed from `offset` on."""
    page = tl.load(states.page_table + offset + number // SHAPE.matrices_per_page).to(tl.int64)
    place = number % SHAPE.matrices_per_page
    return states.matrices + page * SHAPE.page_floats + place * (SHAPE.key_size * SHAPE.value_size)


@triton.jit
def tail_of(states: States, offset: tl.tensor, number: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    page = tl.load(states.page_table + offset + SHAPE.tail_column + number // SHAPE.tails_per_page).to(tl.int64)
    place = number % SHAPE.tails_per_page
    return states.tails + page * SHAPE.page_items + place * (SHAPE.tail_tokens * SHAPE.tail_channels)
