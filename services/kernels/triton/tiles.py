"""Chooses how attention is cut into programs, from the chip's limits alone: nothing is tuned while serving."""

import math
from typing import NamedTuple

MOST_SPLITS = 128
SMALLEST_TILE = 16  # of tl.dot
_PROGRAMS_PER_PROCESSOR = 2
_MOST_DECODE_SUMS = 8192


class Chip(NamedTuple):
    shared_bytes: int
    """The most shared memory that one program may have."""
    processors: int


class Tiles(NamedTuple):
    """The work of one attention program."""

    rows: int
    """Queries: tokens in a prefill, and heads in a decode."""
    keys: int
    """How many each turn of its loop takes."""
    warps: int
    buffers: int
    """Tiles of K and V in shared memory: the one in use, and those on their way."""


def padded(size: int) -> int:
    """Return the smallest side of a tile that holds `size` elements."""
    return max(SMALLEST_TILE, 1 << (size - 1).bit_length())


def prefill_tiles(chip: Chip, head_size: int, item_bytes: int) -> Tiles:
    """Choose the largest tiles that fit the chip. `head_size` is padded to a power of two.

    A program's float32 sums must fit in its warps' registers, so larger heads get fewer rows or more warps.
    """
    if item_bytes > 2:
        choices = []
    elif head_size <= 64:
        choices = [Tiles(128, 64, 4, 3)]
    elif head_size <= 128:
        choices = [Tiles(128, 64, 8, 3), Tiles(64, 64, 4, 2)]
    elif head_size <= 256:
        choices = [Tiles(128, 64, 8, 2), Tiles(64, 32, 4, 3), Tiles(64, 32, 4, 2)]
    else:
        choices = [Tiles(32, 32, 8, 2), Tiles(32, 16, 8, 2)]
    return _first_that_fits([*choices, Tiles(32, 32, 4, 2), Tiles(16, 16, 4, 2)], chip, head_size * item_bytes)


def decode_tiles(chip: Chip, head_size: int, item_bytes: int, heads_sharing: int) -> Tiles:
    """Choose tiles that have, if registers allow, a row for each of the query heads that share a KV head."""
    most_rows = max(SMALLEST_TILE, _MOST_DECODE_SUMS // head_size)
    rows = min(padded(heads_sharing), most_rows)
    choices = [Tiles(rows, 64, 4, 3), Tiles(rows, 32, 4, 3), Tiles(rows, 32, 4, 2), Tiles(rows, 16, 4, 2)]
    # Decode waits on memory, which two resident programs hide better than one large one.
    room = chip._replace(shared_bytes=chip.shared_bytes // _PROGRAMS_PER_PROCESSOR)
    return _first_that_fits(choices, room, head_size * item_bytes)


def decode_splits(chip: Chip, programs: int, window: int | None, keys: int) -> int:
    """Choose into how many parts to cut each context, so that `programs` unsplit ones would fill the chip."""
    splits = min(MOST_SPLITS, math.ceil(chip.processors * _PROGRAMS_PER_PROCESSOR / programs))
    if window is not None:
        splits = min(splits, math.ceil(window / keys))
    return splits


def _first_that_fits(choices: list[Tiles], chip: Chip, head_bytes: int) -> Tiles:
    """Return the first choice that fits in shared memory, or else the last."""
    for tiles in choices:
        vector_bytes = (tiles.rows + 2 * tiles.buffers * tiles.keys) * head_bytes  # Q, K and V
        weight_bytes = tiles.rows * tiles.keys * 2
        if vector_bytes + weight_bytes <= chip.shared_bytes:
            return tiles
    return choices[-1]
