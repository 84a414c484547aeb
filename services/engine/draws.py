"""Turns each row's sampling settings into arrays, so that the sampler never has to read from the device."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from transom.proto.generate import Sampling
from transom.services.kernels.batch import Array, Other

# Below this, dividing by the temperature can overflow, and the draw is greedy in all but name.
GREEDY_BELOW = 1e-5
FLOAT32_MAX = float(np.finfo(np.float32).max)


class Draw(NamedTuple):
    """How to pick the token at `position`."""

    sampling: Sampling
    position: int


@dataclass(frozen=True)
class Rows(Generic[Array]):
    """The rows that a stage of the sampler applies to, and a line of its settings for each."""

    indices: Array
    settings: Array


@dataclass(frozen=True)
class Draws(Generic[Array]):
    """A stage that no row needs is None."""

    random: Rows[Array] | None
    """Temperature, and a uniform number."""
    truncated: Rows[Array] | None
    """top_p. The indices count among the random rows."""
    wants_alternatives: bool


def pack_draws(draws: list[Draw], place: Callable[[NDArray[Any]], Other]) -> Draws[Other]:
    def rows(settings: dict[int, tuple[float, ...]]) -> Rows[Other] | None:
        if not settings:
            return None
        return Rows(place(np.array(list(settings), np.int64)), place(np.array(list(settings.values()), np.float64)))

    random = {row: draw for row, draw in enumerate(draws) if draw.sampling.temperature >= GREEDY_BELOW}
    samplings = [draw.sampling for draw in random.values()]
    return Draws(
        random=rows(
            {row: (min(draw.sampling.temperature, FLOAT32_MAX), _uniform(draw)) for row, draw in random.items()}
        ),
        truncated=rows({row: (each.top_p,) for row, each in enumerate(samplings) if each.top_p < 1}),
        wants_alternatives=any(draw.sampling.top_logprobs for draw in draws),
    )


def _uniform(draw: Draw) -> float:
    """A number in (0, 1] that any worker computes alike."""
    counter = struct.pack("<3Q", draw.sampling.seed, draw.sampling.choice, draw.position)
    return ((int.from_bytes(blake2b(counter, digest_size=8).digest(), "little") >> 11) + 1) / (1 << 53)
