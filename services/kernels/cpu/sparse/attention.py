"""Attention over a token's entries and then its window, which reads each of those rows once, and no others.

A task is one token and some of its heads, which share every load. It takes the keys KEYS_AT_ONCE at a time with a
running softmax, as FlashAttention does, so no scratch grows with the context. The keys are counted from the token's own
first one, so the order of each sum depends on nothing but the token.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32

from transom.services.kernels.cpu.intrinsics import PANEL, TILE_ROWS, largest, multiply_tile, total
from transom.services.kernels.cpu.jit import Array, helper, kernel, share
from transom.services.kernels.cpu.rows import exp
from transom.services.kernels.cpu.sparse.entries import (
    Cache,
    CacheFields,
    cache_from,
    count_seen,
    fill_panel,
    read_entry,
)
from transom.services.kernels.cpu.stripes import StripeFields, is_cut, keys_before
from transom.services.kernels.cpu.team import UNSPLIT, run_parts
from transom.services.kernels.cpu.threading_intrinsics import this_call
from transom.services.kernels.sparse import NO_ENTRY

KEYS_AT_ONCE = 64
TASK_HEADS = 72
"""At most. Their queries and sums have to stay in the second-level cache."""
_PREFETCH_ROWS = 4


class Scratch(NamedTuple):
    """One part's. The arrays that Python hands over have an axis more, for the parts."""

    gathered: Array
    """(key, element)"""
    panel: Array
    """(element, key)"""
    weights: Array
    """(head, key)"""
    mixed: Array
    """(head, element): the weighted sum of the values so far."""
    peaks: Array
    """For each head, the highest score so far. Weights are relative to it."""
    sums: Array
    """For each head, the sum of the weights so far."""


class _Keys(NamedTuple):
    """The rows that one token attends to."""

    sequence: int
    chosen: Array
    """If this is empty, every entry counts as chosen."""
    entry_start: int
    """Where among the chosen ones the token's entries begin."""
    entry_count: int
    window_start: int
    window_count: int


@helper
def _count_chosen(chosen: Array) -> int:
    count = len(chosen)
    while count and chosen[count - 1] == NO_ENTRY:
        count -= 1
    return count


@helper
def _gather(entries: Cache, window: Cache, keys: _Keys, first: int, out: Array) -> None:
    """Fill `out` with the token's keys, from its number `first` on."""
    for row in range(len(out)):
        key = first + row
        if key < keys.entry_count:
            upcoming = min(key + _PREFETCH_ROWS, keys.entry_count - 1)
            key, upcoming = keys.entry_start + key, keys.entry_start + upcoming
            if len(keys.chosen):
                key, upcoming = keys.chosen[key], keys.chosen[upcoming]
            read_entry(entries, keys.sequence, key, upcoming, out[row])
        else:
            key -= keys.entry_count
            upcoming = min(key + _PREFETCH_ROWS, keys.window_count - 1)
            read_entry(window, keys.sequence, keys.window_start + key, keys.window_start + upcoming, out[row])


@helper
def _score(queries: Array, count: int, scratch: Scratch) -> None:
    """Put the dot products of each head with the `count` gathered keys in the place of their weights."""
    heads, size = queries.shape
    for key in range(0, count, PANEL):
        fill_panel(scratch.gathered[key : min(count, key + PANEL)], size, scratch.panel)
        for head in range(0, heads, TILE_ROWS):
            height = min(TILE_ROWS, heads - head)
            scores = scratch.weights[head, key:]
            multiply_tile(height, size, queries[head], size, scratch.panel, PANEL, scores, KEYS_AT_ONCE, False)


@helper
def _weigh(head: int, count: int, scale: float32, scratch: Scratch) -> None:
    """Turn a head's dot products into weights. If one is the highest yet, first scale down what has been summed."""
    weights = scratch.weights[head, :count]
    peak = largest(weights) * scale
    if peak > scratch.peaks[head]:
        factor = exp(scratch.peaks[head] - peak)
        scratch.peaks[head] = peak
        scratch.sums[head] *= factor
        mixed = scratch.mixed[head]
        for i in range(len(mixed)):
            mixed[i] *= factor
    peak = scratch.peaks[head]
    for i in range(len(weights)):
        weights[i] = exp(weights[i] * scale - peak)
    scratch.sums[head] += total(weights)


