"""The spec of a residual that is several streams."""

from collections.abc import Iterator
from dataclasses import dataclass

from transom.services.models.quantization.matrices import MatrixSpec


@dataclass(frozen=True)
class HyperConnectionSpec:
    """Each sublayer reads a learned mix of the streams, adds to each of them, and mixes them with one another.

    kernels/hyper_connections.py has the rule.
    """

    streams: int
    sinkhorn_rounds: int
    epsilon: float
    input_epsilon: float
    """Of the RMS norm that the gates see the streams through."""

    @property
    def sublayer_gates(self) -> int:
        """For each stream: one to read it, one to add to it, and one to mix it into each stream."""
        return self.streams * (2 + self.streams)

    def matrices(self, layers: int, hidden_size: int, has_head: bool) -> Iterator[MatrixSpec]:
        """The first sublayer's stands for those of all."""
        inputs = self.streams * hidden_size
        yield MatrixSpec("layers.0.hc_attn_fn", "wide", self.sublayer_gates, inputs, copies=2 * layers)
        if has_head:
            yield MatrixSpec("hc_head_fn", "wide", self.streams, inputs)
