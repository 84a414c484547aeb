"""Picks tokens from logits, on their device and without waiting for it. A row's result depends on that row alone.

Results come as a *table*, with (token id, log-probability) pairs for each row: the row's token, and then any
alternatives. Log-probabilities are the model's own, before penalties and temperature.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from transom.proto.generate import MAX_TOP_LOGPROBS
from transom.services.engine.execution.sampling.drafts import which_are_kept
from transom.services.engine.execution.sampling.metadata import SamplingMetadata, SlotSettings, Upload
from transom.services.engine.execution.sampling.penalties import History, Penalties, upload_histories
from transom.services.engine.execution.sampling.random_sampling import SamplingKernels, sample_randomly
from transom.services.engine.step import SampledRows, Samples, SlotSetup


class SamplerInputs(NamedTuple):
    histories: list[History]
    metadata: SamplingMetadata[Tensor]


class Sampler:
    """Samples for the slots of the decode batch. It must see every step, in order."""

    def __init__(self, capacity: int, vocab_size: int, device: torch.device, kernels: SamplingKernels) -> None:
        self._kernels = kernels
        self._settings = SlotSettings(capacity, vocab_size)
        self._penalties = Penalties(capacity, vocab_size, device)

    def prepare(self, setups: list[SlotSetup], rows: SampledRows, upload: Upload[Tensor]) -> SamplerInputs:
        """Do the host's part of a step's sampling."""
        for setup in setups:
            self._settings.set_up(setup)
        return SamplerInputs(upload_histories(setups, self._settings, upload), self._settings.metadata(rows, upload))

    def sample(self, logits: Tensor, inputs: SamplerInputs) -> tuple[Tensor, Tensor]:
        """Sample a token for each row, overwriting `logits`. Returns the tokens, and their table."""
        tokens, table = self._draw(logits, inputs)
        self._penalties.count(tokens, inputs.metadata)
        return tokens, table

    def verify(self, logits: Tensor, inputs: SamplerInputs) -> tuple[Tensor, Tensor, Tensor]:
        """As `sample`, for rows with drafts. Also returns whether each row is kept, which drafts.py explains."""
        assert inputs.metadata.drafts is not None
        tokens, table = self._draw(logits, inputs)
        is_kept = which_are_kept(tokens, inputs.metadata.drafts)
        self._penalties.count_kept(tokens, is_kept, inputs.metadata)
        return tokens, table, is_kept

    def _draw(self, logits: Tensor, inputs: SamplerInputs) -> tuple[Tensor, Tensor]:
        metadata = inputs.metadata
        for history in inputs.histories:
            self._penalties.start(history)

        logprobs = logits.log_softmax(dim=-1)
        if metadata.bias is not None:
            logits[metadata.bias.places.unbind()] += metadata.bias.settings
        self._penalties.apply(logits, metadata)
        if metadata.allowed is not None:
            rows = metadata.allowed.places
            is_allowed = _unpack_bits(metadata.allowed.settings)[:, : logits.shape[1]]
            logits[rows] = logits[rows].masked_fill(is_allowed == 0, -torch.inf)

        tokens = _pick_tokens(self._kernels, logits, metadata)
        return tokens, _table(logprobs, tokens, metadata.wants_alternatives)


def score(logits: Tensor, tokens: Tensor, wants_alternatives: bool) -> Tensor:
    """The table for tokens that are given, overwriting `logits`. Each row ends in one more pair, with their rank."""
    ids = tokens.long()
    table = _table(logits.log_softmax(dim=-1), ids, wants_alternatives)
    # In place, this is ten times as quick as counting a tensor of booleans.
    is_likelier = logits.gt_(logits.gather(1, ids[:, None]))
    ranks = 1 + is_likelier.sum(dim=1, dtype=table.dtype)
    return torch.cat([table, ranks[:, None, None].expand(-1, 1, 2)], dim=1)


def read_scores(table: Tensor | None) -> Samples:
    """Read what `score` gave, as `read_table` does."""
    samples = read_table(table)
    if table is None:
        return samples
    return Samples(samples.ids[:, :-1], samples.logprobs[:, :-1], ranks=samples.ids[:, -1])


def read_table(table: Tensor | None) -> Samples:
    """The table must be on the host. None stands for one without rows."""
    pairs = np.empty((0, 1, 2), np.float32) if table is None else table.numpy()
    return Samples(pairs[:, :, 0].astype(np.int32), pairs[:, :, 1].copy())


def _pick_tokens(kernels: SamplingKernels, logits: Tensor, metadata: SamplingMetadata[Tensor]) -> Tensor:
    random = metadata.random
    if random is None:
        return logits.argmax(dim=-1)

    temperatures, uniforms = random.settings.chunk(2, dim=1)
    truncated = metadata.truncated
    truncation = (None, None) if truncated is None else (truncated.places, truncated.settings)
    if len(random.places) == len(logits):
        return sample_randomly(kernels, logits, temperatures, uniforms, *truncation)
    tokens = logits.argmax(dim=-1)
    tokens[random.places] = sample_randomly(kernels, logits[random.places], temperatures, uniforms, *truncation)
    return tokens


def _table(logprobs: Tensor, tokens: Tensor, wants_alternatives: bool) -> Tensor:
    ids = tokens[:, None]
    if wants_alternatives:
        # Always as many, so that the order of ties does not depend on what other rows ask for.
        alternatives = logprobs.topk(min(MAX_TOP_LOGPROBS, logprobs.shape[1])).indices
        ids = torch.cat([ids, alternatives], dim=1)
    # One table comes back in one copy. float32 holds ids exactly up to 16 million.
    return torch.stack([ids.float(), logprobs.gather(1, ids)], dim=-1)


def _unpack_bits(masks: Tensor) -> Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=masks.device)
    return ((masks[:, :, None] >> shifts) & 1).flatten(1)
