"""Turns each row's sampling settings into arrays, so that the sampler never has to read from the device."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from math import inf
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from transom.proto.generate import Sampling
from transom.proto.tokens import Tokens
from transom.services.kernels.batch import Array, Other

# Below this, dividing by the temperature can overflow, and the draw is greedy in all but name.
GREEDY_BELOW = 1e-5
FLOAT32_MAX = float(np.finfo(np.float32).max)
_STRONGEST_PENALTY = 1e10  # leaves logits finite

AllowedTokens = Callable[[], NDArray[np.uint8]]
"""Gives a bit for each token of the vocabulary, lowest first."""
_Edits = dict[int, tuple[NDArray[Any], NDArray[Any]]]


class SampleRow(NamedTuple):
    """How to pick the token at `position`. One that `tokens` has already is scored instead."""

    sampling: Sampling
    tokens: Tokens
    position: int
    prompt_length: int
    allowed: AllowedTokens | None = None


@dataclass(frozen=True)
class Stage(Generic[Array]):
    """Where a stage of the sampler applies, and its settings for each such place."""

    places: Array
    settings: Array


@dataclass(frozen=True)
class SamplingMetadata(Generic[Array]):
    """The stages in their order. One that no row needs is None. The first three apply to (row, token) pairs."""

    bias: Stage[Array] | None
    repetition: Stage[Array] | None
    frequency: Stage[Array] | None
    allowed: Stage[Array] | None
    random: Stage[Array] | None
    """Temperature, and a uniform number."""
    truncated: Stage[Array] | None
    """top_k, top_p and min_p. Its places count among the random rows."""
    known: Stage[Array] | None


def pack_sampling_metadata(draws: list[SampleRow], place: Callable[[NDArray[Any]], Other]) -> SamplingMetadata[Other]:
    def by_row(settings: dict[int, Any], dtype: type[np.generic]) -> Stage[Other] | None:
        if not settings:
            return None
        return Stage(place(np.array(list(settings), np.int64)), place(np.array(list(settings.values()), dtype)))

    def by_token(edits: _Edits) -> Stage[Other] | None:
        if not edits:
            return None
        tokens, values = zip(*edits.values(), strict=True)
        rows = np.repeat(list(edits), list(map(len, tokens)))
        return Stage(place(np.stack([rows, np.concatenate(tokens)])), place(np.concatenate(values, dtype=np.float32)))

    known = {row: draw.tokens[draw.position] for row, draw in enumerate(draws) if draw.position < len(draw.tokens)}
    drawn = {row: draw for row, draw in enumerate(draws) if row not in known}
    random = {row: draw for row, draw in drawn.items() if draw.sampling.temperature >= GREEDY_BELOW}
    truncations = enumerate(_truncation(draw.sampling) for draw in random.values())
    return SamplingMetadata(
        bias=by_token({row: edit for row, draw in drawn.items() if (edit := _bias(draw))}),
        repetition=by_token({row: edit for row, draw in drawn.items() if (edit := _repetition(draw))}),
        frequency=by_token({row: edit for row, draw in drawn.items() if (edit := _frequency(draw))}),
        allowed=by_row({row: draw.allowed() for row, draw in drawn.items() if draw.allowed}, np.uint8),
        random=by_row({row: _randomness(draw) for row, draw in random.items()}, np.float64),
        truncated=by_row({row: limits for row, limits in truncations if limits}, np.float32),
        known=by_row(known, np.int64),
    )


def _bias(draw: SampleRow) -> tuple[NDArray[Any], NDArray[Any]] | None:
    bias = dict(draw.sampling.logit_bias)
    if draw.position - draw.prompt_length < draw.sampling.min_tokens:
        bias |= dict.fromkeys(draw.sampling.stop_tokens, -inf)
    return (np.array(list(bias)), np.array(list(bias.values()))) if bias else None


def _repetition(draw: SampleRow) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Counts the prompt too, as transformers and vLLM do."""
    if (penalty := draw.sampling.repetition_penalty) == 1:
        return None
    penalty = min(max(penalty, 1 / _STRONGEST_PENALTY), _STRONGEST_PENALTY)
    return np.array(draw.tokens), np.full(len(draw.tokens), penalty)


def _frequency(draw: SampleRow) -> tuple[NDArray[Any], NDArray[Any]] | None:
    sampling = draw.sampling
    if not (sampling.frequency_penalty or sampling.presence_penalty) or draw.position == draw.prompt_length:
        return None
    tokens, counts = np.unique(draw.tokens[draw.prompt_length :], return_counts=True)
    return tokens, counts * sampling.frequency_penalty + sampling.presence_penalty


def _randomness(draw: SampleRow) -> tuple[float, float]:
    """The temperature, and a number in (0, 1] that any worker computes alike."""
    counter = struct.pack("<3Q", draw.sampling.seed, draw.sampling.choice, draw.position)
    bits = int.from_bytes(blake2b(counter, digest_size=8).digest(), "little") >> 11
    return min(draw.sampling.temperature, FLOAT32_MAX), (bits + 1) / (1 << 53)


def _truncation(sampling: Sampling) -> tuple[float, float, float] | None:
    limits = sampling.top_k or inf, sampling.top_p if sampling.top_p < 1 else inf, sampling.min_p
    return None if limits == (inf, inf, 0) else limits
