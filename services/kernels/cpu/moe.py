"""The `MoeKernels` with Numba.

Released models must keep the bits that they had when torch routed their tokens. So sums have the order and the
precision of the reference's, and sigmoids repeat its arithmetic. A softmax is left to torch, since the order of its sum
depends on the processor.
"""

import numpy as np
import torch
from numpy import float32, float64

from transom.services.kernels.cpu.intrinsics import fma, power_of_two
from transom.services.kernels.cpu.jit import Array, helper, kernel, share
from transom.services.kernels.cpu.rows import ROUNDER
from transom.services.kernels.cpu.team import UNSPLIT, Team, run_parts
from transom.services.kernels.cpu.threading_intrinsics import this_call
from transom.services.kernels.moe import NO_PLACE, Dispatch, Routing, Scoring

# An empty array stands for None, for which Numba would compile each kernel again.
_NO_VECTOR = np.empty(0, np.float32)
_NO_ROWS = np.empty((0, 0), np.float32)
_SIGMOID = int(Scoring.SIGMOID)
_SOFTMAX = int(Scoring.SOFTMAX)
_TINY = np.finfo(np.float32).tiny
_INFINITY = float32(np.inf)
# The constants of SLEEF's expf, which torch's softmax calls.
_LOG2_E = float32(np.log2(np.e))
_LN2_HIGH = float32(0.693145751953125)
_LN2_LOW = float32(1.428606765330187e-06)
_EXP_SERIES = tuple(map(float32, (0.0013930435525253415, 0.008333360776305199, 0.041666485369205475, 1 / 6, 0.5)))
_EXP_LEADING = float32(0.00019852761761285365)
_EXP_UNDERFLOW = float32(-104)


class CpuMoe:
    def __init__(self, team: Team) -> None:
        self._team = team

    def choose(
        self, logits: Array, selection_bias: Array | None, routing: Routing, expert_scales: Array | None = None
    ) -> tuple[Array, Array]:
        tokens, experts = logits.shape
        expert_ids = np.empty((tokens, routing.top_k), np.int32)
        weights = np.empty((tokens, routing.top_k), np.float32)
        self._team.launch(
            _choose,
            self._after_any_softmax(logits, routing),
            _NO_VECTOR if selection_bias is None else selection_bias,
            _NO_VECTOR if expert_scales is None else expert_scales,
            int(routing.scoring),
            routing.groups,
            routing.top_groups,
            routing.renormalize,
            float(routing.scale),
            np.empty((self._team.most_threads, 3, experts), np.float32),
            expert_ids,
            weights,
        )
        return expert_ids, weights

    def look_up(self, logits: Array, table: Array, tokens: Array, routing: Routing) -> tuple[Array, Array]:
        expert_ids = np.empty((len(tokens), routing.top_k), np.int32)
        weights = np.empty((len(tokens), routing.top_k), np.float32)
        logits = self._after_any_softmax(logits, routing)
        weighting = (int(routing.scoring), routing.renormalize, float(routing.scale))
        self._team.launch(_look_up, logits, table, tokens, *weighting, expert_ids, weights)
        return expert_ids, weights

    def dispatch(
        self, tokens: Array, expert_ids: Array, experts: int, weights: Array | None = None, first_expert: int = 0
    ) -> Dispatch[Array]:
        inputs = np.empty((expert_ids.size, tokens.shape[1]), np.float32)
        starts = np.empty(experts + 1, np.int32)
        places = np.empty_like(expert_ids)
        weights = _NO_ROWS if weights is None else weights
        self._team.launch(_dispatch, tokens, expert_ids, first_expert, weights, inputs, starts, places)
        if starts[-1] < len(inputs):
            # Later kernels are spared the unused rows. Their shapes then depend on the routing, which no replay can do.
            self._team.note_work_outside_kernels()
            inputs = inputs[: starts[-1]]
        return Dispatch(inputs, starts, places)

    def combine(self, outputs: Array, places: Array, weights: Array | None, shared: Array | None) -> Array:
        sums = np.empty((len(places), outputs.shape[1]), np.float32)
        weights = _NO_ROWS if weights is None else weights
        self._team.launch(_combine, outputs, places, weights, _NO_ROWS if shared is None else shared, sums)
        return sums

    def _after_any_softmax(self, logits: Array, routing: Routing) -> Array:
        if not routing.is_softmax:
            return logits
        self._team.note_work_outside_kernels()
        return torch.from_numpy(logits).softmax(dim=1).numpy()


