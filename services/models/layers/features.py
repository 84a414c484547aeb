"""Keeps each token's features for a head that drafts, as a side effect of the forward pass.

They go into a buffer that never moves, so CUDA graphs and replays fill it as well, and return what they always do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, cast

import torch

from transom.services.kernels.backend import Backend
from transom.services.kernels.batch import Array, Batch
from transom.services.kernels.hyper_connections import Reader
from transom.services.models.layers.sublayers import Pass, Sublayer
from transom.services.models.layers.taps import Taps


class Features(Generic[Array]):
    """Those of the latest pass, which may have up to `most_rows` tokens."""

    def __init__(self, backend: Backend[Array], taps: Taps, hidden_size: int, most_rows: int) -> None:
        self.taps = taps
        self.hidden_size = hidden_size
        self._backend = backend
        blank = torch.zeros(most_rows, taps.count * hidden_size, dtype=backend.activation_dtype)
        self._buffer: Any = backend.array(blank)

    def __call__(self, rows: int) -> Array:
        """View those of the pass's first rows, until the next pass overwrites them."""
        assert rows <= len(self._buffer), "the step has more tokens than the buffer of features"
        return cast(Array, self._buffer[:rows])

    def keep(self, tap: int, states: Any) -> None:
        self._backend.copy_columns(states, self(len(states)), tap * self.hidden_size)

    def before_layer(self, layer: int) -> list[Sublayer[Array]]:
        """The sublayer that taps the residual there, if one does."""
        if layer not in self.taps.layers:
            return []
        tap = self.taps.layers.index(layer)

        def keep_residual(residual: Array, update: Array | None, step: Pass) -> None:
            if update is not None:
                self._backend.add(residual, update, 1.0)
            self.keep(tap, residual)

        return [keep_residual]

    def after(self, read_final_state: Reader[Array]) -> Reader[Array]:
        """Tap what a reader returns, if the final state is among the features."""
        if not self.taps.final_state:
            return read_final_state

        def read_and_keep(residual: Array, update: Array | None) -> Array:
            hidden = read_final_state(residual, update)
            self.keep(self.taps.count - 1, hidden)
            return hidden

        return read_and_keep


@dataclass(frozen=True)
class WithFeaturesHandedOn(Generic[Array]):
    """Runs a stage of a pipeline, in which the features travel beside the residual to the last stage."""

    backend: Backend[Array]
    features: Features[Array]
    body: Callable[[Array, Batch[Array], Sequence[Array]], Array | None]
    is_first_stage: bool
    is_last_stage: bool

    def __call__(self, rows: Any, batch: Batch[Array], pools: Sequence[Array]) -> Array | None:
        features = self.features
        tokens = len(rows)
        if not self.is_first_stage:
            parts = self.backend.split(rows, rows.shape[1] // features.hidden_size)
            own_parts = len(parts) - features.taps.count
            for tap, states in enumerate(parts[own_parts:]):
                features.keep(tap, states)
            rows = self.backend.concatenate(parts[:own_parts])
        output: Any = self.body(rows, batch, pools)
        return output if self.is_last_stage else self.backend.concatenate([output, features(tokens)])
