"""Picks tokens from logits, on their device and without waiting for it. A row's result depends on that row alone."""

import torch
from torch import Tensor

from transom.proto.generate import MAX_TOP_LOGPROBS
from transom.services.engine.execution.random_sampling import sample_randomly
from transom.services.engine.execution.sampling_metadata import SamplingMetadata, Stage
from transom.services.engine.step import Sample, SampleRow


def sample(logits: Tensor, metadata: SamplingMetadata[Tensor], wants_alternatives: bool) -> Tensor:
    """Sample a token for each row, overwriting `logits`. Returns a table for `read_samples`.

    The table has (token id, log-probability) pairs for each row: the chosen token, and then any alternatives.
    Log-probabilities are the model's own, before penalties and temperature.
    """
    logprobs = logits.log_softmax(dim=-1)
    _apply_penalties_and_masks(logits, metadata)
    tokens = logits.argmax(dim=-1)
    if metadata.random is not None:
        tokens[metadata.random.places] = _sample_random_rows(logits, metadata.random, metadata.truncated)
    if metadata.scored is not None:
        tokens[metadata.scored.places] = metadata.scored.settings

    ids = tokens[:, None]
    if wants_alternatives:
        # Always as many, so that the order of ties does not depend on what other rows ask for.
        alternatives = logprobs.topk(min(MAX_TOP_LOGPROBS, logits.shape[1])).indices
        ids = torch.cat([ids, alternatives], dim=1)
    # One table comes back in one copy. float32 holds ids exactly up to 16 million.
    return torch.stack([ids.float(), logprobs.gather(1, ids)], dim=-1)


def read_samples(table: Tensor, rows: list[SampleRow]) -> list[Sample]:
    samples = []
    for pairs, row in zip(table.tolist(), rows, strict=True):
        token, logprob = pairs[0]
        alternatives = pairs[1 : 1 + row.sampling.top_logprobs]
        top = tuple((int(other), other_logprob) for other, other_logprob in alternatives)
        samples.append(Sample(int(token), logprob, top))
    return samples


def _apply_penalties_and_masks(logits: Tensor, metadata: SamplingMetadata[Tensor]) -> None:
    if metadata.bias is not None:
        logits[metadata.bias.places.unbind()] += metadata.bias.settings
    if metadata.repetition is not None:
        # A token that occurs twice is written twice, with the same value.
        places = metadata.repetition.places.unbind()
        penalties = metadata.repetition.settings
        seen = logits[places]
        logits[places] = torch.where(seen < 0, seen * penalties, seen / penalties)
    if metadata.frequency is not None:
        logits[metadata.frequency.places.unbind()] -= metadata.frequency.settings
    if metadata.allowed is not None:
        rows = metadata.allowed.places
        is_allowed = _unpack_bits(metadata.allowed.settings)[:, : logits.shape[1]]
        logits[rows] = logits[rows].masked_fill(is_allowed == 0, -torch.inf)


def _unpack_bits(masks: Tensor) -> Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=masks.device)
    return ((masks[:, :, None] >> shifts) & 1).flatten(1)


def _sample_random_rows(logits: Tensor, random: Stage[Tensor], truncated: Stage[Tensor] | None) -> Tensor:
    temperatures, uniforms = random.settings.chunk(2, dim=1)
    truncated_rows = None if truncated is None else truncated.places
    limits = None if truncated is None else truncated.settings
    return sample_randomly(logits[random.places], temperatures, uniforms, truncated_rows, limits)
