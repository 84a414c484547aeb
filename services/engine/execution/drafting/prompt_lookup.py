"""Prompt lookup: the drafts are what followed a sequence's last few tokens when they first came up in it.

    the cat sat on the mat . the cat        drafts: sat on the mat

The longest match wins, and among those the earliest, which has most text after it. The tokens are kept on the device,
since the host does not know a step's newest ones in time for the next.
"""

import numpy as np
import torch
from torch import Tensor

from transom.services.engine.execution.drafting.drafter import VerifiedStep
from transom.services.engine.execution.input_buffers import InputBuffers
from transom.services.engine.speculation.config import SpeculativeConfig
from transom.services.engine.step import NO_DRAFT

_INPUT_BYTES = 1 << 20


class PromptLookup:
    def __init__(self, config: SpeculativeConfig, capacity: int, max_model_len: int, device: torch.device) -> None:
        self._shortest, self._longest = config.ngram_lengths
        self._inputs = InputBuffers(device, _INPUT_BYTES)
        # The margins let a match begin before the first token, and drafts go beyond the last.
        width = self._longest + max_model_len + config.num_speculative_tokens + 1
        self._padded = torch.empty(capacity, width, dtype=torch.int32, device=device)
        self._padded[:, : self._longest] = NO_DRAFT
        self._tokens = self._padded[:, self._longest :]
        self._counting = torch.arange(width, device=device)

    def propose(self, verified: VerifiedStep) -> Tensor | None:
        step = verified.step
        assert step.batch is not None and step.drafting is not None
        lend = self._inputs.lend
        missed = step.drafting.missed and [lend(array) for array in step.drafting.missed]
        prompts = [(setup.slot, lend(np.frombuffer(setup.tokens, np.int32))) for setup in step.setups]
        rows = lend(step.batch.output_rows[: len(step.sampled.slots)])
        slot_of_row = lend(step.sampled.slots)
        slots = lend(step.drafting.slots)
        self._inputs.send()

        if missed:
            missed_slots, missed_positions, missed_tokens = missed
            self._tokens[missed_slots, missed_positions] = missed_tokens
        for slot, tokens in prompts:
            self._tokens[slot, : len(tokens)] = tokens
        # What rejected rows write lies beyond the newest token, where nothing is looked up.
        positions = verified.positions[rows]
        # A row's own token is new too, if it comes from a plain step that was still in flight.
        self._tokens[slot_of_row, positions] = verified.tokens[rows]
        self._tokens[slot_of_row, positions + 1] = verified.following[rows]
        count = int(step.drafting.to_propose.max(initial=0))
        if not count:
            return None
        newest = verified.positions[verified.last_rows][:, None].long() + 1
        return self._look_up(slots, newest, int(step.sampled.positions.max()), count)

    def _look_up(self, slots: Tensor, newest: Tensor, reach: int, count: int) -> Tensor:
        """`newest` is a column with the position of each slot's newest token, of which none is above `reach`."""
        longest = self._longest
        padded = self._padded[slots, : longest + reach + count + 1]
        endings = padded.gather(1, newest + self._counting[1 : longest + 1])

        # For each earlier position, how many tokens up to it are the same as those up to the newest.
        is_same = self._counting[:reach] < newest
        matched = torch.zeros_like(is_same, dtype=torch.uint8)
        for back in range(longest):
            is_same &= padded[:, longest - back : longest - back + reach] == endings[:, longest - 1 - back, None]
            matched += is_same

        lengths, ends = matched.max(dim=1, keepdim=True)  # Of equals, it gives the first.
        sources = ends + self._counting[1 : count + 1]
        is_known = (lengths >= self._shortest) & (sources <= newest)
        return torch.where(is_known, padded[:, longest:].gather(1, sources), NO_DRAFT)
