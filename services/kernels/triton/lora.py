"""LoRA in two launches for each projection: `shrink` multiplies by A, and `expand` by B.

Both cut each slot's run of sorted rows into tiles, as a grouped GEMM does, and gather a tile's rows from wherever they
lie. So decodes and chunks share a launch, and an adapter's weights are read once for each tile. The grid has room for
the highest rank and any mix of slots, and programs that find nothing to do end at once.

A rank is too narrow to occupy a chip, so `shrink` also splits the inputs. `expand` adds up the splits, in order.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from transom.services.kernels.lora import LoraRows
from transom.services.kernels.torch.lora import TorchLora, TorchLoraTable
from transom.services.kernels.triton.runs import find_tile, most_tiles
from transom.services.kernels.triton.tiles import MOST_REGISTERS, SMALLEST_TILE, padded

_MOST_DECODE_ROWS = 256
_LEAST_INPUTS_IN_A_SPLIT = 512
_VECTOR_ELEMENTS = 8
_UNALIGNED_WIDTH = 32


class LoraTile(NamedTuple):
    """The work of one program."""

    rows: int
    rank_bytes: int
    depth: int
    """The inputs in a turn of `shrink`'s loop."""
    most_splits: int
    column_bytes: int


DECODE_TILE = LoraTile(rows=SMALLEST_TILE, rank_bytes=32, depth=256, most_splits=16, column_bytes=512)
CHUNK_TILE = LoraTile(rows=64, rank_bytes=64, depth=64, most_splits=4, column_bytes=256)


def _width(wanted: int, row_elements: int) -> int:
    """Rows that are no whole number of vectors need an address for each element, so a wide tile would spill."""
    return min(wanted, _UNALIGNED_WIDTH) if row_elements % _VECTOR_ELEMENTS else wanted


