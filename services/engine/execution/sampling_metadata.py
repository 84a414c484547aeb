"""Packs each row's sampling settings into arrays on the host, so that the sampler never waits for the device."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from math import inf
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from transom.proto.generate import Sampling
from transom.services.engine.step import SampleRow
from transom.services.kernels.batch import Array

# Below this, dividing by the temperature can overflow, and sampling is greedy in all but name.
GREEDY_BELOW = 1e-5
FLOAT32_MAX = float(np.finfo(np.float32).max)
_STRONGEST_PENALTY = 1e10  # leaves logits finite


@dataclass(frozen=True)
class Stage(Generic[Array]):
    """The places at which one stage of the sampler applies, and its settings for each of them."""

    places: Array
    settings: Array


@dataclass(frozen=True)
class SamplingMetadata(Generic[Array]):
    """The sampler's stages, in their order. A stage that no row needs is None, and costs nothing.

    The places of the first three are (row, token) pairs. Those of the others are rows.
    """

    bias: Stage[Array] | None
    repetition: Stage[Array] | None
    frequency: Stage[Array] | None
    allowed: Stage[Array] | None
    random: Stage[Array] | None
    """The rows that are not greedy, each with its temperature and a uniform random number."""
    truncated: Stage[Array] | None
    """top_k, top_p and min_p. Its places count among the random rows."""
    scored: Stage[Array] | None
    """The rows whose token is given, each with that token."""


class _LogitEdit(NamedTuple):
    """A value for each of some tokens of one row."""

    tokens: NDArray[Any]
    values: NDArray[Any]


Upload = Callable[[NDArray[Any]], Array]


def pack_sampling_metadata(rows: list[SampleRow], upload: Upload[Array]) -> SamplingMetadata[Array]:
    scored_tokens: dict[int, int] = {}
    sampled: dict[int, SampleRow] = {}
    for index, row in enumerate(rows):
        if row.position < len(row.tokens):
            scored_tokens[index] = row.tokens[row.position]
        else:
            sampled[index] = row

    masks = {index: row.allowed() for index, row in sampled.items() if row.allowed}
    random = {index: row for index, row in sampled.items() if row.sampling.temperature >= GREEDY_BELOW}
    randomness = {index: _temperature_and_uniform(row) for index, row in random.items()}
    truncations = [_truncation(row.sampling) for row in random.values()]
    truncated = {index: limits for index, limits in enumerate(truncations) if limits is not None}
    return SamplingMetadata(
        bias=_stage_of_tokens(sampled, _bias, upload),
        repetition=_stage_of_tokens(sampled, _repetition, upload),
        frequency=_stage_of_tokens(sampled, _frequency, upload),
        allowed=_stage_of_rows(masks, np.uint8, upload),
        random=_stage_of_rows(randomness, np.float64, upload),
        truncated=_stage_of_rows(truncated, np.float32, upload),
        scored=_stage_of_rows(scored_tokens, np.int64, upload),
    )


def _stage_of_rows(settings: dict[int, Any], dtype: type[np.generic], upload: Upload[Array]) -> Stage[Array] | None:
    if not settings:
        return None
    indices = np.array(list(settings), np.int64)
    values = np.array(list(settings.values()), dtype)
    return Stage(upload(indices), upload(values))


def _stage_of_tokens(
    rows: dict[int, SampleRow], edit_for: Callable[[SampleRow], _LogitEdit | None], upload: Upload[Array]
) -> Stage[Array] | None:
    edits = {}
    for index, row in rows.items():
        edit = edit_for(row)
        if edit is not None:
            edits[index] = edit
    if not edits:
        return None
    indices = np.repeat(list(edits), [len(edit.tokens) for edit in edits.values()])
    tokens = np.concatenate([edit.tokens for edit in edits.values()])
    values = np.concatenate([edit.values for edit in edits.values()], dtype=np.float32)
    return Stage(upload(np.stack([indices, tokens])), upload(values))


def _bias(row: SampleRow) -> _LogitEdit | None:
    """The request's logit_bias, and a ban on stop tokens until min_tokens."""
    bias = dict(row.sampling.logit_bias)
    if row.position - row.prompt_length < row.sampling.min_tokens:
        bias |= dict.fromkeys(row.sampling.stop_tokens, -inf)
    if not bias:
        return None
    return _LogitEdit(np.array(list(bias)), np.array(list(bias.values())))


def _repetition(row: SampleRow) -> _LogitEdit | None:
    """The repetition penalty counts the prompt too, as in transformers and vLLM."""
    penalty = row.sampling.repetition_penalty
    if penalty == 1:
        return None
    penalty = min(max(penalty, 1 / _STRONGEST_PENALTY), _STRONGEST_PENALTY)
    return _LogitEdit(np.array(row.tokens), np.full(len(row.tokens), penalty))


def _frequency(row: SampleRow) -> _LogitEdit | None:
    """The frequency and presence penalties count only the reply, as in OpenAI's API."""
    sampling = row.sampling
    if not (sampling.frequency_penalty or sampling.presence_penalty) or row.position == row.prompt_length:
        return None
    tokens, counts = np.unique(row.tokens[row.prompt_length :], return_counts=True)
    return _LogitEdit(tokens, counts * sampling.frequency_penalty + sampling.presence_penalty)


def _temperature_and_uniform(row: SampleRow) -> tuple[float, float]:
    """The uniform number is in (0, 1]. It is a hash rather than a generator's state, so any worker gets the same."""
    counter = struct.pack("<3Q", row.sampling.seed, row.sampling.choice, row.position)
    random_bits = int.from_bytes(blake2b(counter, digest_size=8).digest(), "little")
    mantissa = random_bits >> 11  # A float64 holds 53 bits.
    return min(row.sampling.temperature, FLOAT32_MAX), (mantissa + 1) / (1 << 53)


def _truncation(sampling: Sampling) -> tuple[float, float, float] | None:
    """top_k, top_p and min_p, with infinity for a limit that is off. None if all three are."""
    top_k = sampling.top_k or inf
    top_p = sampling.top_p if sampling.top_p < 1 else inf
    if top_k == inf and top_p == inf and sampling.min_p == 0:
        return None
    return top_k, top_p, sampling.min_p
