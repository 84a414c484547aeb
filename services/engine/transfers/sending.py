"""The sending end of a transfer, as a role sees it: blocks go out as they are written, and are kept until they have."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from math import inf
from typing import Generic, TypeVar

from transom.proto.transfer import KvRequest
from transom.services.engine.engine import Engine
from transom.services.engine.transfers.shapes import (
    concerned_by,
    geometries_on_link,
    groups_on_link,
    sharding_of,
    spans_in,
)
from transom.services.kvcache.block_table import BlockTable
from transom.transceiver.link import LinkEvent, PagesEnded, Route
from transom.transceiver.outgoing import OutgoingTransfer
from transom.transceiver.plan import Plan, Side
from transom.transceiver.spans import Span


@dataclass
class _Shipment:
    """The blocks of one group that one stage has sent at one time.

    Each has a reference until all of their slices have ended, so it outlives its window and its sequence.
    """

    group: int
    blocks: list[int]
    unended: set[int]
    size_bytes: int


class Delivery:
    """The answer to one request that has passed `shape_fault`: the wanted blocks of a sequence of `tokens` tokens.

    Making one changes nothing. Once it is added to `Deliveries`, the link's events reach it.
    """

    def __init__(self, engine: Engine, route: Route, request: KvRequest, tokens: int, now: float) -> None:
        self.request = request
        self.tokens = tokens
        self.wanted = [request.windows[group.label].positions for group in groups_on_link(engine, request.has_draft)]
        """For each group that travels, the positions of the receiver's blocks."""
        geometries = geometries_on_link(engine, request.link_dtype, request.has_draft)
        self.plan = Plan(geometries, engine.sharding, sharding_of(request), self.wanted, tokens)
        timeout_seconds = engine.config.transfer_timeout_seconds
        self.transfer = OutgoingTransfer(route, self.plan.slice_count, request.message_bytes, timeout_seconds, now)
        self._engine = engine
        self._side = Side(is_sender=True, peer_addresses=(route.peer, *request.other_ranks))
        self._stages = range(engine.sharding.degrees.pipeline)
        self._unsent = [self.plan.stretches_of_stage(stage) for stage in self._stages]
        self._in_flight: list[_Shipment] = []

    @property
    def is_all_sent(self) -> bool:
        return not any(chain.from_iterable(self._unsent))

    @property
    def held_blocks(self) -> list[tuple[int, int]]:
        """The group and block of each of its references."""
        return [(shipment.group, block) for shipment in self._in_flight for block in shipment.blocks]

    @property
    def bytes_in_flight(self) -> int:
        return sum(shipment.size_bytes for shipment in self._in_flight)

    def last_length_with_wanted_blocks(self) -> int | None:
        """The greatest length of the sequence at which no wanted block has left its window yet, if one ever does."""
        layout = self._engine.layout
        block_size = layout.tokens_per_block
        lengths = []
        for group, positions in zip(layout.groups, self.wanted, strict=False):
            if positions and group.spec.can_rewind:
                first_own_block = positions[0] * self.request.tokens_per_block // block_size
                its_last_token = (first_own_block + 1) * block_size - 1
                lengths.append(group.spec.last_live_length(its_last_token))
        return min((length for length in lengths if length is not None), default=None)

    def send_written(
        self,
        tables: Sequence[BlockTable],
        written_tokens: int,
        now: float,
        stages: Iterable[int] | None = None,
        most_bytes: float = inf,
    ) -> bool:
        """Send the unsent slices whose blocks are complete, of all stages or some. Returns whether there were any.

        It stops soon after `most_bytes`.
        """
        if written_tokens < self.tokens:  # Only the last block is sent partial.
            written_tokens -= written_tokens % self._engine.layout.tokens_per_block
        spans: list[Span] = []
        for stage in self._stages if stages is None else stages:
            for group, unsent in enumerate(self._unsent[stage]):
                written = range(unsent.start, min(unsent.stop, self.plan.stretches_before(group, written_tokens)))
                if written and most_bytes > 0:
                    stretch_bytes = self.plan.group_bytes[group] / len(self.plan.stretches[group])
                    if len(written) * stretch_bytes > most_bytes:
                        written = written[: 1 + int(most_bytes / stretch_bytes)]
                    self._unsent[stage][group] = unsent[len(written) :]
                    spans += self._ship(tables[group], stage, group, written)
                    most_bytes -= self._in_flight[-1].size_bytes
        if spans:
            self._engine.link_actions += self.transfer.send(tuple(spans), now)
        return bool(spans)

    def abort(self, reason: str) -> None:
        """Give up, unless the transfer is over. The owner must then settle it."""
        self._engine.link_actions += self.transfer.abort(reason)

    def on_event(self, event: LinkEvent, now: float) -> None:
        if isinstance(event, PagesEnded):
            self._release_sent_blocks(event)
        self._engine.link_actions += self.transfer.on_event(event, now)

    def _ship(self, table: BlockTable, stage: int, group: int, stretches: range) -> list[Span]:
        positions = self.plan.positions(self._side, group, stretches)
        blocks = [table.at(position) for position in positions.tolist()]
        for block in blocks:
            self._engine.cache.arena.add_ref(group, block)
        spans = spans_in(table, self.plan, self._side, group, stretches, stage)
        numbers = set(chain.from_iterable(span.numbers for span in spans))
        self._in_flight.append(_Shipment(group, blocks, numbers, sum(span.size_bytes for span in spans)))
        return spans

    def _release_sent_blocks(self, event: PagesEnded) -> None:
        for shipment in self._in_flight:
            shipment.unended.difference_update(event.numbers)
            if not shipment.unended:
                for block in shipment.blocks:
                    self._engine.cache.arena.drop_ref(shipment.group, block)
        self._in_flight = [shipment for shipment in self._in_flight if shipment.unended]


D = TypeVar("D", bound=Delivery)


class Deliveries(Generic[D]):
    """A role's open deliveries. `on_change` hears of each after anything that may have changed its transfer."""

    def __init__(self, engine: Engine, on_change: Callable[[D, float], None]) -> None:
        self.by_route: dict[Route, D] = {}
        self._engine = engine
        self._on_change = on_change

    def add(self, delivery: D) -> None:
        self.by_route[delivery.transfer.route] = delivery

    def abort(self, delivery: D, reason: str, now: float) -> None:
        if delivery.transfer.route in self.by_route:
            delivery.abort(reason)
            self._settle(delivery, now)

    def refuse(self, delivery: D, reason: str, now: float) -> None:
        self._engine.link_actions += delivery.transfer.refuse(reason)
        self._settle(delivery, now)

    def on_link_event(self, event: LinkEvent, now: float) -> bool:
        """Returns whether the event concerned one of them."""
        if isinstance(event, PagesEnded):
            # Transfers with one peer share a connection, so those that queue behind this one are not stuck.
            for route, delivery in self.by_route.items():
                if route.peer == event.route.peer:
                    delivery.transfer.on_peer_progress(now)
        deliveries = concerned_by(event, self.by_route)
        for delivery in deliveries:
            delivery.on_event(event, now)
            self._settle(delivery, now)
        return bool(deliveries)

    def on_tick(self, now: float) -> None:
        for delivery in self.by_route.values():
            self._engine.link_actions += delivery.transfer.on_tick(now)

    def _settle(self, delivery: D, now: float) -> None:
        if delivery.transfer.closed:
            self.by_route.pop(delivery.transfer.route, None)
        self._on_change(delivery, now)
