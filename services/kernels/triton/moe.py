"""The `MoeKernels` in Triton. They take four launches where torch takes about twenty, and move each row only once."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from transom.services.kernels.moe import NO_PLACE, Dispatch, Routing, Scoring

_COLUMNS_AT_ONCE = 1024
_PAIRS_AT_ONCE = 2048
_INFINITY = tl.constexpr(float("inf"))
_NO_PLACE = tl.constexpr(NO_PLACE)
_SOFTMAX = tl.constexpr(Scoring.SOFTMAX.value)
_SIGMOID = tl.constexpr(Scoring.SIGMOID.value)
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)


def choose(
    logits: Tensor, selection_bias: Tensor | None, routing: Routing, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    expert_ids = logits.new_empty(tokens, routing.top_k, dtype=torch.int32)
    weights = logits.new_empty(tokens, routing.top_k)
    group_size = experts // routing.groups
    padded_sizes = map(next_power_of_2, (routing.groups, group_size, routing.top_k))
    choose_experts[tokens,](
        logits, selection_bias, expert_scales, expert_ids, weights, routing, group_size, *padded_sizes, num_warps=1
    )
    return expert_ids, weights


def look_up(logits: Tensor, table: Tensor, tokens: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    experts = logits.shape[1]
    expert_ids = table.new_empty(len(tokens), routing.top_k)
    weights = logits.new_empty(len(tokens), routing.top_k)
    padded_sizes = map(next_power_of_2, (experts, routing.top_k))
    look_up_experts[len(tokens),](
        logits, table, tokens, expert_ids, weights, routing, experts, *padded_sizes, num_warps=1
    )
    return expert_ids, weights


def dispatch(
    tokens: Tensor, expert_ids: Tensor, experts: int, weights: Tensor | None = None, first_expert: int = 0
) -> Dispatch[Tensor]:
    pairs = expert_ids.numel()
    width = tokens.shape[1]
    inputs = tokens.new_empty(pairs, width)
    starts = tokens.new_empty(experts + 1, dtype=torch.int32)
    places = torch.empty_like(expert_ids)
    sort_pairs[experts + 1,](expert_ids, starts, places, pairs, first_expert, _PAIRS_AT_ONCE, num_warps=8)
    grid = (len(tokens), cdiv(width, _COLUMNS_AT_ONCE))
    spread_tokens[grid](tokens, places, weights, inputs, expert_ids.shape[1], width, _COLUMNS_AT_ONCE)
    return Dispatch(inputs, starts, places)


def combine(outputs: Tensor, places: Tensor, weights: Tensor | None, shared: Tensor | None) -> Tensor:
    tokens, top_k = places.shape
    width = outputs.shape[1]
    sums = outputs.new_empty(tokens, width)
    grid = (tokens, cdiv(width, _COLUMNS_AT_ONCE))
    sum_outputs[grid](outputs, places, weights, shared, sums, top_k, width, _COLUMNS_AT_ONCE)
    return sums


@triton.jit
def choose_experts(
    logits: tl.tensor,
    selection_bias: tl.tensor,
    expert_scales: tl.tensor,
    expert_ids: tl.tensor,
    weights: tl.tensor,
    ROUTING: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
) -> None:
    """Choose with one program for each token, whose tile has a row for each group. Of equals, the first wins."""
    EXPERTS: tl.constexpr = ROUTING.groups * GROUP_SIZE
    TOP_K: tl.constexpr = ROUTING.top_k
    token = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, PADDED_GROUPS)[:, None]
    members = tl.arange(0, PADDED_SIZE)[None, :]
    is_expert = (groups < ROUTING.groups) & (members < GROUP_SIZE)
    ids = tl.where(is_expert, groups * GROUP_SIZE + members, EXPERTS)
    scores = _scores(tl.load(logits + token * EXPERTS + ids, is_expert, -_INFINITY), ROUTING)

    merits = scores if selection_bias is None else scores + tl.load(selection_bias + ids, is_expert, 0.0)
    # A token of NaN must still get real experts, or other kernels would look for its rows outside their arrays.
    merits = tl.where(merits == merits, merits, _INFINITY)
    merits = tl.where(is_expert, merits, -_INFINITY)
    if ROUTING.top_groups < ROUTING.groups:
        merits = _mask_losing_groups(merits, ROUTING)

    ranks = tl.arange(0, PADDED_TOP_K)
    chosen_ids = tl.zeros((PADDED_TOP_K,), tl.int32)
    chosen_scores = tl.zeros((PADDED_TOP_K,), tl.float32)
    for rank in tl.static_range(TOP_K):
        best = tl.min(tl.where(merits == tl.max(merits), ids, EXPERTS))
        chosen_ids = tl.where(ranks == rank, best, chosen_ids)
        chosen_scores = tl.where(ranks == rank, tl.sum(tl.where(ids == best, scores, 0.0)), chosen_scores)
        merits = tl.where(ids == best, -_INFINITY, merits)
    chosen_scores = _weights(chosen_scores, ROUTING)
    if expert_scales is not None:
        chosen_scores *= tl.load(expert_scales + chosen_ids)
    tl.store(expert_ids + token * TOP_K + ranks, chosen_ids, ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, chosen_scores, ranks < TOP_K)


@triton.jit(do_not_specialize_on_alignment=["tokens"])
def look_up_experts(
    logits: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    expert_ids: tl.tensor,
    weights: tl.tensor,
    ROUTING: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
) -> None:
    """Look up with one program for each token."""
    TOP_K: tl.constexpr = ROUTING.top_k
    token = tl.program_id(0).to(tl.int64)
    ids = tl.arange(0, PADDED_EXPERTS)
    scores = _scores(tl.load(logits + token * EXPERTS + ids, ids < EXPERTS, -_INFINITY), ROUTING)
    ranks = tl.arange(0, PADDED_TOP_K)
    chosen_ids = tl.load(table + tl.load(tokens + token) * TOP_K + ranks, ranks < TOP_K, -1)
    chosen_scores = tl.sum(tl.where(chosen_ids[:, None] == ids[None, :], scores[None, :], 0.0), 1)
    tl.store(expert_ids + token * TOP_K + ranks, chosen_ids, ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, _weights(chosen_scores, ROUTING), ranks < TOP_K)


@triton.jit
def _scores(logits: tl.tensor, ROUTING: tl.constexpr) -> tl.tensor:
    if ROUTING.scoring == _SOFTMAX:
        powers = tl.exp(logits - tl.max(logits))
        scores = powers / tl.sum(powers)
    elif ROUTING.scoring == _SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        # Adding 1 loses most digits of a small power, which the second term puts back.
        power = tl.exp(-tl.abs(logits))
        rounded = 1 + power
        log1p = tl.log(rounded) + (power - (rounded - 1)) / rounded
        scores = tl.sqrt(tl.maximum(logits, 0.0) + log1p)
    return scores


@triton.jit
def _weights(chosen_scores: tl.tensor, ROUTING: tl.constexpr) -> tl.tensor:
    if ROUTING.renormalize:
        chosen_scores /= tl.sum(chosen_scores) + _TINY
    return chosen_scores * ROUTING.scale


@triton.jit
def _mask_losing_groups(merits: tl.tensor, ROUTING: tl.constexpr) -> tl.tensor:
    group_merits, best_members = tl.max(merits, 1, return_indices=True)
    if ROUTING.scoring != _SOFTMAX:
        is_best = tl.arange(0, merits.shape[1])[None, :] == best_members[:, None]
        group_merits += tl.max(tl.where(is_best, -_INFINITY, merits), 1)
    groups = tl.arange(0, merits.shape[0])
    own, other = group_merits[:, None], group_merits[None, :]
    is_beaten = (other > own) | ((other == own) & (groups[None, :] < groups[:, None]))
    better_groups = tl.sum(is_beaten.to(tl.int32), 1)
    return tl.where(better_groups[:, None] < ROUTING.top_groups, merits, -_INFINITY)


@triton.jit(do_not_specialize=["pairs", "first_expert"])
def sort_pairs(
    expert_ids: tl.tensor,
    starts: tl.tensor,
    places: tl.tensor,
    pairs: tl.tensor,
    first_expert: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> None:
    """A counting sort. The program for each of `starts` counts the earlier experts' pairs, and places its own.

    The last program has no expert. It marks the pairs that have no place.
    """
    run = tl.program_id(0)
    is_last = run == tl.num_programs(0) - 1
    expert = first_expert + run
    earlier = tl.zeros((AT_ONCE,), tl.int32)
    for first in range(0, pairs, AT_ONCE):
        some = first + tl.arange(0, AT_ONCE)
        ids = tl.load(expert_ids + some, some < pairs, expert)
        is_earlier = (ids >= first_expert) & (ids < expert)
        earlier += is_earlier.to(tl.int32)
        tl.store(places + some, _NO_PLACE, is_last & (some < pairs) & ~is_earlier)
    next_place = tl.sum(earlier)
    tl.store(starts + run, next_place)
    if is_last:
        return
    for first in range(0, pairs, AT_ONCE):
        some = first + tl.arange(0, AT_ONCE)
        is_own = tl.load(expert_ids + some, some < pairs, -1) == expert
        own_so_far = tl.cumsum(is_own.to(tl.int32), 0)
        tl.store(places + some, next_place + own_so_far - 1, is_own)
        next_place += tl.max(own_so_far)


@triton.jit
def spread_tokens(
    tokens: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    inputs: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Copy each token to its places, with one program for each `COLUMNS` of it. `weights` may be None."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.load(tokens + token * WIDTH + columns, columns < WIDTH)
    for rank in tl.static_range(TOP_K):
        place = tl.load(places + token * TOP_K + rank).to(tl.int64)
        copy = row if weights is None else (row * tl.load(weights + token * TOP_K + rank)).to(row.dtype)
        tl.store(inputs + place * WIDTH + columns, copy, (columns < WIDTH) & (place != _NO_PLACE))


@triton.jit
def sum_outputs(
    outputs: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    sums: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add up in float32, with one program for each `COLUMNS` of each token. `weights` and `shared` may be None."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for rank in tl.static_range(TOP_K):
        place = tl.load(places + token * TOP_K + rank).to(tl.int64)
        output = tl.load(outputs + place * WIDTH + columns, (columns < WIDTH) & (place != _NO_PLACE), 0.0)
        output = output.to(tl.float32)
        total += output if weights is None else tl.load(weights + token * TOP_K + rank) * output
    if shared is not None:
        total += tl.load(shared + token * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(sums + token * WIDTH + columns, total.to(sums.dtype.element_ty), columns < WIDTH)
