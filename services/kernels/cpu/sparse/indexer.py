"""The indexer: one kernel scores the entries for a few tokens, and another chooses the best.

Threads share out the entries, so a single decode keeps them all busy. An entry's score has a lane to itself, and sums
over the elements and then over the heads in order, so it does not depend on what is scored beside it.

Scores are kept as integers that are ordered as the floats are. The lowest one to choose is then found bit by bit, by
counting. That is at most 32 passes, but they vectorize, which a histogram's would not.
"""

import numpy as np
from numpy import int32

from transom.services.kernels.cpu.intrinsics import PANEL
from transom.services.kernels.cpu.jit import Array, helper, kernel, share
from transom.services.kernels.cpu.sparse.entries import (
    Cache,
    CacheFields,
    cache_from,
    count_seen,
    fill_panel,
    read_entry,
)
from transom.services.kernels.cpu.sparse.intrinsics import score_panel
from transom.services.kernels.cpu.team import UNSPLIT, run_parts
from transom.services.kernels.cpu.threading_intrinsics import this_call
from transom.services.kernels.sparse import NO_ENTRY

# These share each load of a key. Their queries have to stay in the second-level cache.
_TOKENS_IN_A_RUN = 8
_LOWEST = int(np.iinfo(int32).min)


@helper
def _load_panel(keys: Cache, sequence: int, first: int, seen: int, size: int, gathered: Array, panel: Array) -> None:
    count = min(PANEL, seen - first)
    for lane in range(count):
        read_entry(keys, sequence, first + lane, min(first + lane + PANEL, seen - 1), gathered[lane])
    fill_panel(gathered[:count], size, panel)


@kernel
def score(
    part: int,
    team: Array,
    threads: int,
    key_fields: CacheFields,
    queries: Array,
    weights: Array,
    positions: Array,
    sequence_of_token: Array,
    top_k: int,
    all_gathered: Array,
    all_panels: Array,
    scores: Array,
) -> None:
    """Fill the row of `scores` of each token that sees more than `top_k` entries, in whole panels.

    `queries` has the axes (token, head, element). The `all_` arrays have scratch for each part.
    """
    if part == UNSPLIT:
        return run_parts(team, this_call(), threads)
    keys = cache_from(key_fields)
    tokens, _, size = queries.shape
    panel = all_panels[part]
    end = 0
    while end < tokens:
        start = end
        end += 1
        if count_seen(keys, positions[start]) <= top_k:
            continue
        sequence = sequence_of_token[start]
        while end < min(tokens, start + _TOKENS_IN_A_RUN) and sequence_of_token[end] == sequence:
            end += 1
        seen = count_seen(keys, positions[end - 1])
        for number in share((seen + PANEL - 1) // PANEL, part, threads):
            first = number * PANEL
            _load_panel(keys, sequence, first, seen, size, all_gathered[part], panel)
            for token in range(start, end):
                score_panel(queries[token], weights[token], panel, scores[token, first:])


@helper
def _count_from(scores: Array, lowest: int) -> int32:
    # In 32 bits, a vector has twice the lanes.
    bound = int32(lowest)
    count = int32(0)
    for i in range(len(scores)):
        count = int32(count + (scores[i] >= bound))
    return count


@helper
def _find_cutoff(scores: Array, top_k: int) -> tuple[int, int]:
    """Find a score such that the best are those above it and some that equal it. Also return how many of the latter."""
    cutoff = _LOWEST
    above = 0
    for bit in range(31, -1, -1):
        trial = cutoff + (1 << bit)
        count = int(_count_from(scores, trial))
        if count == top_k:
            return trial, top_k
        if count > top_k:
            cutoff = trial
        else:
            above = count
    return cutoff, top_k - above


@helper
def _choose_best(scores: Array, chosen: Array) -> None:
    """There must be more scores than places."""
    cutoff, ties = _find_cutoff(scores, len(chosen))
    count = 0
    entry = 0
    while count < len(chosen):
        # Every entry is written, and most are overwritten, since a branch could not be predicted.
        chosen[count] = entry
        is_tie = scores[entry] == cutoff
        count += (scores[entry] > cutoff) | (is_tie & (ties > 0))
        ties -= is_tie
        entry += 1


@kernel
def choose(
    part: int, team: Array, threads: int, scores: Array, positions: Array, tokens_per_entry: int, chosen: Array
) -> None:
    """Fill each token's row of `chosen`. A part is one token."""
    if part == UNSPLIT:
        return run_parts(team, this_call(), len(chosen))
    seen = (positions[part] + 1) // tokens_per_entry
    own = chosen[part]
    if seen > len(own):
        _choose_best(scores[part, :seen], own)
    else:
        for place in range(len(own)):
            own[place] = place if place < seen else NO_ENTRY
