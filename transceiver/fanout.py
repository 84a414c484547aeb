"""Makes the links of a worker's ranks act as one. Messages are the first rank's alone; each moves its own pages."""

from collections import Counter
from dataclasses import dataclass, field

from transom.transceiver.link import (
    Disconnect,
    Drained,
    Expecting,
    ExpectPages,
    LinkAction,
    LinkEvent,
    PeerLost,
    Route,
    SendMessage,
)


@dataclass
class Output:
    for_first: list[LinkAction] = field(default_factory=list)
    for_others: list[LinkAction] = field(default_factory=list)
    events: list[LinkEvent] = field(default_factory=list)


class Fanout:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._expecting: Counter[Route] = Counter()
        self._drained: Counter[Route] = Counter()
        self._held_back: dict[Route, list[SendMessage]] = {}

    def take(self, item: LinkAction | LinkEvent, output: Output) -> None:
        """`item` is an action of the role, or an event of any rank's link."""
        match item:
            case SendMessage(route) if route in self._held_back:
                self._held_back[route].append(item)
            case SendMessage() | Disconnect():
                output.for_first.append(item)
            case Expecting(route):
                if _is_last(self._expecting, route, self._ranks - 1):
                    output.for_first += self._held_back.pop(route)
            case Drained(route):
                if _is_last(self._drained, route, self._ranks):
                    output.events.append(item)
            case _ if isinstance(item, LinkAction):
                # A page is dropped at a rank that does not expect it yet, so the request has to wait for all.
                if isinstance(item, ExpectPages):
                    self._held_back[item.route] = []
                output.for_first.append(item)
                output.for_others.append(item)
            case _:
                if isinstance(item, PeerLost):
                    output.for_others.append(Disconnect(item.peer, item.reason))
                output.events.append(item)


def _is_last(counts: Counter[Route], route: Route, total: int) -> bool:
    counts[route] += 1
    return counts[route] == total and bool(counts.pop(route))