@helper
def _exp_as_torch(x: float32) -> float32:
    """Compute e**x for an x that is not above 0. It differs from `rows.exp` in the last bit. NaN stays NaN."""
    clamped = _EXP_UNDERFLOW if x < _EXP_UNDERFLOW else x
    exponent = np.rint(clamped * _LOG2_E)
    rest = fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, clamped))
    series = _EXP_LEADING
    for coefficient in _EXP_SERIES:
        series = fma(series, rest, coefficient)
    series = float32(1) + fma(rest * rest, series, rest)
    # In two steps, since the result may be subnormal.
    half = np.floor(exponent * float32(0.5))
    return float32(series * power_of_two(half + ROUNDER) * power_of_two(exponent - half + ROUNDER))


@helper
def _sigmoid(logit: float32) -> float32:
    """The first half of a softmax of the logit and 0."""
    smaller = _exp_as_torch(-abs(logit))
    return float32((smaller if logit < 0 else float32(1)) * (float32(1) / (float32(1) + smaller)))


@helper
def _sqrt_softplus(logit: float32) -> float32:
    return float32(np.sqrt((float32(0) if logit < 0 else logit) + np.log1p(_exp_as_torch(-abs(logit)))))


@helper
def _score(scores: Array, scoring: int) -> None:
    """Turn logits into scores, in place. A softmax has been done already."""
    if scoring == _SIGMOID:
        for i in range(len(scores)):
            scores[i] = _sigmoid(scores[i])
    elif scoring != _SOFTMAX:
        for i in range(len(scores)):
            scores[i] = _sqrt_softplus(scores[i])


@helper
def _mask_losing_groups(merits: Array, top_groups: int, counts_two: bool, group_merits: Array) -> None:
    groups = len(group_merits)
    size = len(merits) // groups
    for group in range(groups):
        best = second = -_INFINITY
        for merit in merits[group * size : (group + 1) * size]:
            second = max(second, min(best, merit))
            best = max(best, merit)
        group_merits[group] = best + second if counts_two else best
    for group in range(groups):
        own = group_merits[group]
        better_groups = 0
        for other in range(groups):
            better_groups += group_merits[other] > own or (group_merits[other] == own and other < group)
        if better_groups >= top_groups:
            for expert in range(group * size, (group + 1) * size):
                merits[expert] = -_INFINITY


@helper
def _select(merits: Array, chosen: Array) -> None:
    """Write the ids of the largest merits in order, by insertion. Most experts take one comparison."""
    top_k = len(chosen)
    worst = -_INFINITY
    for expert in range(len(merits)):
        merit = merits[expert]
        if expert >= top_k and merit <= worst:
            continue
        last = min(expert, top_k - 1)
        rank = last
        while rank and merits[chosen[rank - 1]] < merit:
            chosen[rank] = chosen[rank - 1]
            rank -= 1
        chosen[rank] = expert
        worst = merits[chosen[last]]


@helper
def _weigh(scores: Array, renormalize: bool, scale: float) -> None:
    """Turn the chosen experts' scores into their weights, in place."""
    divisor = float32(1)
    if renormalize:
        total = float64(0)
        for score in scores:
            total += float64(score)
        divisor = float32(total) + _TINY
    for rank in range(len(scores)):
        scores[rank] = scores[rank] / divisor * float32(scale)


