"""Shares the work out among the steps that are in flight, so that every stage of a pipeline has some.

A step passes through the stages in turn, and as many steps are in flight as there are stages. The chunks of one prompt
can follow each other closely, since a stage needs only its own KV of the chunk before:

    stage 0    │ chunk 1 │ chunk 2 │ chunk 3 │
    stage 1              │ chunk 1 │ chunk 2 │ chunk 3 │

A reply's tokens cannot, since each is sampled in the last stage and is the input of the first. So replies take turns:

    stage 0    │ a, b │ c, d │ a, b │ c, d │
    stage 1           │ a, b │ c, d │ a, b │ c, d │
"""

from math import ceil, sqrt

import numpy as np

from transom.services.engine.scheduling.decode_batch import DecodeBatch, Slots
from transom.services.engine.scheduling.limits import Limits
from transom.services.engine.sequence import Sequence
from transom.services.kernels.batch import Indices
from transom.transceiver.sharding import Sharding

# Whatever its size, a step has to read the weights. That is taken to cost as much as this share of its budget.
STEP_COST_SHARE = 1 / 32
# No prompt is cut finer than this share of the budget for the pipeline's sake.
SMALLEST_CHUNK_SHARE = 1 / 8


class Spreading:
    """That of a single stage. Each step takes all that it can, and finds the last one's tokens on the device."""

    def __init__(self, decoding: DecodeBatch, limits: Limits) -> None:
        self._decoding = decoding
        self._tokens_per_step = limits.tokens_per_step

    def ready_decodes(self) -> Slots:
        """The slots that the next step could run, oldest first."""
        return self._decoding.runnable()

    def choose_decodes(self, slots: Slots) -> Slots:
        """Which of the ready slots that have room for a token it does run."""
        return slots

    def prefill_budget(self, decodes: int, prefills: list[Sequence]) -> int:
        """How many tokens of prompts it may have beside its decodes."""
        return self._tokens_per_step - decodes

    def on_wait(self) -> None:
        """The pool is too full for a step to be scheduled ahead."""

    def on_sampled(self, slots: Slots, tokens: Indices) -> None:
        """These slots' tokens have reached the host."""


class PipelineSpreading(Spreading):
    def __init__(self, decoding: DecodeBatch, limits: Limits, sharding: Sharding) -> None:
        super().__init__(decoding, limits)
        self._stages = sharding.degrees.pipeline
        self._tokens_per_block = sharding.tokens_per_block
        self._has_waited = False

    def ready_decodes(self) -> Slots:
        slots = self._decoding.runnable()
        # The input of the others stands for a token that the last stage has yet to sample.
        return slots[self._decoding.inputs[slots] >= 0]

    def choose_decodes(self, slots: Slots) -> Slots:
        """None starves: a reply is in at most one of the steps in flight, and their shares add up to all replies."""
        if self._has_waited:
            # While the pool lets only one step run at a time, no later step would take those that this one leaves.
            self._has_waited = False
            return slots
        share = ceil(np.count_nonzero(self._decoding.tenancies) / self._stages)
        return slots[:share]

    def prefill_budget(self, decodes: int, prefills: list[Sequence]) -> int:
        """Small chunks fill and drain the pipeline quickly, and large ones read the weights less often.

        For n tokens in chunks of c, the time goes as (n / c + stages - 1) * (c + step_cost). This finds its least.
        """
        tokens = sum(len(sequence.tokens) - (sequence.reused_tokens or 0) for sequence in prefills)
        step_cost = self._tokens_per_step * STEP_COST_SHARE
        best = max(sqrt(tokens * step_cost / (self._stages - 1)), self._tokens_per_step * SMALLEST_CHUNK_SHARE)
        whole_blocks = ceil(best / self._tokens_per_block) * self._tokens_per_block
        return min(whole_blocks, self._tokens_per_step - decodes)

    def on_wait(self) -> None:
        self._has_waited = True

    def on_sampled(self, slots: Slots, tokens: Indices) -> None:
        self._decoding.inputs[slots] = tokens


def spreading_for(decoding: DecodeBatch, limits: Limits, sharding: Sharding) -> Spreading:
    return (
        Spreading(decoding, limits) if sharding.degrees.pipeline == 1 else PipelineSpreading(decoding, limits, sharding)
    )
