"""Picks tokens from logits, on their device and without waiting for it. A row's result depends on that row alone."""

import torch
from torch import Tensor

from transom.proto.generate import MAX_TOP_LOGPROBS
from transom.services.engine.draws import Draw, Draws, Rows
from transom.services.engine.step import Sample


def sample(logits: Tensor, draws: Draws[Tensor]) -> Tensor:
    """A table for `read_samples`. Log-probabilities are the model's own, before temperature and top_p."""
    tokens = logits.argmax(dim=-1)
    if draws.random is not None:
        tokens[draws.random.indices] = _draw_tokens(logits, draws.random, draws.truncated)
    logprobs, ids = logits.log_softmax(dim=-1), tokens[:, None]
    if draws.wants_alternatives:
        # Always as many, so that the order of ties does not depend on what other rows ask for.
        ids = torch.cat([ids, logprobs.topk(min(MAX_TOP_LOGPROBS, logits.shape[1])).indices], dim=1)
    # One table comes back in one copy. float32 holds ids exactly up to 16 million.
    return torch.stack([ids.float(), logprobs.gather(1, ids)], dim=-1)


def read_samples(table: Tensor, draws: list[Draw]) -> list[Sample]:
    return [
        Sample(int(token), logprob, tuple((int(id_), value) for id_, value in top[: draw.sampling.top_logprobs]))
        for ((token, logprob), *top), draw in zip(table.tolist(), draws, strict=True)
    ]


def _draw_tokens(logits: Tensor, random: Rows[Tensor], truncated: Rows[Tensor] | None) -> Tensor:
    temperatures, uniforms = random.settings[:, :1].float(), random.settings[:, 1:]
    probabilities = (logits[random.indices] / temperatures).softmax(dim=-1)
    if truncated is not None:
        probabilities[truncated.indices] = _nucleus(probabilities[truncated.indices], truncated.settings.float())
    cumulative = probabilities.cumsum(dim=-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, cumulative[:, -1:] * uniforms)[:, 0].clamp(max=logits.shape[1] - 1)


def _nucleus(probabilities: Tensor, top_p: Tensor) -> Tensor:
    """Zero all but the fewest likeliest tokens that together reach top_p."""
    ordered, order = probabilities.sort(dim=-1, descending=True, stable=True)
    ordered[:, 1:] *= ordered.cumsum(dim=-1)[:, :-1] < top_p
    return probabilities.scatter(1, order, ordered)
