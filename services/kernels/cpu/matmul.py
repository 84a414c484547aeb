"""Matrix products on weights that are packed into panels, and widened to float32 only in registers."""

from typing import Any

import numpy as np
from numba import prange

from transom.services.kernels.cpu.intrinsics import PANEL, TILE_ROWS, multiply_tile, widen
from transom.services.kernels.cpu.jit import Array, kernel, share, threaded

# Input rows are taken in groups that stay in the second-level cache while all panels pass by.
_GROUP_ELEMENTS = 1 << 16
_FEWEST_GROUP_TILES = 4


@kernel
def multiply(part: int, parts: int, x: Array, panels: Array, bias: Array, out: Array) -> None:
    """Write x @ weight.T + bias to `out`, for this part's panels.

    `panels` has a row for each PANEL outputs, with their weights input by input. `bias` may be empty.
    """
    tokens, depth = x.shape
    width = out.shape[1]
    group = max(_FEWEST_GROUP_TILES, _GROUP_ELEMENTS // (depth * TILE_ROWS)) * TILE_ROWS
    for first in range(0, tokens, group):
        last = min(tokens, first + group)
        for panel in share(len(panels), part, parts):
            start = panel * PANEL
            for token in range(first, last, TILE_ROWS):
                rows = min(TILE_ROWS, last - token)
                multiply_tile(rows, depth, x[token], depth, panels[panel], PANEL, out[token, start:], width, False)
            if len(bias):
                offsets = bias[start:]
                for token in range(first, last):
                    result = out[token, start:]
                    for i in range(PANEL):
                        result[i] += offsets[i]


@kernel
def look_up(panels: Array, indices: Array, out: Array) -> None:
    """Unpack the weight's rows `indices` into `out`."""
    for token in range(len(indices)):
        panel = panels[indices[token] // PANEL]
        lane = indices[token] % PANEL
        for i in range(out.shape[1]):
            out[token, i] = widen(panel[i * PANEL + lane])


@threaded
def multiply_threaded(parts: int, arguments: Any) -> None:
    for part in prange(parts):
        multiply(np.int64(part), parts, *arguments)  # type: ignore[arg-type]
