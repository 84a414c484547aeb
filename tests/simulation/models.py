"""The caches of simulated models that have more than sliding windows, and their images.

Each cache, each matrix and each tail fills one page, since the memory model tells only pages and rows apart.
"""

from dataclasses import dataclass

from transom.kvcache import Layout
from transom.proto.images import Tile, tile_digest
from transom.transceiver.cache_specs import BufferSpec, EntrySpec, KvSpec, StateSpec
from transom.transceiver.sharding import Sharding

TOKENS_PER_BLOCK = 4
TILE_TOKENS = 7
PLACEHOLDER = 999

STATE = StateSpec(heads=1, matrices_per_head=1, key_size=2, value_size=4, tail_tokens=4)
FULL = KvSpec(1, 4)


def window(tokens):
    return KvSpec(1, 4, tokens)


def chunks(tokens):
    return KvSpec(1, 4, tokens, is_chunked=True)


def entries(rate, is_indexer=False):
    """Its rows are as long as it takes to fill a page."""
    return EntrySpec(32 // -(-TOKENS_PER_BLOCK // rate), rate, is_indexer=is_indexer)


def compressor(rate, overlaps=False, is_indexer=False):
    buffer = BufferSpec(8, rate, overlaps, is_indexer)
    return entries(rate, is_indexer), buffer, buffer


def layout_of(*caches):
    return Layout.for_sharding(caches, Sharding(1, TOKENS_PER_BLOCK), 1)


RECURRENT = layout_of(STATE, None, STATE, FULL)
LAYOUTS = [
    RECURRENT,
    layout_of(STATE, FULL),
    layout_of(STATE),
    layout_of(STATE, window(6), window(6), FULL),
    layout_of(chunks(10), chunks(10), FULL),
    layout_of(chunks(8), window(5), FULL),
    layout_of(window(3), window(3), window(3), FULL),
]
SPARSE_LAYOUTS = [
    layout_of(FULL, entries(1, is_indexer=True), FULL, FULL),
    layout_of(window(5), *compressor(2, overlaps=True), *compressor(2, overlaps=True, is_indexer=True)),
    layout_of(window(6), *compressor(3, overlaps=True), *compressor(12)),
    layout_of(window(3), *compressor(4), *compressor(16), *compressor(16)),
]


@dataclass(frozen=True)
class Vision:
    """As much of a VisionSpec as an engine reads."""

    is_bidirectional: bool
    tokens_per_tile: int = TILE_TOKENS
    placeholder_token = PLACEHOLDER
    tile_bytes = 3
    identity = b"simulated"


def tile_at(start, picture, vision):
    """`picture` is a number up to 255."""
    pixels = bytes([picture]) * vision.tile_bytes
    return Tile(start=start, tokens=vision.tokens_per_tile, pixels=pixels, digest=tile_digest(pixels, vision.identity))


def with_tiles(random, shared, earlier_tiles, length, vision):
    """A prompt of at most `length` tokens and its tiles. It begins with `shared`, which may have earlier tiles."""
    tiles = [tile for tile in earlier_tiles if tile.end <= min(len(shared), length - 1)]
    prompt = list(shared[:length])
    for _ in range(random.randrange(3)):
        prompt += random.choices(range(1000), k=random.randrange(6))
        if len(prompt) + TILE_TOKENS < length:
            tiles.append(tile_at(len(prompt), random.randrange(2), vision))
            prompt += [PLACEHOLDER] * TILE_TOKENS
    is_unfinished = not prompt or (tiles and tiles[-1].end == len(prompt))
    prompt += random.choices(range(1000), k=random.randrange(bool(is_unfinished), 8))
    return prompt[:length], tuple(tiles)
