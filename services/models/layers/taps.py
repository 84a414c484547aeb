"""What a decoder keeps of each pass for a head that drafts. It changes no KV, and so is no part of the specs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Taps:
    """A token's features are these states of it, side by side. Each is as wide as the residual."""

    layers: tuple[int, ...] = ()
    """The residual as it enters each of these. The number of layers stands for what leaves the last."""
    final_state: bool = False
    """The hidden state after the final norm."""

    @property
    def count(self) -> int:
        return len(self.layers) + self.final_state

    def depth(self, layers: int) -> int:
        """How many of a model's `layers` the features depend on."""
        return layers if self.final_state else max(self.layers)
