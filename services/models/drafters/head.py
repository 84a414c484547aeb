"""Runs a head, whichever kind it is. Ranks split its layers and its vocabulary as they do the target's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from transom.services.kernels.backend import Backend, Layers
from transom.services.kernels.batch import Array, Batch
from transom.services.models.layers.embedding import OutputHead, TokenTable
from transom.services.models.loading.projections import Projection

# From the embeddings and the states, it makes the layers' residual and their `extra`, as new arrays.
Merge = Callable[[Array, Array], tuple[Array, Array | None]]


@dataclass(frozen=True)
class Vocabulary(Generic[Array]):
    """Reads a guess from a state."""

    normalize: Projection[Array]
    output_head: OutputHead[Array]
    target_ids: Tensor | None = None
    """The target's id for each of its own, if it has only some of the target's tokens."""


@dataclass(frozen=True)
class Head(Generic[Array]):
    """One rank's part of a head. One that only makes KV has no vocabulary, and its batches have no output rows."""

    backend: Backend[Array]
    project: Projection[Array]
    """Turns the target's features into states. The result may be the very same array."""
    embedding: TokenTable[Array]
    merge: Merge[Array]
    layers: Layers[Array]
    vocabulary: Vocabulary[Array] | None

    def forward(self, batch: Batch[Any], states: Array, pools: Sequence[Array]) -> Array | None:
        """Write the batch's KV, and return the states of any output rows. `states` has a row for each token, and stays.

        The batch has the target's positions, and in place of each token the one that follows it.
        """
        residual, extra = self.merge(self.embedding(batch.tokens), states)
        return self.layers(residual, extra, batch, pools)

    def logits(self, states: Array) -> Tensor:
        """Return float32 logits for the head's own vocabulary. Every rank must call it."""
        assert self.vocabulary is not None
        return self.vocabulary.output_head.logits(self.vocabulary.normalize(states))

    def greedy(self, states: Array) -> Tensor:
        """Return each state's likeliest token, by the target's id, as int32. Every rank must call it."""
        assert self.vocabulary is not None
        best = self.logits(states).argmax(dim=1)
        target_ids = self.vocabulary.target_ids
        return best.to(torch.int32) if target_ids is None else target_ids[best]
