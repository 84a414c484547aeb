"""Chooses how attention is cut into programs, from the chip's limits alone: nothing is tuned while serving."""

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
    rows: int
    keys: int
    warps: int
    buffers: int
    """Tiles of K and V in shared memory: the one in use, and those on their way."""


def prefill_tiles(chip: Chip, head_size: int, item_bytes: int) -> Tiles:
    """`head_size` is padded to a power of two. A program's float32 sums must fit in its warps' registers."""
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
    rows = max(SMALLEST_TILE, min(1 << (heads_sharing - 1).bit_length(), _MOST_DECODE_SUMS // head_size))
    choices = [Tiles(rows, 64, 4, 3), Tiles(rows, 32, 4, 3), Tiles(rows, 32, 4, 2), Tiles(rows, 16, 4, 2)]
    # Decode waits on memory, which two resident programs hide better than one large one.
    room = chip._replace(shared_bytes=chip.shared_bytes // _PROGRAMS_PER_PROCESSOR)
    return _first_that_fits(choices, room, head_size * item_bytes)


def decode_splits(chip: Chip, programs: int, window: int | None, keys: int) -> int:
    """Into how many parts to cut each context, so that `programs` unsplit ones would fill the chip."""
    most = MOST_SPLITS if window is None else min(MOST_SPLITS, -(-window // keys))
    return min(most, -(-chip.processors * _PROGRAMS_PER_PROCESSOR // programs))


def _first_that_fits(choices: list[Tiles], chip: Chip, head_bytes: int) -> Tiles:
    def shared_bytes(tiles: Tiles) -> int:
        return (tiles.rows + 2 * tiles.buffers * tiles.keys) * head_bytes + tiles.rows * tiles.keys * 2

    return next((tiles for tiles in choices if shared_bytes(tiles) <= chip.shared_bytes), choices[-1])
