"""Sorts rows by their slot, and adds each slot's adapter to its rows.

A slot's weights are each module's A and then its B, as strips and without gaps. So a decode reads one stretch of
memory for each adapter, which is as long as its ranks make it. A module is what `kernels.lora` calls a part, since
here that word means a thread's share.
"""

from transom.services.kernels.batch import NO_ADAPTER
from transom.services.kernels.cpu.intrinsics import LANES
from transom.services.kernels.cpu.jit import Array, helper, kernel, share
from transom.services.kernels.cpu.lora.intrinsics import STRIP, TILE_ROWS, VECTORS, expand_tile, shrink_tile
from transom.services.kernels.cpu.team import UNSPLIT, run_parts
from transom.services.kernels.cpu.threading_intrinsics import this_call

# These rows share a pass over the weights, and stay in the second-level cache meanwhile.
_MOST_GROUP_ROWS = 16


@kernel
def group(part: int, team: Array, threads: int, row_slots: Array, order: Array, starts: Array) -> None:
    """A counting sort."""
    if part == UNSPLIT:
        return run_parts(team, this_call(), 1)
    starts[:] = 0
    for slot in row_slots:
        if slot != NO_ADAPTER:
            starts[slot] += 1
    for slot in range(1, len(starts)):
        starts[slot] += starts[slot - 1]
    # Each run is filled from its end, which leaves its start behind.
    for row in range(len(row_slots) - 1, -1, -1):
        slot = row_slots[row]
        if slot != NO_ADAPTER:
            starts[slot] -= 1
            order[starts[slot]] = row


@helper
def _pieces(size: int, piece: int) -> int:
    return (size + piece - 1) // piece


@helper
def _slot_at(starts: Array, place: int) -> int:
    """Find the run that has a place of `order`. There can be thousands, where each head has a slot."""
    low, high = 0, len(starts) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if starts[middle] <= place else (low, middle)
    return low


@helper
def _shrink(x: Array, rows: Array, a: Array, rank: int, scale: float, shrunk: Array) -> None:
    padded_inputs = _pieces(x.shape[1], LANES) * LANES
    for first_rank in range(0, rank, VECTORS):
        strips = a[first_rank * padded_inputs :]
        for first in range(0, len(rows), TILE_ROWS):
            shrink_tile(x, rows[first : first + TILE_ROWS], strips, scale, shrunk[first:], first_rank)


@helper
def _expand(shrunk: Array, rank: int, b: Array, out: Array, rows: Array, start: int, end: int) -> None:
    """Add to the columns from `start` up to `end`. `b` begins with the strips of the first."""
    for column in range(start, end, STRIP):
        strips = b[(column - start) * rank :]
        width = min(STRIP, end - column)
        for first in range(0, len(rows), TILE_ROWS):
            expand_tile(shrunk[first:], rank, strips, out, rows[first : first + TILE_ROWS], column, width)


@kernel
def add(
    part: int,
    team: Array,
    threads: int,
    x: Array,
    order: Array,
    starts: Array,
    weights: Array,
    ranks: Array,
    scales: Array,
    widths: Array,
    shrunk: Array,
    out: Array,
) -> None:
    """Shrink and expand. A part is a group of the sorted rows, times a share of each module's outputs.

    Outputs are shared out only if there are more threads than rows. Each of those threads then shrinks the row for
    itself, which costs less than waiting for one another. `shrunk` is scratch, with a row for each row or thread.
    """
    adapted = starts[-1]
    groups = min(adapted, _pieces(adapted, threads * _MOST_GROUP_ROWS) * threads)
    shares = max(1, threads // max(1, adapted))
    if part == UNSPLIT:
        return run_parts(team, this_call(), groups * shares)
    own = share(adapted, part // shares, groups)
    own_shrunk = shrunk[part % shares * adapted + own.start :]
    padded_inputs = _pieces(x.shape[1], LANES) * LANES
    for slot in range(_slot_at(starts, own.start), _slot_at(starts, own.stop - 1) + 1):
        rows = order[max(own.start, starts[slot]) : min(own.stop, starts[slot + 1])]
        if len(rows) == 0:
            continue
        a_start = 0
        first_column = 0
        for module, width in enumerate(widths):
            rank = ranks[slot, module]
            b_start = a_start + _pieces(rank, VECTORS) * VECTORS * padded_inputs
            strips = _pieces(width, STRIP)
            own_strips = share(strips, part % shares, shares)
            start = own_strips.start * STRIP
            end = min(width, own_strips.stop * STRIP)
            if rank and start < end:
                _shrink(x, rows, weights[slot, a_start:], rank, scales[slot, module], own_shrunk)
                b = weights[slot, b_start + start * rank :]
                _expand(own_shrunk, rank, b, out, rows, first_column + start, first_column + end)
            a_start = b_start + strips * STRIP * rank
            first_column += width
