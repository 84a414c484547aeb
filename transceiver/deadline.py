"""Tells a busy peer from a silent one.

Theory of operation
-------------------

A peer that is frozen or cut off gives no error, and one with a long queue may send no page for minutes. So silence
alone proves nothing, and a side that has heard nothing for a while asks with a Heartbeat. The peer's event loop answers
at once, even during a long step. Each side asks by its own timeout, so the two timeouts may differ.

    time without progress                  | `check` returns
    ---------------------------------------+-----------------
    less than a quarter of the timeout     | nothing
    each further quarter                   | a Heartbeat
    the whole timeout                      | a Disconnect, and the count starts again

Giving up means closing the endpoint, because nothing else ends a send or receive that is stuck. The transfer itself
fails when the link reports the PeerLost. What counts as progress is for the transfer to say, by calling `extend`.
"""

from transom.proto.transfer import Heartbeat
from transom.transceiver.link import Disconnect, LinkAction, Route, SendMessage

HEARTBEATS_PER_TIMEOUT = 4


class Deadline:
    """Watches the peer of one transfer for silence."""

    def __init__(self, route: Route, timeout_seconds: float, now: float) -> None:
        self._route = route
        self._timeout_seconds = timeout_seconds
        self._heard_at = now
        self._asked_at = now

    def extend(self, now: float) -> None:
        self._heard_at = now

    def check(self, now: float) -> list[LinkAction]:
        """Ask after a quiet peer, or give up on a silent one."""
        if now - self._heard_at >= self._timeout_seconds:
            self._heard_at = now
            return [Disconnect(self._route.peer, f"the peer was silent for {self._timeout_seconds:g} s")]
        quiet_seconds = now - max(self._heard_at, self._asked_at)
        if quiet_seconds >= self._timeout_seconds / HEARTBEATS_PER_TIMEOUT:
            self._asked_at = now
            return [SendMessage(self._route, Heartbeat(is_reply=False))]
        return []

    def answer(self, heartbeat: Heartbeat) -> list[LinkAction]:
        if heartbeat.is_reply:
            return []
        return [SendMessage(self._route, Heartbeat(is_reply=True))]
