"""Passes a step's activations from one stage of a pipeline to the next, rank to rank.

All ranks of a stage have the same activations. So each sends only a share of a large message, and the next stage's
ranks put it together again: the link between two stages is the one that is likeliest to cross machines.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from transom.services.models.mesh import Mesh

# It runs a stage on what that has received, which is None in the first.
StagePass = Callable[[Tensor | None], Any]

# A smaller message has arrived sooner than an all-gather would end.
SMALLEST_SHARED_BYTES = 128 << 10
_SENDER, _RECEIVER = 0, 1


class Handover:
    """One rank's two ends, which belong on the thread that launches steps. Without a pipeline it has neither."""

    def __init__(self, mesh: Mesh, width: int, dtype: torch.dtype, device: torch.device) -> None:
        """A token has `width` elements of `dtype`."""
        self._inbound = mesh.inbound
        self._outbound = mesh.outbound
        self._stage = mesh.stage
        self._width = width
        self._dtype = dtype
        self._device = device
        self._most_sends = mesh.pipeline.count
        self._sends: deque[tuple[distributed.Work, Tensor]] = deque()
        """The latest ones, with their buffers. gloo cannot tell that a send has ended without waiting for it."""

    def run(self, stage_pass: StagePass, tokens: int) -> Any:
        """Receive, run and send. Only the last stage returns what its pass does."""
        output = stage_pass(None if self._inbound is None else self._receive(tokens))
        if self._outbound is None:
            return output
        self._send(torch.as_tensor(output))
        return None

    def blank_input(self, tokens: int) -> Tensor | None:
        """Zeros in the shape of what this stage receives, if it receives anything."""
        if self._inbound is None:
            return None
        return torch.zeros(tokens, self._width, dtype=self._dtype, device=self._device)

    def held_bytes(self, tokens_per_step: int) -> int:
        """The most memory that the buffers of sends take."""
        if self._outbound is None:
            return 0
        return self._most_sends * self._message_size(tokens_per_step) * self._dtype.itemsize

    def _message_size(self, tokens: int) -> int:
        size = tokens * self._width
        is_shared = size * self._dtype.itemsize >= SMALLEST_SHARED_BYTES and size % self._stage.count == 0
        return size // self._stage.count if is_shared else size

    def _receive(self, tokens: int) -> Tensor:
        assert self._inbound is not None
        message = torch.empty(self._message_size(tokens), dtype=self._dtype, device=self._device)
        self._inbound.receive(message, _SENDER)
        is_whole = len(message) == tokens * self._width
        return (message if is_whole else self._stage.all_gather(message)).view(tokens, self._width)

    def _send(self, rows: Tensor) -> None:
        assert self._outbound is not None
        assert (rows.shape[1], rows.dtype) == (self._width, self._dtype), "the next stage would misread these rows"
        if len(self._sends) == self._most_sends:
            # No more steps are in flight than there are stages, so this one's has ended, and nothing waits here.
            oldest, _ = self._sends.popleft()
            oldest.wait()
        shares = rows.reshape(-1, self._message_size(len(rows)))
        # It is a copy, since a CUDA graph's next replay overwrites its output.
        message = shares[self._stage.index % len(shares)].clone()
        self._sends.append((self._outbound.start_sending(message, _RECEIVER), message))
