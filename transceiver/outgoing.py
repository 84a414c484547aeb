"""The sending side of one transfer. It takes events and the time, and returns actions."""

from transom.proto.transfer import Aborted, Cancel, Commit, Heartbeat, Refuse
from transom.transceiver.deadline import Deadline
from transom.transceiver.link import (
    LinkAction,
    LinkEvent,
    MessageReceived,
    MessageUnreadable,
    PagesEnded,
    Part,
    PeerLost,
    Route,
    SendMessage,
    SendPages,
)


class OutgoingTransfer:
    """Open until it commits or fails. The owner must keep each page until its PagesEnded."""

    def __init__(self, route: Route, page_count: int, timeout_seconds: float, now: float) -> None:
        self.route = route
        self.committed = False
        self.commit = Commit()
        """What to say at the end. The owner fills it in."""
        self.sending_seconds = self._sending_since = 0.0
        self.error: str | None = None
        self._page_count = page_count
        self._posted: list[int] = []
        self._in_flight = 0
        self._deadline = Deadline(route, timeout_seconds, now)

    @property
    def closed(self) -> bool:
        return self.committed or (self.error is not None and not self._in_flight)

    def send(self, pages: dict[int, Part], now: float) -> list[LinkAction]:
        if not self._in_flight:
            self._deadline.extend(now)
            self._sending_since = now
        self._posted += pages
        self._in_flight += len(pages)
        return [SendPages(self.route, pages)]

    def on_peer_progress(self, now: float) -> None:
        """Pages of any transfer have reached this peer, so ours are queued rather than stuck."""
        self._deadline.extend(now)

    def on_tick(self, now: float) -> list[LinkAction]:
        return self._deadline.check(now)

    def on_event(self, event: LinkEvent, now: float) -> list[LinkAction]:
        match event:
            case PagesEnded(numbers=numbers, error=error):
                self._in_flight -= len(numbers)
                if not self._in_flight:
                    self.sending_seconds += now - self._sending_since
                if error is not None:
                    return self._abort(f"a send failed: {error}")
                if self.error is None and not self._in_flight and len(self._posted) == self._page_count:
                    self.committed = True
                    return [SendMessage(self.route, self.commit)]
            case MessageReceived(message=Heartbeat() as heartbeat):
                # With sends in flight, only their completion shows that the peer is taking them.
                if not self._in_flight:
                    self._deadline.extend(now)
                return self._deadline.answer(heartbeat) if self.error is None else answer_stranger(event)
            case MessageReceived(message=Cancel()):
                return self._abort("the receiver cancelled")
            case MessageReceived(message=message):
                return self._abort(f"unexpected {type(message).__name__}")
            case MessageUnreadable(reason=reason):
                return self._abort(reason)
            case PeerLost(reason=reason):
                self.error = self.error or reason
        return []

    def _abort(self, reason: str) -> list[LinkAction]:
        if self.error is not None:
            return []
        self.error = reason
        return [SendMessage(self.route, Aborted(posted=tuple(self._posted), reason=reason))]


def answer_stranger(event: LinkEvent) -> list[LinkAction]:
    """A sender's answer about a transfer that it has given up or never had, so that the peer stops waiting."""
    match event:
        case MessageReceived(route, Cancel() | Heartbeat(is_reply=False)):
            return [SendMessage(route, Aborted(posted=(), reason="the sender no longer has the transfer"))]
        case MessageUnreadable(route, reason):
            return [SendMessage(route, Refuse(reason=reason))]
    return []
