"""The `MoeKernels` in plain torch."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from transom.services.kernels.moe import NO_PLACE, Dispatch, Routing, Scoring


def choose(
    logits: Tensor, selection_bias: Tensor | None, routing: Routing, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    scores = _scores(logits, routing)
    biased = scores if selection_bias is None else scores + selection_bias
    if routing.top_groups < routing.groups:
        biased = _mask_losing_groups(biased, routing)
    expert_ids = _ranking(biased)[:, : routing.top_k]
    weights = _weights(scores, expert_ids, routing)
    return expert_ids, weights if expert_scales is None else weights * expert_scales[expert_ids]


def look_up(logits: Tensor, table: Tensor, tokens: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    expert_ids = table[tokens].long()
    return expert_ids, _weights(_scores(logits, routing), expert_ids, routing)


def dispatch(
    tokens: Tensor, expert_ids: Tensor, experts: int, weights: Tensor | None = None, first_expert: int = 0
) -> Dispatch[Tensor]:
    runs = expert_ids - first_expert
    is_held = (runs >= 0) & (runs < experts)
    sorted_runs, order = runs.where(is_held, experts).flatten().sort()
    boundaries = torch.arange(experts + 1, device=tokens.device)
    starts = torch.searchsorted(sorted_runs, boundaries, out_int32=True)
    top_k = expert_ids.shape[1]
    inputs = tokens[order // top_k]
    if weights is not None:
        inputs = (inputs * weights.flatten()[order, None]).to(tokens.dtype)
    places = order.argsort().view(expert_ids.shape)
    return Dispatch(inputs, starts, places.where(is_held, NO_PLACE))


def combine(outputs: Tensor, places: Tensor, weights: Tensor | None, shared: Tensor | None) -> Tensor:
    rows = functional.pad(outputs, (0, 0, 0, 1))[places]  # NO_PLACE picks the last row, of zeros.
    weighted = rows.float() if weights is None else rows * weights[..., None]
    terms = list(weighted.unbind(1))
    if shared is not None:
        terms.append(shared)
    return reduce(torch.add, terms).to(outputs.dtype)


def _scores(logits: Tensor, routing: Routing) -> Tensor:
    if routing.scoring == Scoring.SQRT_SOFTPLUS:
        return functional.softplus(logits).sqrt()
    return logits.softmax(dim=1) if routing.is_softmax else _sigmoid(logits)


def _weights(scores: Tensor, expert_ids: Tensor, routing: Routing) -> Tensor:
    weights = scores.gather(1, expert_ids)
    if routing.renormalize:
        total = weights.cumsum(dim=1)[:, -1:]  # unlike sum, it adds in one order in any batch
        weights = weights / (total + torch.finfo(weights.dtype).tiny)
    return weights * routing.scale


def _ranking(scores: Tensor) -> Tensor:
    """Unlike topk, a stable sort says which of equals comes first."""
    return scores.argsort(dim=1, descending=True, stable=True)


def _sigmoid(logits: Tensor) -> Tensor:
    """torch.sigmoid rounds the last few elements of a tensor in another way than the rest."""
    against_zero = torch.stack([logits, torch.zeros_like(logits)], dim=2)
    return against_zero.softmax(dim=2)[..., 0]


def _mask_losing_groups(scores: Tensor, routing: Routing) -> Tensor:
    grouped = scores.reshape(len(scores), routing.groups, -1)
    counted = 1 if routing.is_softmax else 2
    group_scores = grouped.topk(counted).values.sum(dim=2)
    losing_groups = _ranking(group_scores)[:, routing.top_groups :]
    losing_experts = losing_groups[..., None].expand(-1, -1, grouped.shape[2])
    return grouped.scatter(1, losing_experts, -torch.inf).flatten(1)
