"""The sending side of one transfer. The package's docstring has a picture of the whole exchange.

Theory of operation
-------------------

A transfer begins when the sender accepts a RequestInfo, so the receiver has room for every page already. The owner
calls `send` whenever a prefill step has written more blocks, and the transfer goes back and forth between WAITING for
the prefill and SENDING.

The Commit is a promise that each page stayed untouched until its send had succeeded. So it goes out after the last
send has ended, not after the last is posted, and never after a failure.

On a failure the sender says Aborted, with the pages that it has posted, which tells the receiver what may still land.
A posted send cannot be taken back, and UCX may still be reading its page, so the transfer is DRAINING until all have
ended. If the peer is lost there is nobody to tell, but the sends have to end all the same.
"""

from enum import Enum, auto
from itertools import chain

from transom.proto.transfer import Aborted, Cancel, Commit, Heartbeat, Refuse
from transom.transceiver import link
from transom.transceiver.deadline import Deadline
from transom.transceiver.link import LinkAction, LinkEvent, Route
from transom.transceiver.spans import Span


class Phase(Enum):
    WAITING = auto()  # no send is in flight, and the prefill has more to write
    SENDING = auto()
    DRAINING = auto()  # has failed, and waits for the link to let go of the pool
    COMMITTED = auto()
    FAILED = auto()


class Trigger(Enum):
    PAGES_POSTED = auto()
    NONE_IN_FLIGHT = auto()
    ALL_PAGES_SENT = auto()
    FAILURE = auto()  # a Cancel, a failed send, a message that makes no sense, or a lost peer


TRANSITIONS: dict[Phase, dict[Trigger, Phase]] = {
    Phase.WAITING: {Trigger.PAGES_POSTED: Phase.SENDING, Trigger.FAILURE: Phase.FAILED},
    Phase.SENDING: {
        Trigger.PAGES_POSTED: Phase.SENDING,
        Trigger.NONE_IN_FLIGHT: Phase.WAITING,
        Trigger.ALL_PAGES_SENT: Phase.COMMITTED,
        Trigger.FAILURE: Phase.DRAINING,
    },
    Phase.DRAINING: {Trigger.NONE_IN_FLIGHT: Phase.FAILED},
    Phase.COMMITTED: {},
    Phase.FAILED: {},
}


class OutgoingTransfer:
    """Sends the KV of one request. It takes events and the time, and returns actions for the link.

    The owner must keep each page until its PagesEnded, send no more once there is an `error`, and drop the transfer
    once it is `closed`.
    """

    def __init__(self, route: Route, slice_count: int, message_bytes: int, timeout_seconds: float, now: float) -> None:
        self.route = route
        self.error: str | None = None
        """The first thing that went wrong."""
        self.commit = Commit()
        """What to say at the end. The owner fills it in."""
        self.sending_seconds = 0.0
        """For how long at least one send was in flight."""
        self._sending_since = 0.0
        self._message_bytes = message_bytes
        self._unposted = slice_count
        self._posted: list[range] = []
        self._in_flight = 0
        self._phase = Phase.WAITING
        self._deadline = Deadline(route, timeout_seconds, now)

    @property
    def committed(self) -> bool:
        return self._phase is Phase.COMMITTED

    @property
    def closed(self) -> bool:
        return self._phase in (Phase.COMMITTED, Phase.FAILED)

    def send(self, spans: tuple[Span, ...], now: float) -> list[LinkAction]:
        """Post one or more written slices."""
        if self._phase is Phase.WAITING:
            self._deadline.extend(now)
            self._sending_since = now
        self._move(Trigger.PAGES_POSTED)
        for span in spans:
            self._posted.append(span.numbers)
            self._unposted -= len(span.numbers)
            self._in_flight += len(span.numbers)
        return [link.SendPages(self.route, spans, self._message_bytes)]

    def abort(self, reason: str) -> list[LinkAction]:
        """Fail and tell the receiver, unless the transfer has failed or committed already."""
        if self.error is not None or self.committed:
            return []
        self._fail(reason)
        posted = tuple(chain.from_iterable(self._posted))
        return [link.SendMessage(self.route, Aborted(posted=posted, reason=reason))]

    def refuse(self, reason: str) -> list[LinkAction]:
        """Abort. If no page has been posted, that is a refusal, after which the receiver does not think us lost."""
        if self._posted or self.error is not None:
            return self.abort(reason)
        self._fail(reason)
        return [link.SendMessage(self.route, Refuse(reason=reason))]

    def on_peer_progress(self, now: float) -> None:
        """Note that pages of any transfer have reached this peer, so ours are queued rather than stuck."""
        self._deadline.extend(now)

    def on_tick(self, now: float) -> list[LinkAction]:
        return self._deadline.check(now)

    def on_event(self, event: LinkEvent, now: float) -> list[LinkAction]:
        match event:
            case link.PagesEnded():
                return self._on_pages_ended(event, now)
            case link.MessageReceived(message=Heartbeat() as heartbeat):
                # With sends in flight, only their completion shows that the peer is taking them.
                if not self._in_flight:
                    self._deadline.extend(now)
                if self.error is not None:
                    return answer_unknown_transfer(event)
                return self._deadline.answer(heartbeat)
            case link.MessageReceived(message=Cancel()):
                return self.abort("the receiver cancelled")
            case link.MessageReceived(message=message):
                return self.abort(f"unexpected {type(message).__name__}")
            case link.MessageUnreadable(reason=reason):
                return self.abort(reason)
            case link.PeerLost(reason=reason) if self.error is None:
                self._fail(reason)
        return []

    def _on_pages_ended(self, event: link.PagesEnded, now: float) -> list[LinkAction]:
        actions: list[LinkAction] = []
        if event.error is not None:
            actions = self.abort(f"a send failed: {event.error}")
        self._in_flight -= len(event.numbers)
        if self._in_flight:
            return actions

        self.sending_seconds += now - self._sending_since
        if self._phase is Phase.SENDING and not self._unposted:
            self._move(Trigger.ALL_PAGES_SENT)
            return [link.SendMessage(self.route, self.commit)]
        self._move(Trigger.NONE_IN_FLIGHT)
        return actions

    def _fail(self, reason: str) -> None:
        self.error = reason
        self._move(Trigger.FAILURE)

    def _move(self, trigger: Trigger) -> None:
        self._phase = TRANSITIONS[self._phase][trigger]


def answer_unknown_transfer(event: LinkEvent) -> list[LinkAction]:
    """Answer an event of a transfer that the sender has given up or never had, so that the receiver stops waiting."""
    match event:
        case link.MessageReceived(route, Cancel() | Heartbeat(is_reply=False)):
            return [link.SendMessage(route, Aborted(posted=(), reason="the sender no longer has the transfer"))]
        case link.MessageUnreadable(route, reason):
            return [link.SendMessage(route, Refuse(reason=reason))]
    return []
