"""The reference for what dense and sparse attention share under context parallelism."""

import torch
from torch import Tensor

from transom.services.kernels.stripes import Stripe


def is_in_stripe(positions: Tensor, stripe: Stripe) -> Tensor:
    return positions // stripe.tokens % stripe.ranks == stripe.rank


def softmax_and_log_sum(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Both are along the last axis, which they keep. Where all scores are -inf, the weights are zeros."""
    log_sums = scores.logsumexp(dim=-1, keepdim=True)
    return scores.softmax(dim=-1).masked_fill(log_sums == -torch.inf, 0), log_sums


def merge_partials(partials: Tensor, sinks: Tensor | None) -> Tensor:
    means, log_sums = partials.permute(1, 2, 0, 3).tensor_split([-1], dim=-1)
    scores = log_sums.squeeze(-1)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], dim=-1)
    weights, _ = softmax_and_log_sum(scores)
    return (weights[..., : len(partials), None] * means).sum(dim=2).flatten(1)
