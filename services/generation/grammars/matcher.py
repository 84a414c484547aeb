"""One reply's place in its grammar, as the worker sees it."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator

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

    With drafts, a step has a mask after each of them too, up to one that the grammar forbids. They come together.

    If the grammar is optional, a fault does not end the reply: from then on, every token is allowed.

    Only `allowed` is called on the compute thread. All else belongs to the event loop.
    """

    def __init__(
        self,
        tokens: Tokens,
        is_optional: bool,
        all_allowed: Mask,
        ask: Callable[[int], None],
        look_ahead: Callable[[list[int]], None],
        close: Callable[[], None],
    ) -> None:
        self.tokens = tokens
        """The reply so far."""
        self.has_missed_step = False
        self._is_optional = is_optional
        self._is_free = False
        self._all_allowed = all_allowed
        self._ask = ask
        self._look_ahead = look_ahead
        self._close = close
        self._masks: list[Mask] = []
        self._drafts: list[int] = []
        self._last_mask = all_allowed
        self._fault: str | None = None
        # Of the step that is being applied: how many more of its tokens had their masks, and the drafts still ahead.
        self._masked_rows = 0
        self._step_drafts: Iterator[int] = iter(())
        self._is_answered = asyncio.Event()
        self._may_step = threading.Event()

    async def until_ready(self) -> None:
        """Wait until the grammar is compiled and the next mask is here. Raises RejectedError."""
        await self._is_answered.wait()
        if self._fault is not None:
            raise RejectedError(f"the JSON schema, regex or grammar cannot be enforced: {self._fault}")
        self.has_missed_step = False

    def allowed(self, rows: int) -> list[Mask]:
        self._may_step.wait()
        masks = [self._all_allowed] * rows if self._is_free else self._masks[:rows]
        self._masked_rows = len(masks)
        self._step_drafts = iter(self._drafts)
        return masks + [self._all_allowed] * (rows - len(masks))

    def advance(self, token: int) -> str | None:
        if self._fault is not None:
            return self._fault
        if not self._masked_rows:
            self.has_missed_step = True
            return "its mask is late"
        self.tokens.append(token)
        if self._is_free:
            self._masked_rows -= 1
            return None
        # The masks of the step's later rows hold only along the drafts that they were computed for.
        is_as_drafted = token == next(self._step_drafts, None)
        self._masked_rows = self._masked_rows - 1 if is_as_drafted else 0
        self._ask_after(token)
        return None

    def catch_up(self, tokens: Tokens) -> None:
        self.tokens.extend(tokens)
        if self._fault is None and not self._is_free:
            for token in tokens:
                self._ask_after(token)

    def expect_drafts(self, drafts: list[int]) -> None:
        if not self._is_free:
            self._drafts = drafts
            self._look_ahead(drafts)

    def close(self) -> None:
        """Call this when the reply is over, at whatever stage. Closing again does nothing."""
        self.let_step_go()  # One that is already queued may still ask for a mask.
        self._close()

    def on_masks(self, masks: list[Mask | None]) -> None:
        """None stands for the same mask as before."""
        whole_masks = []
        for mask in masks:
            if mask is not None:
                self._last_mask = mask
            whole_masks.append(self._last_mask)
        self._masks = whole_masks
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

    def _ask_after(self, token: int) -> None:
        """The tokens of one turn of the event loop are one question, which only the last one's mask answers."""
        self._masks = []
        self._drafts = []
        self._is_answered.clear()
        self._may_step.clear()
        self._ask(token)

    def _go_on_freely(self) -> None:
        # The cause is not logged, since it can quote the schema.
        log.warning("a reply goes on without the grammar of its tools, which could not be enforced")
        self._is_free = True
        self.on_masks([self._all_allowed])
        self._close()
