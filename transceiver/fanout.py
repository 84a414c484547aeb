"""Makes the links of a worker's ranks act as one, so that the state machines need not know about ranks.

Each rank moves its own pages, so actions on pages go to all ranks. Messages are the first rank's alone.
"""

from collections import Counter
from dataclasses import dataclass, field

from transom.transceiver import link
from transom.transceiver.link import LinkAction, LinkEvent, Route


@dataclass
class Output:
    """What to pass on: actions for the first rank's link and for each of the others, and events for the role."""

    for_first: list[LinkAction] = field(default_factory=list)
    for_others: list[LinkAction] = field(default_factory=list)
    events: list[LinkEvent] = field(default_factory=list)


class Fanout:
    """Stands between a role and the links of two or more ranks. It does no I/O."""

    def __init__(self, ranks: int) -> None:
        self._expecting = _Barrier(ranks - 1)  # The first rank does not report: its link takes actions in order.
        self._drained = _Barrier(ranks)
        self._held_back: dict[Route, list[link.SendMessage]] = {}

    def take(self, item: LinkAction | LinkEvent, output: Output) -> None:
        """Add to `output` what follows from an action of the role, or from an event of any rank's link."""
        if isinstance(item, LinkAction):
            self._take_action(item, output)
        else:
            self._take_event(item, output)

    def _take_action(self, action: LinkAction, output: Output) -> None:
        if isinstance(action, link.ExpectPages):
            # A page is dropped at a rank that does not expect it yet, so the request has to wait for all.
            self._held_back[action.route] = []
        match action:
            case link.SendMessage(route) if route in self._held_back:
                self._held_back[route].append(action)
            case link.SendMessage() | link.Disconnect():
                output.for_first.append(action)
            case _:
                output.for_first.append(action)
                output.for_others.append(action)

    def _take_event(self, event: LinkEvent, output: Output) -> None:
        match event:
            case link.Expecting(route):
                if self._expecting.arrive(route):
                    output.for_first += self._held_back.pop(route)
            case link.Drained(route):
                if self._drained.arrive(route):
                    output.events.append(event)
            case link.PeerLost(peer, reason):
                output.for_others.append(link.Disconnect(peer, reason))
                output.events.append(event)
            case _:
                output.events.append(event)


class _Barrier:
    """Counts, for each transfer, the ranks that have reached some point."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._arrived: Counter[Route] = Counter()

    def arrive(self, route: Route) -> bool:
        """Count one more rank, and return whether it was the last."""
        self._arrived[route] += 1
        if self._arrived[route] != self._ranks:
            return False
        del self._arrived[route]
        return True
