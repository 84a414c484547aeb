"""Keeps each slot's sampling settings in arrays on the host, and picks out those that a step needs."""

import struct
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from itertools import chain
from math import inf
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from transom.proto.generate import Sampling
from transom.services.engine.execution.sampling.drafts import Drafts, Rows, earlier_drafts, first_rows_of
from transom.services.engine.scheduling.decode_batch import Slots
from transom.services.engine.step import SampledRows, SlotSetup
from transom.services.kernels.batch import Array

# Below this, dividing by the temperature can overflow, and sampling is greedy in all but name.
GREEDY_BELOW = 1e-5
FLOAT32_MAX = float(np.finfo(np.float32).max)
_STRONGEST_PENALTY = 1e10  # leaves logits finite
_UNIFORMS_AT_ONCE = 32  # more than a slot has rows in a step

Upload = Callable[[NDArray[Any]], Array]


@dataclass(frozen=True)
class Stage(Generic[Array]):
    """The places at which one stage of the sampler applies, and its settings for each of them."""

    places: Array
    settings: Array


@dataclass(frozen=True)
class SamplingMetadata(Generic[Array]):
    """The sampler's stages, in their order. A stage that no row needs is None, and costs nothing.

    The places of `bias` are (row, token) pairs. Those of the others are rows.
    """

    slots: Array
    bias: Stage[Array] | None
    repetition: Stage[Array] | None
    frequency: Stage[Array] | None
    """The frequency and the presence penalty."""
    allowed: Stage[Array] | None
    random: Stage[Array] | None
    """The rows that are not greedy, each with its temperature and a uniform random number."""
    truncated: Stage[Array] | None
    """top_k, top_p and min_p. Its places count among the random rows."""
    wants_alternatives: bool
    drafts: Drafts[Array] | None


