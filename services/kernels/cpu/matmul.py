"""Matrix products on weights that are packed into panels, and widened to float32 only in registers."""

import numpy as np

from transom.services.kernels.cpu.intrinsics import (
    PANEL,
    STREAMS,
    TALL_TILE_ROWS,
    TILE_ROWS,
    multiply_row,
    multiply_tall_tile,
    multiply_tile,
    widen,
)
from transom.services.kernels.cpu.jit import Array, helper, kernel, share
from transom.services.kernels.cpu.team import UNSPLIT, run_parts
from transom.services.kernels.cpu.threading_intrinsics import this_call

# Input rows are taken in groups that stay in the second-level cache while all panels pass by.
_GROUP_ELEMENTS = 1 << 16
_FEWEST_GROUP_TILES = 4
# The `starts` of a single matrix, for any number of rows.
ONE_RUN = np.array([0, np.iinfo(np.int32).max], np.int32)


@helper
def _multiply_run(x: Array, panels: Array, own: range, out: Array) -> None:
    """Multiply some rows by the panels `own` of one matrix."""
    tokens, depth = x.shape
    if tokens == 1:
        # Cut the panels into STREAMS runs, and take the next panel of every run at once.
        run_length = (own.stop - own.start + STREAMS - 1) // STREAMS
        for panel in range(own.start, own.start + run_length):
            count = (own.stop - panel + run_length - 1) // run_length
            multiply_row(count, depth, x[0], panels[panel], out[0, panel * PANEL :], run_length)
        return
    if TILE_ROWS < tokens <= TALL_TILE_ROWS:
        for panel in own:
            multiply_tall_tile(tokens, depth, x[0], panels[panel], out[0, panel * PANEL :], out.shape[1])
        return
    for panel in own:
        for token in range(0, tokens, TILE_ROWS):
            rows = min(TILE_ROWS, tokens - token)
            result = out[token, panel * PANEL :]
            multiply_tile(rows, depth, x[token], depth, panels[panel], PANEL, result, out.shape[1], False)


@kernel
def multiply(
    part: int, team: Array, threads: int, x: Array, starts: Array, matrices: Array, biases: Array, out: Array
) -> None:
    """Multiply each run of x by its matrix, and add its bias. A part is a group of rows, times a share of the panels.

    A matrix has a row for each PANEL outputs, with their weights input by input. A run may be said to end after x does,
    and `biases` may be empty.
    """
    tokens, depth = x.shape
    group_rows = max(_FEWEST_GROUP_TILES, _GROUP_ELEMENTS // (depth * TILE_ROWS)) * TILE_ROWS
    groups = (tokens + group_rows - 1) // group_rows
    if part == UNSPLIT:
        return run_parts(team, this_call(), groups * threads)
    group_start = part // threads * group_rows
    group_end = min(tokens, group_start + group_rows)
    own = share(matrices.shape[1], part % threads, threads)
    for matrix in range(len(matrices)):
        first = max(group_start, starts[matrix])
        last = min(group_end, starts[matrix + 1])
        if first >= last:
            continue
        _multiply_run(x[first:last], matrices[matrix], own, out[first:last])
        if len(biases):
            offsets = biases[matrix, own.start * PANEL : own.stop * PANEL]
            for token in range(first, last):
                result = out[token, own.start * PANEL :]
                for i in range(len(offsets)):
                    result[i] += offsets[i]


@kernel
def look_up(part: int, team: Array, threads: int, panels: Array, indices: Array, out: Array) -> None:
    """Unpack the weight's rows `indices` into `out`."""
    parts = min(threads, len(indices))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    for token in share(len(indices), part, parts):
        panel = panels[indices[token] // PANEL]
        lane = indices[token] % PANEL
        for i in range(out.shape[1]):
            out[token, i] = widen(panel[i * PANEL + lane])
