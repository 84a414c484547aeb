"""Where a generation worker's outputs go. One outlet can carry many streams, which it tells apart by their ids."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from transom.proto.generate import Output, Token


class PlainTokens(NamedTuple):
    """The next tokens of some streams of an outlet, one for each. A step that accepts drafts gives several of these.

    A plain token is neither the first nor the last of its stream, and has no alternatives. Nearly all tokens are plain.
    """

    stream_ids: NDArray[np.int64]
    ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]


class Outlet(Protocol):
    """Takes each stream's outputs in order, up to a token with a finish or a Failure. It may end streams meanwhile."""

    def send(self, stream_id: int, output: Output) -> None: ...

    def send_plain(self, tokens: PlainTokens) -> None: ...


class SingleStreamOutlet:
    """The outlet of a stream that has a connection to itself. It gives `emit` a message for every output."""

    def __init__(self, emit: Callable[[Output], None]) -> None:
        self._emit = emit
        self._reused_tokens = 0

    def send(self, stream_id: int, output: Output) -> None:
        if isinstance(output, Token):
            self._reused_tokens = output.reused_tokens
        self._emit(output)

    def send_plain(self, tokens: PlainTokens) -> None:
        self._emit(Token(id=tokens.ids.item(), logprob=tokens.logprobs.item(), reused_tokens=self._reused_tokens))
