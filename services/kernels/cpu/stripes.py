"""What only context ranks need: finding their own keys, and merging their partials."""

import numpy as np
from numpy import float32

from transom.services.kernels.cpu.jit import Array, helper, kernel, share
from transom.services.kernels.cpu.rows import exp
from transom.services.kernels.cpu.team import UNSPLIT, run_parts
from transom.services.kernels.cpu.threading_intrinsics import this_call
from transom.services.kernels.sparse import NO_ENTRY
from transom.services.kernels.stripes import Stripe

StripeFields = tuple[int, int, int]
"""How Python hands a Stripe to a kernel."""
UNCUT: StripeFields = (0, 1, 1)
"""It stands for None, for which Numba would compile each kernel again."""


def stripe_fields(stripe: Stripe | None) -> StripeFields:
    return UNCUT if stripe is None else (stripe.rank, stripe.ranks, stripe.tokens)


@helper
def is_cut(stripe: StripeFields) -> bool:
    _, ranks, _ = stripe
    return ranks > 1


@helper
def has_token(stripe: StripeFields, position: int) -> bool:
    rank, ranks, tokens = stripe
    return ranks == 1 or position // tokens % ranks == rank


@helper
def keys_before(stripe: StripeFields, position: int) -> int:
    """Count the stripe's tokens before a position. If it has that token, this is the number of its key."""
    rank, ranks, tokens = stripe
    if ranks == 1:
        return position
    blocks, rest = divmod(position, ranks * tokens)
    return blocks * tokens + min(max(rest - rank * tokens, 0), tokens)


@kernel
def keep_own(part: int, team: Array, threads: int, stripe: StripeFields, chosen: Array, out: Array) -> None:
    """Turn each row of chosen tokens into the numbers of the stripe's keys among them, and then NO_ENTRY."""
    parts = min(threads, len(chosen))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    for token in share(len(chosen), part, parts):
        keys = out[token]
        count = 0
        for position in chosen[token]:
            if position != NO_ENTRY and has_token(stripe, position):
                keys[count] = keys_before(stripe, position)
                count += 1
        for i in range(count, len(keys)):
            keys[i] = NO_ENTRY


@helper
def _merge_head(partials: Array, token: int, head: int, sink: float32, out: Array) -> None:
    peak = sink
    for rank in range(len(partials)):
        peak = max(peak, partials[rank, token, head, -1])
    for i in range(len(out)):
        out[i] = 0

    weight_sum = float32(0) if sink == -np.inf else exp(sink - peak)
    for rank in range(len(partials)):
        partial = partials[rank, token, head]
        if partial[-1] == -np.inf:
            continue
        weight = exp(partial[-1] - peak)
        weight_sum += weight
        for i in range(len(out)):
            out[i] += weight * partial[i]
    if weight_sum != 0:
        for i in range(len(out)):
            out[i] /= weight_sum


@kernel
def merge(part: int, team: Array, threads: int, partials: Array, sinks: Array, out: Array) -> None:
    """Merge in the ranks' order. `out` has the axes (token, head, element), and `sinks` may be empty."""
    parts = min(threads, len(out))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    for token in share(len(out), part, parts):
        for head in range(out.shape[1]):
            sink = sinks[head] if len(sinks) else float32(-np.inf)
            _merge_head(partials, token, head, sink, out[token, head])
