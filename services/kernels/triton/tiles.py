"""Chooses how attention is cut into programs, from the chip's limits alone: nothing is tuned while serving.

A program's float32 sums must fit in its warps' registers, so larger heads get fewer rows or more warps. Float32
operands get no tensor cores, and need far more registers. A test reads ptxas's report, and fails if a choice spills.
"""

import math
from typing import NamedTuple

from transom.services.kernels.triton.paging import Geometry

MOST_SPLITS = 128
SMALLEST_TILE = 16  # of tl.dot
# Given no limit, ptxas aims lower. Decoding in chunks, prefilling images and stripes then spill to get there.
MOST_REGISTERS = 255
_PROGRAMS_PER_PROCESSOR = 2
_WAVES = 2  # of programs, so that the last to start leave little of the chip idle
_LEAST_KEYS_FOR_A_ROW = 4
_MOST_DECODE_ROWS = 64
_SUMS_IN_FOUR_WARPS = 8192


class Chip(NamedTuple):
    shared_bytes: int
    """The most shared memory that one program may have."""
    processors: int
    has_wgmma: bool = False
    """Hopper's matrix instruction, which reads its operands from shared memory and so needs fewer registers."""


class Tiles(NamedTuple):
    """The work of one attention program."""

    rows: int
    """Queries: tokens in a prefill, and heads in a decode."""
    keys: int
    """How many each turn of its loop takes."""
    warps: int
    buffers: int
    """Tiles of K and V in shared memory: the one in use, and those on their way.

    Triton allocates one fewer unless it uses wgmma, so it takes three to be sure of two.
    """


class Splits(NamedTuple):
    """How a decode's keys are shared out. The `decode` module has a picture."""

    shares: int
    least_tiles: int
    most: int
    """How many splits the batch can have, whatever its lengths."""


def padded(size: int) -> int:
    """Return the smallest side of a tile that holds `size` elements."""
    return max(SMALLEST_TILE, 1 << (size - 1).bit_length())


def launch_options(tile: Tiles, dependent_loads: int = 2) -> dict[str, int]:
    # Triton shares its stages between the loads that wait for each other: the pages' numbers, and then the pages.
    return {"num_warps": tile.warps, "num_stages": dependent_loads * (tile.buffers - 1) + 1}


def prefill_tiles(chip: Chip, shape: Geometry, item_bytes: int) -> Tiles:
    """Choose the largest tiles that fit the chip."""
    if item_bytes > 2:
        rows = 32 if shape.padded <= 128 else 16
        keys = 32 if shape.padded <= 64 else 16
        choices = [Tiles(rows, keys, 8, 2 if _can_load_float32_ahead(shape) else 1)]
    elif shape.padded <= 64 or (shape.padded <= 128 and chip.has_wgmma):
        choices = [Tiles(128, 64, 8, 3)]
    elif shape.padded <= 128:
        choices = [Tiles(64, 32, 4, 3)]
    elif shape.padded <= 256 and shape.element is not None and chip.has_wgmma:
        choices = [Tiles(128, 32, 8, 3)]  # Widening the codes of more keys would spill.
    elif shape.padded <= 256:
        choices = [Tiles(128, 64, 8, 2), Tiles(64, 32, 8, 3), Tiles(32, 32, 8, 2)]
    elif shape.element is None and not shape.tail and chip.has_wgmma:
        choices = [Tiles(64, 32, 8, 2)]
    else:
        choices = [Tiles(32, 32, 8, 3), Tiles(32, 16, 8, 3), Tiles(16, 16, 8, 2)]
    return first_that_fits(choices, chip.shared_bytes, *paged_widths(shape), item_bytes)


def expanded_tiles(chip: Chip, query_width: int, value_width: int, item_bytes: int) -> Tiles:
    """The same for MLA's expanded heads. The widths are padded."""
    choices = [Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3), Tiles(64, 32, 4, 3)]
    if item_bytes > 2:
        choices = [Tiles(16, 16, 8, 2)]
    return first_that_fits(choices, chip.shared_bytes, query_width, query_width + value_width, item_bytes)


def decode_tiles(chip: Chip, shape: Geometry, item_bytes: int) -> Tiles:
    """Choose tiles that have, if registers allow, a row for each of the query heads that share a KV head."""
    rows = min(padded(shape.query_heads // shape.kv_heads), _MOST_DECODE_ROWS)
    # Decode waits on memory, which two resident programs hide better than one large one.
    room = chip.shared_bytes // _PROGRAMS_PER_PROCESSOR
    if item_bytes > 2 and not _can_load_float32_ahead(shape):
        choices = [Tiles(16, 16, 8, 1)]
    elif item_bytes > 2:
        choices = [Tiles(16, 16, 8, 3), Tiles(16, 16, 8, 2)]
    elif shape.element is not None and rows * shape.padded > _SUMS_IN_FOUR_WARPS // 2:
        # Widening the codes takes registers too.
        room = chip.shared_bytes
        rows = rows if chip.has_wgmma else min(rows, 32)
        choices = [Tiles(rows, 32, 8, 3), Tiles(rows, 16, 8, 3)]
    elif rows * shape.padded <= _SUMS_IN_FOUR_WARPS:
        choices = [Tiles(rows, 64, 4, 3), Tiles(rows, 32, 4, 3), Tiles(rows, 16, 4, 3)]
    else:
        # With MLA's many heads it is better still to have one program, and so to load each key fewer times.
        room = chip.shared_bytes
        choices = [Tiles(rows, 32, 8, 3), Tiles(rows, 16, 8, 4), Tiles(32, 16, 8, 3)]
    query_width, kv_width = paged_widths(shape)
    if shape.element is not None:  # The buffers hold K's bytes and V's, even where MLA has them in one row.
        kv_width = math.ceil(2 * shape.row_items / item_bytes)
    return first_that_fits(choices, room, query_width, kv_width, item_bytes)


def _can_load_float32_ahead(shape: Geometry) -> bool:
    """The widest heads leave too few registers for that beside a stripe's bounds."""
    return not shape.is_cut or shape.padded <= 256


def decode_splits(chip: Chip, tile: Tiles, head_tiles: int, decodes: int, window: int | None) -> Splits:
    """Choose how finely to cut a batch's keys. Each split takes `head_tiles` programs."""
    shares = math.ceil(chip.processors * _PROGRAMS_PER_PROCESSOR * _WAVES / head_tiles)
    # A split writes a float32 row for each head, which should be little beside what it reads.
    least_tiles = math.ceil(_LEAST_KEYS_FOR_A_ROW * tile.rows / tile.keys)
    most_for_one = MOST_SPLITS
    if window is not None:
        window_tiles = math.ceil(window / tile.keys) + 1
        most_for_one = min(most_for_one, math.ceil(window_tiles / least_tiles))
    return Splits(shares, least_tiles, most=min(shares + decodes, most_for_one * decodes))


def paged_widths(shape: Geometry) -> tuple[int, int]:
    """Return the elements that a program holds of a query, and of a key with its value."""
    query_width = shape.padded + (shape.padded_tail if shape.tail else 0)
    return query_width, query_width * shape.sides


def first_that_fits(choices: list[Tiles], room: int, query_width: int, kv_width: int, item_bytes: int) -> Tiles:
    """Return the first choice that fits in `room` bytes of shared memory, or else the last."""
    for tiles in choices:
        vectors = tiles.rows * query_width + tiles.buffers * tiles.keys * kv_width
        weights = tiles.rows * tiles.keys
        if (vectors + weights) * item_bytes <= room:
            return tiles
    return choices[-1]