class TritonLoraTable(TorchLoraTable):
    def __init__(
        self, slots: int, inputs: int, outputs: Sequence[int], most_rank: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(slots, inputs, outputs, most_rank, device, dtype)
        self._first_columns = torch.tensor([0, *accumulate(outputs)], dtype=torch.int32, device=device)

    def add(self, x: Tensor, out: Tensor, rows: LoraRows[Tensor]) -> None:
        x = x.contiguous()
        slots, parts, most_rank, inputs = self._a.shape
        itemsize = self._a.itemsize
        tile = DECODE_TILE if len(x) <= _MOST_DECODE_ROWS else CHUNK_TILE
        tiles = most_tiles(len(x), slots, tile.rows)
        ranks_at_once = padded(min(tile.rank_bytes // itemsize, most_rank))
        # Float32 gets no tensor cores, and so holds its operands in registers.
        depth = _width(tile.depth if itemsize == 2 else tile.depth // 4, inputs)
        even_share = triton.cdiv(inputs, tile.most_splits * depth) * depth
        split_inputs = max(_LEAST_INPUTS_IN_A_SPLIT, even_share)
        splits = triton.cdiv(inputs, split_inputs)
        shrunk = x.new_empty(len(x), parts, splits, most_rank, dtype=torch.float32)
        shared = {
            "SLOTS": slots,
            "PARTS": parts,
            "MOST_RANK": most_rank,
            "SPLITS": splits,
            "ROWS": tile.rows,
            "RANKS": ranks_at_once,
            "maxnreg": MOST_REGISTERS,
        }
        shrink[tiles, parts * triton.cdiv(most_rank, ranks_at_once), splits](
            x, self._a, self._ranks, *rows, shrunk, INPUTS=inputs, SPLIT_INPUTS=split_inputs, DEPTH=depth, **shared
        )
        alignment = math.gcd(_VECTOR_ELEMENTS, *self._outputs)
        columns = _width(tile.column_bytes // itemsize, alignment)
        expand[tiles, triton.cdiv(max(self._outputs), columns), parts](
            shrunk,
            self._b,
            self._ranks,
            self._scales,
            self._first_columns,
            *rows,
            out,
            OUTPUTS=out.shape[1],
            ALIGNMENT=alignment,
            COLUMNS=columns,
            num_stages=1,  # Most ranks take a single turn of its loop.
            **shared,
        )


class TritonLora(TorchLora):
    """Sorting stays with torch, since it happens once in a step and waits for nothing."""

    def table(self, slots: int, inputs: int, outputs: Sequence[int], most_rank: int) -> TritonLoraTable:
        return TritonLoraTable(slots, inputs, outputs, most_rank, self.device, self.dtype)


@triton.jit
def shrink(
    x: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    shrunk: tl.tensor,
    INPUTS: tl.constexpr,
    SPLIT_INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLOTS: tl.constexpr,
    PARTS: tl.constexpr,
    MOST_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """A program multiplies one split of a tile by `RANKS` rows of a part's A. `shrunk` has the rows in sorted order."""
    slot, first_place, end_place = find_tile(tl.program_id(0), starts, SLOTS, ROWS)
    if first_place >= end_place:
        return
    part = tl.program_id(1) % PARTS
    first_rank = tl.program_id(1) // PARTS * RANKS
    rank = tl.load(ranks + slot * PARTS + part)
    if first_rank >= rank:
        return

    split = tl.program_id(2)
    places = first_place + tl.arange(0, ROWS)
    rows = tl.load(order + places, places < end_place, 0).to(tl.int64)[:, None]
    is_row = (places < end_place)[:, None]
    own_ranks = (first_rank + tl.arange(0, RANKS))[None, :]
    is_rank = own_ranks < rank
    a_rows = (slot * PARTS + part).to(tl.int64) * MOST_RANK + own_ranks
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for first in range(0, SPLIT_INPUTS, DEPTH):
        inputs = split * SPLIT_INPUTS + first + tl.arange(0, DEPTH)
        left = tl.load(x + rows * INPUTS + inputs[None, :], is_row & (inputs < INPUTS)[None, :], 0.0)
        right = tl.load(a + a_rows * INPUTS + inputs[:, None], is_rank & (inputs < INPUTS)[:, None], 0.0)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    shrunk_rows = (places.to(tl.int64)[:, None] * PARTS + part) * SPLITS + split
    tl.store(shrunk + shrunk_rows * MOST_RANK + own_ranks, total, is_row & is_rank)


@triton.jit
def expand(
    shrunk: tl.tensor,
    b: tl.tensor,
    ranks: tl.tensor,
    scales: tl.tensor,
    first_columns: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
    PARTS: tl.constexpr,
    MOST_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """A program adds to `COLUMNS` of a part's outputs, for one tile. Each part's width is a multiple of `ALIGNMENT`."""
    slot, first_place, end_place = find_tile(tl.program_id(0), starts, SLOTS, ROWS)
    if first_place >= end_place:
        return
    part = tl.program_id(2)
    rank = tl.load(ranks + slot * PARTS + part)
    first_column = tl.multiple_of(tl.load(first_columns + part), ALIGNMENT) + tl.program_id(1) * COLUMNS
    end_column = tl.multiple_of(tl.load(first_columns + part + 1), ALIGNMENT)
    if (rank == 0) | (first_column >= end_column):
        return

    places = first_place + tl.arange(0, ROWS)
    rows = tl.load(order + places, places < end_place, 0).to(tl.int64)[:, None]
    is_row = (places < end_place)[:, None]
    columns = (first_column + tl.arange(0, COLUMNS))[None, :]
    is_column = columns < end_column
    first_splits = shrunk + (places.to(tl.int64)[:, None] * PARTS + part) * SPLITS * MOST_RANK
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_rank in range(0, rank, RANKS):
        own_ranks = first_rank + tl.arange(0, RANKS)
        is_rank = own_ranks < rank
        left = tl.zeros((ROWS, RANKS), tl.float32)
        for split in tl.static_range(SPLITS):
            left += tl.load(first_splits + split * MOST_RANK + own_ranks[None, :], is_row & is_rank[None, :], 0.0)
        b_rows = slot.to(tl.int64) * MOST_RANK + own_ranks[:, None]
        right = tl.load(b + b_rows * OUTPUTS + columns, is_rank[:, None] & is_column, 0.0)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    targets = out + rows * OUTPUTS + columns
    adapted = tl.load(targets, is_row & is_column).to(tl.float32) + total * tl.load(scales + slot * PARTS + part)
    tl.store(targets, adapted.to(out.dtype.element_ty), is_row & is_column)
