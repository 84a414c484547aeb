"""Picks tokens from logits, on their device and without waiting for it. A row's result depends on that row alone."""

import torch
from torch import Tensor

from transom.proto.generate import MAX_TOP_LOGPROBS
from transom.services.engine.execution.sampling_metadata import SampleRow, SamplingMetadata, Stage
from transom.services.engine.step import Sample


def sample(logits: Tensor, draws: SamplingMetadata[Tensor], wants_alternatives: bool) -> Tensor:
    """A table for `read_samples`. Log-probabilities are the model's own, before any stage. Overwrites `logits`."""
    logprobs = logits.log_softmax(dim=-1)
    _adjust(logits, draws)
    tokens = logits.argmax(dim=-1)
    if draws.random is not None:
        tokens[draws.random.places] = _draw_tokens(logits, draws.random, draws.truncated)
    if draws.known is not None:
        tokens[draws.known.places] = draws.known.settings
    ids = tokens[:, None]
    if wants_alternatives:
        # Always as many, so that the order of ties does not depend on what other rows ask for.
        ids = torch.cat([ids, logprobs.topk(min(MAX_TOP_LOGPROBS, logits.shape[1])).indices], dim=1)
    # One table comes back in one copy. float32 holds ids exactly up to 16 million.
    return torch.stack([ids.float(), logprobs.gather(1, ids)], dim=-1)


def read_samples(table: Tensor, draws: list[SampleRow]) -> list[Sample]:
    return [
        Sample(int(token), logprob, tuple((int(id_), value) for id_, value in top[: draw.sampling.top_logprobs]))
        for ((token, logprob), *top), draw in zip(table.tolist(), draws, strict=True)
    ]


def _adjust(logits: Tensor, draws: SamplingMetadata[Tensor]) -> None:
    if draws.bias is not None:
        logits[draws.bias.places.unbind()] += draws.bias.settings
    if draws.repetition is not None:
        # A token that occurs twice is written twice, with the same value.
        places, penalties = draws.repetition.places.unbind(), draws.repetition.settings
        seen = logits[places]
        logits[places] = torch.where(seen < 0, seen * penalties, seen / penalties)
    if draws.frequency is not None:
        logits[draws.frequency.places.unbind()] -= draws.frequency.settings
    if draws.allowed is not None:
        rows, shifts = draws.allowed.places, torch.arange(8, dtype=torch.uint8, device=logits.device)
        bits = (draws.allowed.settings[:, :, None] >> shifts & 1).flatten(1)[:, : logits.shape[1]]
        logits[rows] = logits[rows].masked_fill(bits == 0, -torch.inf)


def _draw_tokens(logits: Tensor, random: Stage[Tensor], truncated: Stage[Tensor] | None) -> Tensor:
    temperatures, uniforms = random.settings[:, :1].float(), random.settings[:, 1:]
    probabilities = (logits[random.places] / temperatures).softmax(dim=-1)
    if truncated is not None:
        probabilities[truncated.places] = _likeliest(probabilities[truncated.places], truncated.settings)
    cumulative = probabilities.cumsum(dim=-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, cumulative[:, -1:] * uniforms)[:, 0].clamp(max=logits.shape[1] - 1)


def _likeliest(probabilities: Tensor, limits: Tensor) -> Tensor:
    """Zero what top_k, then top_p, then min_p rule out. The likeliest token always stays."""
    top_k, top_p, min_p = limits.chunk(3, dim=1)
    ordered, order = probabilities.sort(dim=-1, descending=True, stable=True)
    ordered *= torch.arange(ordered.shape[1], device=ordered.device) < top_k
    reached = ordered.cumsum(dim=-1)
    ordered[:, 1:] *= (reached[:, :-1] < top_p * reached[:, -1:]) & (ordered[:, 1:] >= min_p * ordered[:, :1])
    return probabilities.scatter(1, order, ordered)
