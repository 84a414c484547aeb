"""Tells a busy peer from a silent one."""

from transom.proto.transfer import Heartbeat
from transom.transceiver.link import Disconnect, LinkAction, Route, SendMessage

HEARTBEATS_PER_TIMEOUT = 4


class Deadline:
    """Each side asks by its own timeout and answers at once, so the two timeouts may differ."""

    def __init__(self, route: Route, timeout_seconds: float, now: float) -> None:
        self._route = route
        self._timeout_seconds = timeout_seconds
        self._heard_at = self._asked_at = now

    def extend(self, now: float) -> None:
        self._heard_at = now

    def check(self, now: float) -> list[LinkAction]:
        if now - self._heard_at >= self._timeout_seconds:
            self._heard_at = now
            return [Disconnect(self._route.peer, f"the peer was silent for {self._timeout_seconds:g} s")]
        if now - max(self._heard_at, self._asked_at) >= self._timeout_seconds / HEARTBEATS_PER_TIMEOUT:
            self._asked_at = now
            return [SendMessage(self._route, Heartbeat(is_reply=False))]
        return []

    def answer(self, heartbeat: Heartbeat) -> list[LinkAction]:
        return [] if heartbeat.is_reply else [SendMessage(self._route, Heartbeat(is_reply=True))]
