"""The receiving side of one transfer. It takes events and the time, and returns actions."""

from enum import Enum, auto

from transom.proto.transfer import Aborted, Cancel, Commit, Heartbeat, Refuse, RequestInfo
from transom.transceiver.deadline import Deadline
from transom.transceiver.link import (
    Drained,
    ExpectPages,
    LinkAction,
    LinkEvent,
    MessageReceived,
    MessageUnreadable,
    PagesEnded,
    Part,
    PeerLost,
    Route,
    SendMessage,
    StopExpecting,
)


class Phase(Enum):
    OPEN = auto()  # until the sender's last word: Commit, Refuse or Aborted
    LANDING = auto()  # until the pages that the sender posted have arrived
    DRAINING = auto()  # until the link has let go of the pool
    CLOSED = auto()


class IncomingTransfer:
    """The pages hold KV only once `succeeded`, and the owner must keep them until `closed`."""

    def __init__(self, route: Route, pages: tuple[Part, ...], timeout_seconds: float, now: float) -> None:
        self.route = route
        self.error: str | None = None
        self.commit = Commit()
        self._pages = pages
        self._missing = set(range(len(pages)))
        self._phase = Phase.OPEN
        self._deadline = Deadline(route, timeout_seconds, now)

    @property
    def succeeded(self) -> bool:
        # Every way out of OPEN but a Commit sets the error.
        return self.error is None and self._phase in (Phase.DRAINING, Phase.CLOSED)

    @property
    def closed(self) -> bool:
        return self._phase is Phase.CLOSED

    def start(self, request: RequestInfo) -> list[LinkAction]:
        return [ExpectPages(self.route, self._pages), SendMessage(self.route, request)]

    def cancel(self, reason: str) -> list[LinkAction]:
        if self.error is not None or self.succeeded:
            return []
        self.error = reason
        return [SendMessage(self.route, Cancel())] if self._phase is Phase.OPEN else []

    def on_tick(self, now: float) -> list[LinkAction]:
        # Also while draining: a receive whose sender has let go ends only when the endpoint is closed.
        return self._deadline.check(now)

    def on_event(self, event: LinkEvent, now: float) -> list[LinkAction]:
        if self._phase in (Phase.DRAINING, Phase.CLOSED):
            if isinstance(event, Drained):
                self._phase = Phase.CLOSED
            return []
        actions: list[LinkAction] = []
        match event:
            case PagesEnded(numbers=numbers, error=error):
                self._deadline.extend(now)
                self._missing.difference_update(numbers)
                if error is not None:
                    actions = self.cancel(f"a receive failed: {error}")
            case PeerLost(reason=reason):
                self._fail(reason, still_coming=())
            case MessageReceived() | MessageUnreadable() if self._phase is Phase.OPEN:
                actions = self._on_message(event, now)
        if self._phase is Phase.LANDING and not self._missing:
            self._phase = Phase.DRAINING
            actions.append(StopExpecting(self.route))
        return actions

    def _on_message(self, event: MessageReceived | MessageUnreadable, now: float) -> list[LinkAction]:
        if isinstance(event, MessageUnreadable):
            return self.cancel(event.reason)
        match event.message:
            case Commit() as commit:
                self.commit = commit
                self._deadline.extend(now)
                self._phase = Phase.LANDING
            case Refuse(reason=reason):
                self._fail(f"the context worker refused: {reason}", still_coming=())
            case Aborted(posted=posted, reason=reason):
                self._deadline.extend(now)
                self._fail(f"the context worker aborted: {reason}", still_coming=posted)
            case Heartbeat() as heartbeat:
                # After a Cancel, only the sender's last word is progress.
                if self.error is None:
                    self._deadline.extend(now)
                return self._deadline.answer(heartbeat)
            case message:
                return self.cancel(f"unexpected {type(message).__name__}")
        return []

    def _fail(self, reason: str, still_coming: tuple[int, ...]) -> None:
        self.error = self.error or reason
        self._missing.intersection_update(still_coming)
        self._phase = Phase.LANDING


def answer_stranger(event: LinkEvent) -> list[LinkAction]:
    """A receiver's answer about a transfer that it no longer has, so that the peer stops working on it."""
    match event:
        case MessageReceived(route, Heartbeat(is_reply=False)):
            return [SendMessage(route, Cancel())]
    return []
