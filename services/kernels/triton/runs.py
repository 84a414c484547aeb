"""MoE's grouped GEMM: each run of rows times its own matrix. cuBLAS would need the runs' lengths on the host."""

from typing import NamedTuple

import triton
import triton.language as tl

_TILES_IN_A_BAND = 16
_MOST_NARROW_OUTPUTS = 1024  # 8 experts then make 64 large tiles, for an H100's 132 processors


class RunTile(NamedTuple):
    """The work of one program."""

    rows: int
    columns: int
    depth_bytes: int


LARGE_TILE = RunTile(64, 128, 128)
SMALL_TILE = RunTile(16, 32, 512)


def choose_tile(rows: int, runs: int, outputs: int) -> RunTile:
    """A decode's few experts, if they are narrow, make too few large tiles for all processors to read weights.

    A worker's shortest and longest trial steps thus compile both tiles, before any request needs one.
    """
    return SMALL_TILE if rows <= runs and outputs <= _MOST_NARROW_OUTPUTS else LARGE_TILE


def most_tiles(rows: int, runs: int, tile_rows: int) -> int:
    """Return how many tiles the runs can need, whatever their lengths."""
    return min(rows, rows // tile_rows + runs)


def bands_of(tiles: int) -> tuple[int, int]:
    """Return the first and the last axis of a grid: the tiles in a band, and the bands."""
    band = min(tiles, _TILES_IN_A_BAND)
    return band, triton.cdiv(tiles, band)


@triton.jit
def find_tile(
    tile: tl.tensor, starts: tl.tensor, RUNS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's run, its first row, and the run's end. A tile that the grid has to spare gets no rows."""
    # Each run has whole tiles, so this tile's run follows from the runs' lengths.
    every = tl.arange(0, triton.next_power_of_2(RUNS))
    lengths = tl.load(starts + every + 1, every < RUNS, 0) - tl.load(starts + every, every < RUNS, 0)
    tiles = (lengths + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(tiles, 0) <= tile
    run = tl.sum(is_earlier.to(tl.int32), 0)
    tile_in_run = tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)
    first_row = tl.load(starts + run, run < RUNS, 0) + tile_in_run * ROWS
    return run, first_row, tl.load(starts + run + 1, run < RUNS, 0)


@triton.jit
def multiply_runs(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    RUNS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Multiply, with one program for each `COLUMNS` outputs of each tile of `ROWS` rows. `bias` may be None.

    Programs start in the grid's order: a band of a few tiles, then that band's next columns, and only then the next
    band. So the programs that run together share both rows and weights through the L2 cache.
    """
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    run, first_row, end_row = find_tile(tile, starts, RUNS, ROWS)
    if first_row >= end_row:
        return

    rows = first_row + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_row = (rows < end_row)[:, None]
    is_column = (columns < OUTPUTS)[None, :]
    rows = rows.to(tl.int64)[:, None]
    outputs = (run.to(tl.int64) * OUTPUTS + columns)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        inputs = first + tl.arange(0, DEPTH)
        left = tl.load(x + rows * INPUTS + inputs[None, :], is_row & (inputs < INPUTS)[None, :], 0.0)
        right = tl.load(weights + outputs * INPUTS + inputs[:, None], is_column & (inputs < INPUTS)[:, None], 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + outputs, is_column, 0.0).to(tl.float32)
    tl.store(out + rows * OUTPUTS + columns[None, :], total.to(out.dtype.element_ty), is_row & is_column)
