"""Draws a token for each row that is not greedy, on the logits' device and without waiting for it."""

import torch
from torch import Tensor


def sample_randomly(
    logits: Tensor, temperatures: Tensor, uniforms: Tensor, truncated_rows: Tensor | None, limits: Tensor | None
) -> Tensor:
    """Find each row's uniform number in its cumulative distribution. May overwrite `logits`.

    `temperatures` and `uniforms` are float64 columns. `limits` has top_k, top_p and min_p for each of
    `truncated_rows`, with infinity for a top_k or a top_p that is off.
    """
    probabilities = (logits / temperatures.float()).softmax(dim=-1)
    if truncated_rows is not None and limits is not None:
        probabilities[truncated_rows] = _truncate(probabilities[truncated_rows], limits)
    cumulative = probabilities.cumsum(dim=-1, dtype=torch.float64)
    totals = cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, totals * uniforms)[:, 0]
    return tokens.clamp(max=logits.shape[1] - 1)


def _truncate(probabilities: Tensor, limits: Tensor) -> Tensor:
    """Zero what top_k, then top_p, then min_p rule out. The likeliest token always stays."""
    top_k, top_p, min_p = limits.chunk(3, dim=1)
    descending, order = probabilities.sort(dim=-1, descending=True, stable=True)
    descending *= torch.arange(descending.shape[1], device=descending.device) < top_k

    cumulative = descending.cumsum(dim=-1)
    within_top_p = cumulative[:, :-1] < top_p * cumulative[:, -1:]
    above_min_p = descending[:, 1:] >= min_p * descending[:, :1]
    descending[:, 1:] *= within_top_p & above_min_p
    return probabilities.scatter(1, order, descending)
