"""Picks tokens from logits. A row's result depends on that row and its Draw alone."""

import struct
from hashlib import blake2b

import torch
from torch import Tensor

from transom.services.engine.step import Draw, Sample

# Below this, dividing by the temperature can overflow, and the draw is greedy in all but name.
GREEDY_BELOW = 1e-5
MAX_TEMPERATURE = torch.finfo(torch.float32).max


def uniform(draw: Draw) -> float:
    """A number in (0, 1] that any worker computes alike."""
    counter = struct.pack("<3Q", draw.sampling.seed, draw.sampling.choice, draw.position)
    return ((int.from_bytes(blake2b(counter, digest_size=8).digest(), "little") >> 11) + 1) / (1 << 53)


def sample(logits: Tensor, draws: list[Draw]) -> list[Sample]:
    """Log-probabilities are the model's own, before temperature and top_p."""
    tokens = logits.argmax(dim=-1)
    if rows := [row for row, draw in enumerate(draws) if draw.sampling.temperature >= GREEDY_BELOW]:
        tokens[rows] = _draw_tokens(logits[rows], [draws[row] for row in rows])
    logprobs = logits.log_softmax(dim=-1)
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    samples = []
    for row, (token, logprob) in enumerate(zip(tokens.tolist(), chosen.tolist(), strict=True)):
        top: tuple[tuple[int, float], ...] = ()
        if count := min(draws[row].sampling.top_logprobs, logits.shape[1]):
            values, ids = logprobs[row].topk(count)
            top = tuple(zip(ids.tolist(), values.tolist(), strict=True))
        samples.append(Sample(token, logprob, top))
    return samples


def _draw_tokens(logits: Tensor, draws: list[Draw]) -> Tensor:
    temperatures = logits.new_tensor([[min(draw.sampling.temperature, MAX_TEMPERATURE)] for draw in draws])
    probabilities = (logits / temperatures).softmax(dim=-1)
    if rows := [row for row, draw in enumerate(draws) if draw.sampling.top_p < 1]:
        top_p = logits.new_tensor([[draws[row].sampling.top_p] for row in rows])
        probabilities[rows] = _nucleus(probabilities[rows], top_p)
    cumulative = probabilities.cumsum(dim=-1, dtype=torch.float64)
    targets = cumulative[:, -1:] * cumulative.new_tensor([[uniform(draw)] for draw in draws])
    return torch.searchsorted(cumulative, targets)[:, 0].clamp(max=logits.shape[1] - 1)


def _nucleus(probabilities: Tensor, top_p: Tensor) -> Tensor:
    """Zero all but the fewest likeliest tokens that together reach top_p."""
    ordered, order = probabilities.sort(dim=-1, descending=True, stable=True)
    ordered[:, 1:] *= ordered.cumsum(dim=-1)[:, :-1] < top_p
    return probabilities.scatter(1, order, ordered)
