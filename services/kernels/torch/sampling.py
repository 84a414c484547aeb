"""Truncates by a sort, and draws by a search. It is the reference for the other backends, and needs no Triton."""

import torch
from torch import Tensor


def truncate(probabilities: Tensor, rows: Tensor, limits: Tensor) -> None:
    top_k, top_p, min_p = limits.chunk(3, dim=1)
    descending, order = probabilities[rows].sort(dim=-1, descending=True, stable=True)
    descending *= torch.arange(descending.shape[1], device=descending.device) < top_k
    cumulative = descending.cumsum(dim=-1)
    within_top_p = cumulative[:, :-1] < top_p * cumulative[:, -1:]
    above_min_p = descending[:, 1:] >= min_p * descending[:, :1]
    descending[:, 1:] *= within_top_p & above_min_p
    probabilities[rows] = descending.scatter(1, order, descending)


def draw(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    cumulative = probabilities.cumsum(dim=-1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, cumulative[:, -1:] * uniforms[:, None])[:, 0]
    return tokens.clamp(max=probabilities.shape[1] - 1)
