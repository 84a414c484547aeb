"""The receiving end of a transfer, as a role sees it: where the blocks land, and for how long they are kept."""

from collections.abc import Callable
from typing import Generic, TypeVar

from transom.proto.precision import KvPath
from transom.proto.transfer import TransferRequest
from transom.proto.workers import WorkerInfo
from transom.services.engine.engine import Engine
from transom.services.engine.transfers.shapes import concerned_by, geometries_on_link, sharding_of, spans_in
from transom.services.kvcache.lease import Lease
from transom.services.kvcache.tiers import Zeroing
from transom.transceiver.incoming import IncomingTransfer
from transom.transceiver.link import LinkEvent, Route
from transom.transceiver.plan import Plan, Side
from transom.transceiver.spans import Span


class Reception:
    """One attempt to fill the `missing` blocks of a lease with the KV of a sequence of `tokens` tokens.

    Making one changes nothing. Once started, it lasts until the link lets go of the blocks, even beyond the lease.
    """

    def __init__(
        self,
        engine: Engine,
        sender: WorkerInfo,
        path: KvPath,
        lease: Lease,
        missing: list[list[int]],
        tokens: int,
        now: float,
    ) -> None:
        geometries = geometries_on_link(engine, path.link, not path.lacks_draft)
        self.missing = missing
        self.wanted = missing[: len(geometries)]
        """Of the groups that travel."""
        self.plan = Plan(geometries, sharding_of(sender), engine.sharding, self.wanted, tokens)
        self.asked_at = now
        self.held_blocks = [
            (group, lease.tables[group].at(position))
            for group, positions in enumerate(self.wanted)
            for position in positions
        ]
        """The group and block of all that the peer may write to. Each has a reference, so that nobody else gets it."""
        route = Route(sender.address, engine.next_transfer_id())
        destinations = _destinations(self.plan, lease, sender)
        self.transfer = IncomingTransfer(route, destinations, engine.config.transfer_timeout_seconds, now)


R = TypeVar("R", bound=Reception)


class Receptions(Generic[R]):
    """A role's open receptions. `on_change` hears of each after every event of its transfer."""

    def __init__(self, engine: Engine, on_change: Callable[[R, float], None]) -> None:
        self.by_route: dict[Route, R] = {}
        self._engine = engine
        self._on_change = on_change

    def start(self, reception: R, request: TransferRequest) -> None:
        """No step and no copy may touch its blocks any more: see `Engine.fence`."""
        for group, block in reception.held_blocks:
            self._engine.cache.arena.add_ref(group, block)
        self.by_route[reception.transfer.route] = reception
        self._engine.link_actions += reception.transfer.start(request)

    def on_link_event(self, event: LinkEvent, now: float) -> bool:
        """Returns whether the event concerned one of them."""
        receptions = concerned_by(event, self.by_route)
        for reception in receptions:
            self._engine.link_actions += reception.transfer.on_event(event, now)
            self._on_change(reception, now)
            if reception.transfer.closed:
                self._close(reception)
        return bool(receptions)

    def on_tick(self, now: float) -> None:
        for reception in self.by_route.values():
            self._engine.link_actions += reception.transfer.on_tick(now)

    def _close(self, reception: R) -> None:
        del self.by_route[reception.transfer.route]
        for group, block in reception.held_blocks:
            self._engine.cache.arena.drop_ref(group, block)


def zero_draft_blocks(engine: Engine, lease: Lease, missing: list[list[int]]) -> None:
    """For a drafter's blocks that the sender does not fill. The next step zeroes them before anything reads them."""
    cache = engine.cache
    for group in range(len(cache.layout.target_groups), len(missing)):
        blocks = map(lease.tables[group].at, missing[group])
        cache.tiers.moves.append(Zeroing([page for block in blocks for page in cache.arena.pages_of[block]]))


def _destinations(plan: Plan, lease: Lease, sender: WorkerInfo) -> tuple[Span, ...]:
    """Where in the pool the slices are to land."""
    side = Side(is_sender=False, peer_addresses=(sender.address, *sender.other_ranks))
    spans = []
    for group, stretches in enumerate(plan.stretches):
        if len(stretches):
            spans += spans_in(lease.tables[group], plan, side, group, range(len(stretches)))
    return tuple(spans)