class SlotSettings:
    def __init__(self, capacity: int, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._setups = np.empty(capacity, object)
        self._wants_alternatives = np.zeros(capacity, bool)
        self._biases = np.empty(capacity, object)
        self._biased_until = np.zeros(capacity)
        self._repetition = np.ones((capacity, 1), np.float32)
        self._frequency = np.zeros((capacity, 2))
        self._is_constrained = np.zeros(capacity, bool)
        self._temperatures = np.zeros(capacity)
        self._is_truncated = np.zeros(capacity, bool)
        self._truncation = np.zeros((capacity, 3), np.float32)
        # The random numbers for a run of positions, and where that run starts.
        self._uniforms = np.zeros((capacity, _UNIFORMS_AT_ONCE))
        self._uniforms_start = np.zeros(capacity, np.int64)

    def set_up(self, setup: SlotSetup) -> None:
        slot = setup.slot
        sampling = setup.sampling
        self._setups[slot] = setup
        self._wants_alternatives[slot] = sampling.top_logprobs > 0
        self._biases[slot] = _bias_table(sampling, setup.prompt_length)
        self._biased_until[slot] = inf if sampling.logit_bias else self._biases[slot][:, 2].max(initial=0)
        self._repetition[slot] = min(max(sampling.repetition_penalty, 1 / _STRONGEST_PENALTY), _STRONGEST_PENALTY)
        self._frequency[slot] = sampling.frequency_penalty, sampling.presence_penalty
        self._is_constrained[slot] = setup.allowed is not None
        self._temperatures[slot] = min(sampling.temperature, FLOAT32_MAX)
        self._is_truncated[slot] = sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0
        # Infinity turns a limit off.
        self._truncation[slot] = sampling.top_k or inf, sampling.top_p if sampling.top_p < 1 else inf, sampling.min_p
        self._uniforms_start[slot] = -_UNIFORMS_AT_ONCE

    def has_repetition_penalty(self, slots: Slots | int) -> Any:
        return self._repetition[slots, 0] != 1

    def has_frequency_penalty(self, slots: Slots | int) -> Any:
        return self._frequency[slots].any(axis=-1)

    def metadata(self, rows: SampledRows, upload: Upload[Array]) -> SamplingMetadata[Array]:
        slots = rows.slots
        first_rows = None if rows.drafts is None else first_rows_of(slots)

        def stage(applies: NDArray[np.bool_], settings: Callable[[Slots], NDArray[Any]]) -> Stage[Array] | None:
            [places] = applies.nonzero()
            return Stage(upload(places), upload(settings(places))) if len(places) else None

        is_random = self._temperatures[slots] >= GREEDY_BELOW
        random_slots = slots[is_random]
        return SamplingMetadata(
            slots=upload(slots),
            bias=self._bias(rows, upload),
            repetition=stage(self.has_repetition_penalty(slots), lambda at: self._repetition[slots[at]]),
            frequency=stage(self.has_frequency_penalty(slots), lambda at: self._frequency[slots[at]]),
            allowed=stage(self._is_constrained[slots], lambda at: self._masks(slots[at])),
            random=stage(is_random, lambda at: self._temperatures_and_uniforms(rows, at, first_rows)),
            truncated=stage(self._is_truncated[random_slots], lambda at: self._truncation[random_slots[at]]),
            wants_alternatives=bool(self._wants_alternatives[slots].any()),
            drafts=None if first_rows is None else self._drafts(rows, first_rows, upload),
        )

    def _drafts(self, rows: SampledRows, first_rows: Rows, upload: Upload[Array]) -> Drafts[Array]:
        drafts = rows.drafts
        assert drafts is not None

        def before(is_penalized: NDArray[np.bool_]) -> Array | None:
            [penalized] = is_penalized.nonzero()
            return upload(earlier_drafts(drafts, first_rows, penalized, self._vocab_size)) if len(penalized) else None

        return Drafts(
            upload(drafts.astype(np.int64)),
            upload(first_rows),
            before_repetition=before(self.has_repetition_penalty(rows.slots)),
            before_frequency=before(self.has_frequency_penalty(rows.slots)),
        )

    def _bias(self, rows: SampledRows, upload: Upload[Array]) -> Stage[Array] | None:
        [biased_rows] = (rows.positions < self._biased_until[rows.slots]).nonzero()
        if not len(biased_rows):
            return None
        tables = self._biases[rows.slots[biased_rows]].tolist()
        row_of_entry = biased_rows.repeat(list(map(len, tables)))
        tokens, biases, banned_until = np.concatenate(tables).T
        values = np.where(rows.positions[row_of_entry] < banned_until, -inf, biases)
        return Stage(upload(np.stack([row_of_entry, tokens.astype(np.int64)])), upload(values.astype(np.float32)))

    def _masks(self, slots: Slots) -> NDArray[np.uint8]:
        row_counts = Counter(slots.tolist())
        masks = [self._setups[slot].allowed(rows) for slot, rows in row_counts.items()]
        return np.stack(list(chain.from_iterable(masks)))

    def _temperatures_and_uniforms(self, rows: SampledRows, at: Rows, first_rows: Rows | None) -> NDArray[np.float64]:
        slots = rows.slots[at]
        positions = rows.positions[at]
        runs_away = (positions - self._uniforms_start[slots]) // _UNIFORMS_AT_ONCE
        for row in at[runs_away.nonzero()].tolist():
            # The next step may go back to just after the slot's first row.
            start = int(rows.positions[row if first_rows is None else first_rows[row]])
            self._start_run(int(rows.slots[row]), start)
        places_in_run = positions - self._uniforms_start[slots]
        return np.stack([self._temperatures[slots], self._uniforms[slots, places_in_run]], axis=1)

    def _start_run(self, slot: int, start: int) -> None:
        if self._uniforms_start[slot] != start:
            self._uniforms[slot] = _uniforms(self._setups[slot].sampling, range(start, start + _UNIFORMS_AT_ONCE))
            self._uniforms_start[slot] = start


def _bias_table(sampling: Sampling, prompt_length: int) -> NDArray[np.float64]:
    """A row for each token with a logit_bias or a ban: the token, its bias, and the position at which the ban ends."""
    biases = dict(sampling.logit_bias)
    bans = dict.fromkeys(sampling.stop_tokens, prompt_length + sampling.min_tokens) if sampling.min_tokens else {}
    rows = [(token, biases.get(token, 0), bans.get(token, 0)) for token in biases | bans]
    return np.array(rows, np.float64).reshape(-1, 3)


def _uniforms(sampling: Sampling, positions: range) -> NDArray[np.float64]:
    """A number in (0, 1] for each position. It is a hash rather than a generator's state, so any worker gets it."""
    counters = [struct.pack("<3Q", sampling.seed, sampling.choice, position) for position in positions]
    digests = b"".join([blake2b(counter, digest_size=8).digest() for counter in counters])
    mantissas = np.frombuffer(digests, "<u8") >> 11  # A float64 holds 53 bits.
    uniforms: NDArray[np.float64] = (mantissas + 1) / float(1 << 53)
    return uniforms
