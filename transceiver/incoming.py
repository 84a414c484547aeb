"""The receiving side of one transfer. The package's docstring has a picture of the whole exchange.

Theory of operation
-------------------

The receiver asks first. Only it knows which blocks its cache is missing, and it allocates their pages before it asks.
So each page can travel as soon as it is written, while the prefill goes on, and no sender holds blocks for a receiver
that may never come.

KV is used only after the Commit. On one host, UCX reads a page straight from the sender's memory. If the sender has
given up and reused that memory, the receive still succeeds, with the wrong bytes. The Commit says that the sender kept
each page until its send had ended. It can overtake pages, so success takes both the Commit and all of them.

Pages are kept until the link has let go. Neither a Cancel nor a timeout stops UCX from writing, and a page that was
freed early could be overwritten under its next owner. So a failed transfer passes through the same phases as a good
one, and only `error` tells them apart. In particular, `cancel` changes no phase: it asks for the sender's last word.
"""

from collections.abc import Iterable
from enum import Enum, auto

import numpy as np

from transom.proto.transfer import Aborted, Cancel, Commit, Heartbeat, Refuse, TransferMessage, TransferRequest
from transom.transceiver import link
from transom.transceiver.deadline import Deadline
from transom.transceiver.link import LinkAction, LinkEvent, Route
from transom.transceiver.spans import Span


class Phase(Enum):
    OPEN = auto()  # waits for the sender's last word: Commit, Refuse or Aborted
    LANDING = auto()  # waits for the pages that the sender has posted
    DRAINING = auto()  # waits for the link to let go of the pool
    CLOSED = auto()


class Trigger(Enum):
    LAST_WORD = auto()
    PEER_LOST = auto()
    NO_PAGE_MISSING = auto()
    LINK_DRAINED = auto()


TRANSITIONS: dict[Phase, dict[Trigger, Phase]] = {
    Phase.OPEN: {Trigger.LAST_WORD: Phase.LANDING, Trigger.PEER_LOST: Phase.LANDING},
    Phase.LANDING: {Trigger.NO_PAGE_MISSING: Phase.DRAINING, Trigger.PEER_LOST: Phase.LANDING},
    Phase.DRAINING: {Trigger.LINK_DRAINED: Phase.CLOSED},
    Phase.CLOSED: {},
}


class _Missing:
    """The slices that have yet to land. Wide workers exchange a million, and a set of those would stall the loop."""

    def __init__(self, count: int) -> None:
        self._is_missing = np.ones(count, bool)

    def __bool__(self) -> bool:
        return bool(self._is_missing.any())

    def remove(self, numbers: Iterable[int]) -> None:
        self._is_missing[list(numbers)] = False

    def keep_only(self, numbers: Iterable[int]) -> None:
        """They are a peer's word, and so may be any."""
        is_kept = np.zeros_like(self._is_missing)
        is_kept[[number for number in numbers if number < len(is_kept)]] = True
        self._is_missing &= is_kept


class IncomingTransfer:
    """Receives the KV of one request. It takes events and the time, and returns actions for the link.

    The pages hold KV only once `succeeded`, and the owner must keep them until `closed`.
    """

    def __init__(self, route: Route, spans: tuple[Span, ...], timeout_seconds: float, now: float) -> None:
        self.route = route
        self.error: str | None = None
        """The first thing that went wrong."""
        self.was_refused = False
        """The sender never began."""
        self.commit = Commit()
        """The sender's report, once it has come."""
        self._spans = spans
        self._missing = _Missing(sum(len(span.numbers) for span in spans))
        self._phase = Phase.OPEN
        self._deadline = Deadline(route, timeout_seconds, now)

    @property
    def succeeded(self) -> bool:
        # Every way out of OPEN but a Commit sets the error.
        return self.error is None and self._phase in (Phase.DRAINING, Phase.CLOSED)

    @property
    def closed(self) -> bool:
        return self._phase is Phase.CLOSED

    def start(self, request: TransferRequest) -> list[LinkAction]:
        # In this order, because the link drops a page that it does not expect.
        return [link.ExpectPages(self.route, self._spans), link.SendMessage(self.route, request)]

    def cancel(self, reason: str) -> list[LinkAction]:
        """Fail the transfer, unless its outcome is known, and tell the sender if it may still be at work."""
        if self.error is not None or self.succeeded:
            return []
        self.error = reason
        if self._phase is Phase.OPEN:
            return [link.SendMessage(self.route, Cancel())]
        return []

    def on_tick(self, now: float) -> list[LinkAction]:
        # Also while draining: a receive whose sender has let go ends only when the endpoint is closed.
        return self._deadline.check(now)

    def on_event(self, event: LinkEvent, now: float) -> list[LinkAction]:
        if self._phase in (Phase.DRAINING, Phase.CLOSED):
            if isinstance(event, link.Drained) and not self.closed:
                self._move(Trigger.LINK_DRAINED)
            return []

        actions: list[LinkAction] = []
        match event:
            case link.PagesEnded():
                actions = self._on_pages_ended(event, now)
            case link.PeerLost(reason=reason):
                self._fail(reason, still_coming=())
                self._move(Trigger.PEER_LOST)
            case link.MessageReceived(message=message) if self._phase is Phase.OPEN:
                actions = self._on_message(message, now)
            case link.MessageUnreadable(reason=reason) if self._phase is Phase.OPEN:
                actions = self.cancel(reason)

        if self._phase is Phase.LANDING and not self._missing:
            self._move(Trigger.NO_PAGE_MISSING)
            actions.append(link.StopExpecting(self.route))
        return actions

    def _on_pages_ended(self, event: link.PagesEnded, now: float) -> list[LinkAction]:
        self._deadline.extend(now)
        self._missing.remove(event.numbers)
        if event.error is not None:
            return self.cancel(f"a receive failed: {event.error}")
        return []

    def _on_message(self, message: TransferMessage, now: float) -> list[LinkAction]:
        match message:
            case Heartbeat():
                # After a Cancel, only the sender's last word is progress.
                if self.error is None:
                    self._deadline.extend(now)
                return self._deadline.answer(message)
            case Commit():
                self.commit = message
                self._deadline.extend(now)
            case Refuse(reason=reason):
                self.was_refused = True
                self._fail(f"the sender refused: {reason}", still_coming=())
            case Aborted(posted=posted, reason=reason):
                self._deadline.extend(now)
                self._fail(f"the sender aborted: {reason}", still_coming=posted)
            case _:
                return self.cancel(f"unexpected {type(message).__name__}")
        self._move(Trigger.LAST_WORD)
        return []

    def _fail(self, reason: str, still_coming: tuple[int, ...]) -> None:
        """Note that the sender has stopped, and wait only for the pages that it had posted by then."""
        if not self.error:
            self.error = reason
        self._missing.keep_only(still_coming)

    def _move(self, trigger: Trigger) -> None:
        self._phase = TRANSITIONS[self._phase][trigger]


def answer_unknown_transfer(event: LinkEvent) -> list[LinkAction]:
    """Answer an event of a transfer that the receiver no longer has, so that the sender stops working on it."""
    match event:
        case link.MessageReceived(route, Heartbeat(is_reply=False)):
            return [link.SendMessage(route, Cancel())]
    return []
