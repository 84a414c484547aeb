"""Chooses how the sparse kernels are cut into programs. A test reads ptxas's report, and fails if a choice spills."""

from triton import next_power_of_2

from transom.services.kernels.triton.attention import WGMMA_ROWS
from transom.services.kernels.triton.paging import Geometry
from transom.services.kernels.triton.tiles import Chip, Tiles, first_that_fits, padded, paged_widths


def score_tiles(chip: Chip, shape: Geometry, item_bytes: int, is_decode: bool) -> Tiles:
    """A tile's rows are all of the indexer's heads. In a chunk, more keys mean fewer loads of each query."""
    heads = padded(shape.query_heads)
    if item_bytes > 2:
        return Tiles(heads, 16, 8, 2)
    if is_decode:
        choices = [Tiles(heads, 64, 4, 4), Tiles(heads, 64, 4, 2)]
        return first_that_fits(choices, chip.shared_bytes, shape.padded, shape.padded, item_bytes)
    large = Tiles(heads, 256, 8, 3)
    large_bytes = (large.keys + large.buffers * heads) * shape.padded * item_bytes
    return large if large_bytes <= chip.shared_bytes else Tiles(heads, 64, 4, 2)


def attention_tiles(chip: Chip, shape: Geometry, item_bytes: int, queries: int, has_window: bool) -> Tiles:
    """Choose tiles that have, if registers allow, a row for each of the `queries` that read the same rows.

    Widening 8-bit codes takes registers. So does a window: it has a loop of its own, and its tails are part of V.
    """
    if item_bytes > 2:
        return Tiles(16, 16, 8, 1 if has_window else 2)
    rows = min(padded(queries), 32)
    has_wgmma = chip.has_wgmma and queries >= WGMMA_ROWS.value
    if shape.element is not None and has_window:
        best = Tiles(rows, 16, 8, 3)
    elif shape.element is not None:
        best = Tiles(WGMMA_ROWS.value, 16, 8, 3) if has_wgmma else Tiles(rows, 32, 8, 3)
    elif has_wgmma:
        best = Tiles(WGMMA_ROWS.value, 32, 8, 2 if has_window else 3)
    else:
        best = Tiles(32, 32, 8, 3) if rows == 32 else Tiles(16, 16, 4, 3)
    return first_that_fits([best, Tiles(16, 16, 8, 3)], chip.shared_bytes, *paged_widths(shape), item_bytes)


def tokens_in_tile(tile: Tiles, heads: int) -> int:
    """How many tokens that see the same rows it takes to fill a tile."""
    return max(1, tile.rows // next_power_of_2(heads))
