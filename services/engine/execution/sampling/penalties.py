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
        drafts = metadata.drafts
        if metadata.repetition is not None:
            is_seen = self._is_seen[metadata.slots[metadata.repetition.places]]
            if drafts is not None and drafts.before_repetition is not None:
                is_seen.view(-1).index_fill_(0, drafts.before_repetition, True)
            _penalize_repetition(logits, is_seen, metadata.repetition)
        if metadata.frequency is not None:
            counts = self._reply_counts[metadata.slots[metadata.frequency.places]]
            if drafts is not None and drafts.before_frequency is not None:
                ones = torch.ones_like(drafts.before_frequency, dtype=counts.dtype)
                counts.view(-1).index_add_(0, drafts.before_frequency, ones)
            _penalize_frequency(logits, counts, metadata.frequency)

    def count(self, tokens: Tensor, metadata: SamplingMetadata[Tensor]) -> None:
        """Take note of each row's sampled token, in a step without drafts."""
        if metadata.repetition is not None:
            self._see(tokens, metadata.slots, metadata.repetition.places)
        if metadata.frequency is not None:
            rows = metadata.frequency.places
            self._reply_counts[metadata.slots[rows], tokens[rows]] += 1

    def count_kept(self, tokens: Tensor, is_kept: Tensor, metadata: SamplingMetadata[Tensor]) -> None:
        """Take note of the kept rows' tokens. To pick those rows out would wait for the device, so all are written."""
        assert metadata.drafts is not None
        if metadata.repetition is not None:
            kept_or_first = torch.where(is_kept, tokens, tokens[metadata.drafts.first_rows])
            self._see(kept_or_first, metadata.slots, metadata.repetition.places)
        if metadata.frequency is not None:
            rows = metadata.frequency.places
            places = tokens.add(metadata.slots, alpha=self._reply_counts.shape[1])
            self._reply_counts.view(-1).index_add_(0, places[rows], is_kept[rows].int())

    def _see(self, tokens: Tensor, slots: Tensor, rows: Tensor) -> None:
        self._is_seen[slots[rows], tokens[rows]] = torch.ones_like(rows, dtype=torch.bool)


def _penalize_repetition(logits: Tensor, is_seen: Tensor, stage: Stage[Tensor]) -> None:
    plain = logits[stage.places]
    penalized = torch.where(plain < 0, plain * stage.settings, plain / stage.settings)
    logits[stage.places] = torch.where(is_seen, penalized, plain)


def _penalize_frequency(logits: Tensor, counts: Tensor, stage: Stage[Tensor]) -> None:
    frequency, presence = stage.settings.chunk(2, dim=1)
    # In float64, and rounded once. Other rounding would change what some seeds give.
    penalties = (counts * frequency).add_(presence).float()
    logits[stage.places] -= penalties.masked_fill_(counts == 0, 0)
