"""One reply's place in its grammar, as the worker sees it."""

import asyncio
import logging
import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from transom.proto.tokens import Tokens
from transom.services.generation.validation import RejectedError

log = logging.getLogger(__name__)

Mask = NDArray[np.uint8]


class Matcher:
    """A `Constraint` whose masks come from a grammar process. Each is asked for as soon as its token is known.

    A step does not wait long for a mask. It then samples without one, and `advance` refuses that token and sets
    `has_missed_step`. The reply can go on from `tokens` once `until_ready` has returned.

    If the grammar is optional, a fault does not end the reply: from then on, every token is allowed.

    Only `allowed` is called on the compute thread. All else belongs to the event loop.
    """

    def __init__(
        self,
        tokens: Tokens,
        is_optional: bool,
        all_allowed: Mask,
        ask: Callable[[int], None],
        close: Callable[[], None],
    ) -> None:
        self.tokens = tokens
        """The reply so far."""
        self.has_missed_step = False
        self._is_optional = is_optional
        self._is_free = False
        self._all_allowed = all_allowed
        self._ask = ask
        self._close = close
        self._mask: Mask | None = None
        self._last_mask = all_allowed
        self._fault: str | None = None
        self._was_step_masked = False
        self._is_answered = asyncio.Event()
        self._may_step = threading.Event()

    async def until_ready(self) -> None:
        """Wait until the grammar is compiled and the next mask is here. Raises RejectedError."""
        await self._is_answered.wait()
        if self._fault is not None:
            raise RejectedError(f"the JSON schema, regex or grammar cannot be enforced: {self._fault}")
        self.has_missed_step = False

    def allowed(self) -> Mask:
        self._may_step.wait()
        mask = self._mask
        self._was_step_masked = mask is not None
        return self._all_allowed if mask is None else mask

    def advance(self, token: int) -> str | None:
        if self._fault is not None:
            return self._fault
        if not self._was_step_masked:
            self.has_missed_step = True
            return "its mask is late"
        self.tokens.append(token)
        if self._is_free:
            return None
        self._mask = None
        self._is_answered.clear()
        self._may_step.clear()
        self._ask(token)
        return None

    def close(self) -> None:
        """Call this when the reply is over, at whatever stage. Closing again does nothing."""
        self.let_step_go()  # One that is already queued may still ask for a mask.
        self._close()

    def on_mask(self, mask: Mask | None) -> None:
        """None stands for the same mask as before."""
        if mask is not None:
            self._last_mask = mask
        self._mask = self._last_mask
        self._is_answered.set()
        self.let_step_go()

    def on_fault(self, cause: str) -> None:
        if self._is_optional:
            self._go_on_freely()
            return
        self._fault = cause
        self._is_answered.set()
        self.let_step_go()

    def let_step_go(self) -> None:
        self._may_step.set()

    def _go_on_freely(self) -> None:
        # The cause is not logged, since it can quote the schema.
        log.warning("a reply goes on without the grammar of its tools, which could not be enforced")
        self._is_free = True
        self.on_mask(self._all_allowed)
        self._close()
