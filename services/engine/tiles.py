"""A prompt's image tiles in the engine: whether they fit the model, and which rows of a step they fill."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from transom.proto.images import Tile, tile_digest
from transom.proto.prompt import Prompt
from transom.services.engine.sequence import Chunk
from transom.services.kernels.batch import Indices
from transom.services.models.vision import VisionSpec


class TileRows(NamedTuple):
    """The part of a tile that a step computes."""

    tile: Tile
    tokens: slice
    """Among the tile's own."""
    rows: slice
    """Where those are in the batch."""


class ImageSupport(NamedTuple):
    """What a worker that has loaded the vision tower can take."""

    vision: VisionSpec
    last_tile_end: int
    """How far into a prompt the pool is sure to have room for a step with a whole tile."""


def tiles_fault(prompt: Prompt, support: ImageSupport | None) -> str | None:
    """Why a worker cannot prefill the tiles of a prompt, which must be given without its last token."""
    if not prompt.tiles:
        return None
    if support is None:
        return "the prompt has an image, and this worker has no vision tower"
    vision, last_tile_end = support
    if prompt.tiles[-1].end > len(prompt.tokens):
        return "a prompt must end in text, not in an image"
    if prompt.tiles[-1].end > last_tile_end:
        return f"an image ends after token {last_tile_end}, where this worker's --kv-cache-size has no room for one"
    if any(earlier.end > later.start for earlier, later in pairwise(prompt.tiles)):
        return "the tiles overlap, or are out of order"

    placeholders = [vision.placeholder_token] * vision.tokens_per_tile
    for tile in prompt.tiles:
        if len(tile.pixels) != vision.tile_bytes:
            return f"a tile has {len(tile.pixels)} bytes of pixels, not {vision.tile_bytes}"
        if tile.tokens != len(placeholders) or prompt.tokens[tile.start : tile.end].tolist() != placeholders:
            return f"the tile at token {tile.start} does not stand for {len(placeholders)} placeholders"
        # KV and embeddings are cached under the digest, so a wrong one would give this image's answers to another.
        if tile.digest != tile_digest(tile.pixels, vision.identity):
            return "a tile's digest is wrong; do the router and this worker have the same image processor?"
    return None


def tile_rows(chunks: list[Chunk], first_row: int) -> tuple[TileRows, ...]:
    """Find the tiles in a step's chunks, whose rows begin at `first_row`."""
    found = []
    for chunk in chunks:
        to_row = first_row - chunk.start
        for tile in chunk.sequence.tiles_in(chunk.start, chunk.end):
            start = max(tile.start, chunk.start)
            end = min(tile.end, chunk.end)
            tokens = slice(start - tile.start, end - tile.start)
            found.append(TileRows(tile, tokens, slice(start + to_row, end + to_row)))
        first_row += chunk.end - chunk.start
    return tuple(found)


def visible_ends(positions: Indices, tiles: tuple[TileRows, ...]) -> Indices:
    """For each row, one past the last position that it sees, where a tile's tokens all see each other."""
    ends = positions + np.int32(1)
    for tile, tokens, rows in tiles:
        assert tokens == slice(0, tile.tokens), "the scheduler keeps such a tile in one chunk"
        ends[rows] = tile.end
    return ends
