"""The compressor. An entry has the same bits whether its tokens come from the step or from the buffers."""

from typing import NamedTuple

import numpy as np
from numpy import float32

from transom.services.kernels.cpu.cache_write import rotate_halves
from transom.services.kernels.cpu.intrinsics import narrow, widen
from transom.services.kernels.cpu.jit import Array, helper, kernel, share
from transom.services.kernels.cpu.paging import Paging, PagingFields, is_in_scratch, locate, read_row, write_row
from transom.services.kernels.cpu.rows import exp, rms_norm
from transom.services.kernels.cpu.sparse.entries import CacheFields, cache_from, locate_entry
from transom.services.kernels.cpu.team import UNSPLIT, run_parts
from transom.services.kernels.cpu.threading_intrinsics import this_call

_GATES, _VALUES, _PEAKS, _SUMS, _MEAN = range(5)
SCRATCH_ROWS = _MEAN + 1
_NO_STATIC_SCALE = 0.0


class _Tokens(NamedTuple):
    """Where the series of one sequence's tokens are."""

    group: Paging
    """Of any one buffer."""
    slots: Array
    """A row for each series: its column, and its layer within the page."""
    sequence: int
    start: int
    """The sequence's first position in the step."""
    in_step: Array
    """(token from `start` on, series, element)"""


@helper
def _locate_series(tokens: _Tokens, position: int, series: int) -> tuple[Array, int]:
    first_page, page_stride, page_table, table_offsets, pages_per_block, _, _ = tokens.group
    column, layer = tokens.slots[series, 0], tokens.slots[series, 1]
    paging = Paging(first_page, page_stride, page_table, table_offsets, pages_per_block, column, layer)
    block, row = divmod(position, first_page.shape[3])
    page, layer = locate(paging, tokens.sequence, block)
    return page[0, layer, 0], row


@helper
def _keep(tokens: _Tokens, position: int) -> None:
    block = position // tokens.group.first_page.shape[3]
    if is_in_scratch(tokens.group, tokens.sequence, block):
        return
    for series in range(len(tokens.slots)):
        rows, row = _locate_series(tokens, position, series)
        write_row(None, tokens.in_step[position - tokens.start, series], _NO_STATIC_SCALE, rows[row])


@helper
def _read(tokens: _Tokens, position: int, series: int, out: Array) -> None:
    if position < tokens.start:
        rows, row = _locate_series(tokens, position, series)
        read_row(None, rows[row], rows[row], out)
        return
    source = tokens.in_step[position - tokens.start, series]
    for i in range(len(out)):
        out[i] = widen(narrow(source[i], tokens.group.first_page))


@helper
def _pool(tokens: _Tokens, entry: int, position_bias: Array, scratch: Array) -> None:
    """Leave the weighted mean of the entry's tokens in its row of `scratch`."""
    rate, sides, size = position_bias.shape
    gates, values = scratch[_GATES], scratch[_VALUES]
    peaks, sums, mean = scratch[_PEAKS], scratch[_SUMS], scratch[_MEAN]
    for i in range(size):
        peaks[i] = -np.inf
        sums[i] = 0
        mean[i] = 0

    first_own = entry * rate
    first = max(0, first_own - (sides - 1) * rate)
    for knows_peaks in (False, True):
        for position in range(first, first_own + rate):
            side = 0 if position < first_own else sides - 1
            bias = position_bias[position % rate, side]
            _read(tokens, position, sides + side, gates)
            if not knows_peaks:
                for i in range(size):
                    peaks[i] = max(peaks[i], gates[i] + bias[i])
                continue
            _read(tokens, position, side, values)
            for i in range(size):
                gates[i] = exp(gates[i] + bias[i] - peaks[i])
            for i in range(size):
                sums[i] += gates[i]
                mean[i] += gates[i] * values[i]
    for i in range(size):
        mean[i] /= sums[i]


@kernel
def compress(
    part: int,
    team: Array,
    threads: int,
    entry_fields: CacheFields,
    buffer_fields: PagingFields,
    buffer_slots: Array,
    series: Array,
    positions: Array,
    sequence_of_token: Array,
    query_starts: Array,
    draft_depths: Array | None,
    position_bias: Array,
    norm_weight: Array,
    epsilon: float,
    rotation: Array,
    all_scratch: Array,
) -> None:
    """Keep each token's series, and write the entry that it finishes, if any.

    `series` has the axes (token, series, element), and `position_bias` (token within an entry, series, element).
    Parts write only the step's own tokens to the buffers, and read only earlier ones, so none waits for another.
    """
    parts = min(threads, len(series))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    entries = cache_from(entry_fields)
    rate = entries.tokens_per_entry
    scratch = all_scratch[part]
    result = scratch[_VALUES]
    for token in share(len(series), part, parts):
        sequence = sequence_of_token[token]
        first_token = query_starts[sequence]
        if draft_depths is not None:
            # The rows before a draft are of this step too, and may not be in the buffers yet.
            first_token -= draft_depths[sequence]
        tokens = _Tokens(Paging(*buffer_fields), buffer_slots, sequence, positions[first_token], series[first_token:])
        _keep(tokens, positions[token])
        entry, place = divmod(positions[token], rate)
        if place == rate - 1:
            _pool(tokens, entry, position_bias, scratch)
            rms_norm(scratch[_MEAN], norm_weight, float32(epsilon), result)
            rotate_halves(result[len(result) - rotation.shape[1] :], rotation[entry * rate])
            rows, row = locate_entry(entries, sequence, entry)
            write_row(entries.kv_format, result, _NO_STATIC_SCALE, rows[row])
