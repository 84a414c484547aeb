"""The repetition, frequency and presence penalties. What each slot's sequence has said stays on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from transom.services.engine.execution.sampling.metadata import SamplingMetadata, SlotSettings, Stage, Upload
from transom.services.engine.step import SlotSetup


@dataclass(frozen=True)
class History:
    """The tokens that a sequence has as it gets its slot. This is the only time that they go to the device."""

    slot: int
    tokens: Tensor
    reply_counts: Tensor
    """How often the reply has each of those tokens, which are all different."""


def upload_histories(setups: list[SlotSetup], settings: SlotSettings, upload: Upload[Tensor]) -> list[History]:
    """Of those sequences that have a penalty."""
    histories = []
    for setup in setups:
        if settings.has_repetition_penalty(setup.slot) or settings.has_frequency_penalty(setup.slot):
            tokens, places = np.unique(np.array(setup.tokens, np.int64), return_inverse=True)
            reply_counts = np.bincount(places[setup.prompt_length :], minlength=len(tokens))
            histories.append(History(setup.slot, upload(tokens), upload(reply_counts.astype(np.int32))))
    return histories


class Penalties:
    def __init__(self, capacity: int, vocab_size: int, device: torch.device) -> None:
        # Only a slot with a penalty has its rows written, so on a CPU the others take no memory.
        self._is_seen = torch.empty(capacity, vocab_size, dtype=torch.bool, device=device)
        """The repetition penalty counts the prompt too, as in transformers and vLLM."""
        self._reply_counts = torch.empty(capacity, vocab_size, dtype=torch.int32, device=device)
        """The frequency and presence penalties count only the reply, as in OpenAI's API."""

    def start(self, history: History) -> None:
        self._is_seen[history.slot].zero_().index_fill_(0, history.tokens, True)
        self._reply_counts[history.slot].zero_().index_copy_(0, history.tokens, history.reply_counts)

    def apply(self, logits: Tensor, metadata: SamplingMetadata[Tensor]) -> None:
        if metadata.repetition is not None:
            self._penalize_repetition(logits, metadata.slots, metadata.repetition)
        if metadata.frequency is not None:
            self._penalize_frequency(logits, metadata.slots, metadata.frequency)

    def count(self, tokens: Tensor, metadata: SamplingMetadata[Tensor]) -> None:
        """Take note of each row's sampled token."""
        if metadata.repetition is not None:
            rows = metadata.repetition.places
            self._is_seen[metadata.slots[rows], tokens[rows]] = torch.ones_like(rows, dtype=torch.bool)
        if metadata.frequency is not None:
            rows = metadata.frequency.places
            self._reply_counts[metadata.slots[rows], tokens[rows]] += 1

    def _penalize_repetition(self, logits: Tensor, slots: Tensor, stage: Stage[Tensor]) -> None:
        plain = logits[stage.places]
        penalized = torch.where(plain < 0, plain * stage.settings, plain / stage.settings)
        logits[stage.places] = torch.where(self._is_seen[slots[stage.places]], penalized, plain)

    def _penalize_frequency(self, logits: Tensor, slots: Tensor, stage: Stage[Tensor]) -> None:
        counts = self._reply_counts[slots[stage.places]]
        frequency, presence = stage.settings.chunk(2, dim=1)
        # In float64, and rounded once. Other rounding would change what some seeds give.
        penalties = (counts * frequency).add_(presence).float()
        logits[stage.places] -= penalties.masked_fill_(counts == 0, 0)