@kernel
def _choose(
    part: int,
    team: Array,
    threads: int,
    logits: Array,
    selection_bias: Array,
    expert_scales: Array,
    scoring: int,
    groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
    scratch: Array,
    expert_ids: Array,
    weights: Array,
) -> None:
    """`selection_bias` and `expert_scales` may be empty. `scratch` has three rows for each part."""
    tokens, experts = logits.shape
    parts = min(threads, tokens)
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    scores, merits, group_merits = scratch[part, 0], scratch[part, 1], scratch[part, 2, :groups]
    for token in share(tokens, part, parts):
        for expert in range(experts):
            scores[expert] = logits[token, expert]
        _score(scores, scoring)
        for expert in range(experts):
            merit = scores[expert] + selection_bias[expert] if len(selection_bias) else scores[expert]
            merits[expert] = _INFINITY if np.isnan(merit) else merit
        if top_groups < groups:
            _mask_losing_groups(merits, top_groups, scoring != _SOFTMAX, group_merits)
        chosen = expert_ids[token]
        _select(merits, chosen)
        for rank in range(len(chosen)):
            weights[token, rank] = scores[chosen[rank]]
        _weigh(weights[token], renormalize, scale)
        if len(expert_scales):
            for rank in range(len(chosen)):
                weights[token, rank] *= expert_scales[chosen[rank]]


@kernel
def _look_up(
    part: int,
    team: Array,
    threads: int,
    logits: Array,
    table: Array,
    tokens: Array,
    scoring: int,
    renormalize: bool,
    scale: float,
    expert_ids: Array,
    weights: Array,
) -> None:
    parts = min(threads, len(tokens))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    for token in share(len(tokens), part, parts):
        for rank in range(table.shape[1]):
            expert = table[tokens[token], rank]
            expert_ids[token, rank] = expert
            weights[token, rank] = logits[token, expert]
        _score(weights[token], scoring)
        _weigh(weights[token], renormalize, scale)


@helper
def _sort_pairs(expert_ids: Array, first_expert: int, starts: Array, places: Array) -> None:
    """A counting sort. `starts` first has the runs' ends, and moves back as each run is filled from behind."""
    tokens, top_k = expert_ids.shape
    experts = len(starts) - 1
    for expert in range(len(starts)):
        starts[expert] = 0
    for token in range(tokens):
        for rank in range(top_k):
            expert = expert_ids[token, rank] - first_expert
            if 0 <= expert < experts:
                starts[expert] += 1
    for expert in range(1, len(starts)):
        starts[expert] += starts[expert - 1]
    for token in range(tokens - 1, -1, -1):
        for rank in range(top_k - 1, -1, -1):
            expert = expert_ids[token, rank] - first_expert
            if 0 <= expert < experts:
                starts[expert] -= 1
                places[token, rank] = starts[expert]
            else:
                places[token, rank] = NO_PLACE


@kernel
def _dispatch(
    part: int,
    team: Array,
    threads: int,
    tokens: Array,
    expert_ids: Array,
    first_expert: int,
    weights: Array,
    inputs: Array,
    starts: Array,
    places: Array,
) -> None:
    """`weights` may be empty."""
    parts = min(threads, len(tokens))
    if part == UNSPLIT:
        _sort_pairs(expert_ids, first_expert, starts, places)
        return run_parts(team, this_call(), parts)
    for token in share(len(tokens), part, parts):
        row = tokens[token]
        for rank in range(places.shape[1]):
            if places[token, rank] == NO_PLACE:
                continue
            weight = weights[token, rank] if len(weights) else float32(1)
            copy = inputs[places[token, rank]]
            for i in range(len(row)):
                copy[i] = row[i] * weight


@kernel
def _combine(
    part: int, team: Array, threads: int, outputs: Array, places: Array, weights: Array, shared: Array, sums: Array
) -> None:
    """`weights` and `shared` may be empty."""
    parts = min(threads, len(sums))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    for token in share(len(sums), part, parts):
        total = sums[token]
        has_terms = False
        for rank in range(places.shape[1]):
            if places[token, rank] == NO_PLACE:
                continue
            weight = weights[token, rank] if len(weights) else float32(1)
            output = outputs[places[token, rank]]
            for i in range(len(total)):
                total[i] = total[i] + output[i] * weight if has_terms else output[i] * weight
            has_terms = True
        if not has_terms:
            for i in range(len(total)):
                total[i] = 0
        if len(shared):
            for i in range(len(total)):
                total[i] += shared[token, i]
