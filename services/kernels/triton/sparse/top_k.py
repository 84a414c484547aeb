"""An exact top-k that reads a token's ranks only twice, with one program for each token.

1. The ranks are dealt out to `LANES` lanes, and each lane keeps its best. The k-th best of those is a floor that at
   least k entries reach, and with twice k lanes usually not many more. With fewer than k, it is below every rank.
2. The entries that reach it are listed in order, in the second half of the token's scratch.
3. Bisection finds the k-th best rank on that list. The entries above it are chosen, and the earliest that equal it.

Nothing is atomic and nothing is rounded, so the choice depends on the ranks alone. Many equal ranks only slow it.
"""

import triton
import triton.language as tl

from transom.services.kernels import sparse

RANKS_IN_A_LOAD = tl.constexpr(16)
"""`width` is a multiple of this, so that the loads can be wide."""
_NO_ENTRY = tl.constexpr(sparse.NO_ENTRY)
_NO_RANK = tl.constexpr(-(1 << 31))
_LOADS_IN_FLIGHT = tl.constexpr(3)


@triton.jit(do_not_specialize=["first_token"])
def choose_entries(
    chosen: tl.tensor,
    scratch: tl.tensor,
    width: tl.tensor,
    positions: tl.tensor,
    first_token: tl.tensor,
    TOKENS_PER_ENTRY: tl.constexpr,
    TOP_K: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token = first_token + tl.program_id(0)
    out = chosen + token.to(tl.int64) * TOP_K
    seen = (tl.load(positions + token) + 1) // TOKENS_PER_ENTRY
    lanes = tl.arange(0, LANES)
    if seen <= TOP_K:
        for first in range(0, TOP_K, LANES):
            places = first + lanes
            tl.store(out + places, tl.where(places < seen, places, _NO_ENTRY), places < TOP_K)
        return

    ranks = scratch + tl.program_id(0) * (2 * width)
    bests = tl.full((LANES,), _NO_RANK, tl.int32)
    for first in tl.range(0, seen, LANES, num_stages=_LOADS_IN_FLIGHT):
        bests = tl.maximum(bests, _load_ranks(ranks, first + lanes, seen))
    highest = tl.max(bests, 0)
    if TOP_K > LANES:
        floor = tl.full((), _NO_RANK + 1, tl.int32)
    else:
        lowest = tl.min(tl.where(lanes < seen, bests, highest), 0)
        # A floor that is a little too low spares turns of bisection.
        floor = _bisect(lowest, highest, bests, None, TOP_K, TOP_K + TOP_K // 8)

    numbers = ranks + width
    count = tl.zeros((), tl.int32)
    for first in tl.range(0, seen, LANES, num_stages=_LOADS_IN_FLIGHT):
        count = _append(numbers, count, first + lanes, _load_ranks(ranks, first + lanes, seen) >= floor)
    tl.debug_barrier()  # Other threads read the list than wrote it.

    listed = (ranks, numbers, count)
    first_listed = _load_listed(listed, lanes)[1]
    threshold = _bisect(floor, highest, first_listed, listed, TOP_K, TOP_K)
    ties_left = TOP_K - _count_above(threshold, first_listed, listed)
    taken = tl.zeros((), tl.int32)
    for first in range(0, count, LANES):
        their_numbers, their_ranks = _load_listed(listed, first + lanes)
        ties = (their_ranks == threshold).to(tl.int32)
        is_early_tie = (ties > 0) & (tl.cumsum(ties, 0) <= ties_left)
        taken = _append(out, taken, their_numbers, (their_ranks > threshold) | is_early_tie)
        ties_left -= tl.sum(ties, 0)


@triton.jit
def _load_ranks(ranks: tl.tensor, numbers: tl.tensor, seen: tl.tensor) -> tl.tensor:
    loaded = tl.load(ranks + numbers, numbers < tl.cdiv(seen, RANKS_IN_A_LOAD) * RANKS_IN_A_LOAD)
    return tl.where(numbers < seen, loaded, _NO_RANK)


@triton.jit
def _load_listed(listed: tl.tuple, places: tl.tensor) -> tl.tuple:
    """Load the numbers at these places of the list, and their ranks."""
    ranks, numbers, count = listed
    their_numbers = tl.load(numbers + places, places < count, 0)
    return their_numbers, tl.load(ranks + their_numbers, places < count, _NO_RANK)


@triton.jit
def _append(target: tl.tensor, length: tl.tensor, numbers: tl.tensor, is_taken: tl.tensor) -> tl.tensor:
    """Write some of the numbers after the `length` that a list has, in order. Return its new length."""
    ones = is_taken.to(tl.int32)
    tl.store(target + (length + tl.cumsum(ones, 0) - 1), numbers, is_taken)
    return length + tl.sum(ones, 0)


@triton.jit
def _bisect(
    low: tl.tensor, high: tl.tensor, ranks: tl.tensor, listed: tl.tuple, LEAST: tl.constexpr, MOST: tl.constexpr
) -> tl.tensor:
    """Find a rank that from `LEAST` to `MOST` entries reach. If ties leave none, find the highest that more reach."""
    while low < high:
        middle = (low | high) - ((low ^ high) >> 1)  # rounded up, and without overflow
        count = _count_above(middle - 1, ranks, listed)
        low = tl.where(count < LEAST, low, middle)
        high = tl.where(count < LEAST, middle - 1, tl.where(count <= MOST, middle, high))
    return low


@triton.jit
def _count_above(rank: tl.tensor, ranks: tl.tensor, listed: tl.tuple) -> tl.tensor:
    """Count in `ranks`. Unless `listed` is None, they begin that list, and any more of it are read from memory."""
    LANES: tl.constexpr = ranks.shape[0]
    counts = (ranks > rank).to(tl.int32)
    if listed is not None:
        for first in range(LANES, listed[2], LANES):
            counts += (_load_listed(listed, first + tl.arange(0, LANES))[1] > rank).to(tl.int32)
    return tl.sum(counts, 0)