@helper
def _mix(heads: int, count: int, value_size: int, scratch: Scratch) -> None:
    width = scratch.gathered.shape[1]
    for i in range(0, value_size, PANEL):
        values = scratch.gathered[0, i:]
        for head in range(0, heads, TILE_ROWS):
            height = min(TILE_ROWS, heads - head)
            mixed = scratch.mixed[head, i:]
            multiply_tile(height, count, scratch.weights[head], KEYS_AT_ONCE, values, width, mixed, width, True)


@helper
def _attend_task(
    entries: Cache,
    window: Cache,
    keys: _Keys,
    queries: Array,
    sinks: Array,
    scale: float32,
    scratch: Scratch,
    is_partial: bool,
    out: Array,
) -> None:
    heads = len(out)
    value_size = out.shape[1] - is_partial
    for head in range(heads):
        # The sink is the first key. One of minus infinity loses its weight to the next.
        scratch.peaks[head] = sinks[head] if len(sinks) else -np.inf
        scratch.sums[head] = 1
        mixed = scratch.mixed[head]
        for i in range(len(mixed)):
            mixed[i] = 0

    key_count = keys.entry_count + keys.window_count
    for first in range(0, key_count, KEYS_AT_ONCE):
        count = min(KEYS_AT_ONCE, key_count - first)
        _gather(entries, window, keys, first, scratch.gathered[:count])
        _score(queries, count, scratch)
        for head in range(heads):
            _weigh(head, count, scale, scratch)
        _mix(heads, count, value_size, scratch)

    for head in range(heads):
        result = out[head]
        mixed = scratch.mixed[head]
        weight_sum = scratch.sums[head]
        for i in range(value_size):
            result[i] = mixed[i] / weight_sum
        if is_partial:
            result[-1] = scratch.peaks[head] + np.log(weight_sum)


@kernel
def attend(
    part: int,
    team: Array,
    threads: int,
    entry_fields: CacheFields,
    has_entries: bool,
    chosen: Array,
    window_fields: CacheFields,
    window_tokens: int,
    stripe: StripeFields,
    entry_share: tuple[int, int],
    queries: Array,
    positions: Array,
    sequence_of_token: Array,
    scale: float,
    sinks: Array,
    all_scratch: tuple[Array, ...],
    out: Array,
) -> None:
    """Attend for every `threads`th task.

    `queries` and `out` have the axes (token, head, element). `sinks` may be empty, and so may each row of `chosen`.
    The window has only the stripe's keys. If that is cut, `out` is a partial, and `sinks` must be empty.
    `entry_share` says which part of each token's entries to read, and of how many.
    """
    if part == UNSPLIT:
        return run_parts(team, this_call(), threads)
    entries = cache_from(entry_fields)
    window = cache_from(window_fields)
    gathered, panel, weights, mixed, peaks, sums = all_scratch
    scratch = Scratch(gathered[part], panel[part], weights[part], mixed[part], peaks[part], sums[part])
    tokens, heads, _ = queries.shape
    tiles = (heads + TILE_ROWS - 1) // TILE_ROWS
    # Each task reads the keys anew, so heads are cut finer only to give every thread a task.
    tasks_per_token = min(tiles, max((heads + TASK_HEADS - 1) // TASK_HEADS, (threads + tokens - 1) // tokens))

    for task in range(part, tokens * tasks_per_token, threads):
        token, piece = divmod(task, tasks_per_token)
        own_tiles = share(tiles, piece, tasks_per_token)
        own = slice(own_tiles.start * TILE_ROWS, own_tiles.stop * TILE_ROWS)
        end = positions[token] + 1
        seen = count_seen(entries, positions[token]) if has_entries else 0
        entry_count = _count_chosen(chosen[token]) if chosen.shape[1] else seen
        own_entries = share(entry_count, *entry_share)
        window_start = keys_before(stripe, max(0, end - window_tokens))
        window_count = keys_before(stripe, end) - window_start
        sequence = sequence_of_token[token]
        keys = _Keys(sequence, chosen[token], own_entries.start, len(own_entries), window_start, window_count)
        inputs = (queries[token, own], sinks[own], float32(scale))
        _attend_task(entries, window, keys, *inputs, scratch, is_cut(stripe), out[token, own])
