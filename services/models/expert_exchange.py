"""Keeps one rank in step with the other replicas, whose tokens visit its experts in every MoE layer of every pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class ExpertExchange:
    """The rank's MoE layers that exchange tokens, and how far the present forward pass has come through them."""

    def __init__(self) -> None:
        self.padded_rows: int | None = None
        """If set, every replica that has tokens in this pass has exactly this many, so no shape depends on routing."""
        self._servers: list[Callable[[], None]] = []
        self._next_layer = 0

    def add_layer(self, serve: Callable[[], None]) -> int:
        """Number a layer, in the order in which they run. `serve` runs it for the other replicas' tokens alone."""
        self._servers.append(serve)
        return len(self._servers) - 1

    def enter_layer(self, number: int) -> None:
        assert number == self._next_layer, "the other replicas are at another layer"
        self._next_layer += 1

    def finish_pass(self) -> None:
        """Serve the other replicas in the layers that this one had no need of. In a filler step, that is all."""
        for serve in self._servers[self._next_layer :]:
            serve()
        self._next_layer = 0

    @contextmanager
    def padded_to(self, rows: int) -> Iterator[None]:
        """Use the exchange of fixed shapes, which a CUDA graph can hold. All replicas must do so, with equal `rows`."""
        self.padded_rows = rows
        try:
            yield
        finally:
            self.padded_rows = None
            self._next_layer = 0  # A capture can fail in mid-pass.
