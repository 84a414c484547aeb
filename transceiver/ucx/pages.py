"""Sends slices from the pool and receives them into it.

Each side decides by itself how a message touches its pool: in place if its memory and the transport allow that, and
otherwise through a staging buffer. While one buffer travels, the next is packed or unpacked. Between two pools in one
host's memory, an offer takes the place of messages: see `direct_reads`.

A side whose pool is not of the link's type always uses a staging buffer, and converts as it packs or unpacks. That
takes one message at a time, so UCX gets its turns and heartbeats are answered in between.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from transom.proto.transfer import LinkMessage, ReadOffer, ReadReply
from transom.transceiver.link import Drained, LinkEvent, PagesEnded, Route
from transom.transceiver.spans import Expected, Span
from transom.transceiver.ucx import framing
from transom.transceiver.ucx.direct_reads import MOST_OFFERED_BYTES, Offers
from transom.transceiver.ucx.driver import Driver, OnEnd, ignore_end
from transom.transceiver.ucx.endpoints import Endpoints
from transom.transceiver.ucx.memory import Memory, Packer
from transom.transceiver.ucx.staging import Direction, Release, StagingBuffers
from transom.transceiver.ucx.ucp import Arrival


@dataclass
class _Reception:
    """What this rank is receiving of one transfer."""

    route: Route
    expected: Expected
    in_flight: int = 0
    stopping: bool = False


class PageExchange:
    """Moves the slices of one rank's pool, and keeps track of which are still being touched."""

    def __init__(
        self,
        memory: Memory,
        driver: Driver,
        endpoints: Endpoints,
        staging: StagingBuffers,
        offers: Offers,
        send_message: Callable[[Route, LinkMessage, OnEnd], None],
        converter: Packer | None = None,
    ) -> None:
        self._memory = memory
        self._converter = converter
        self._buffer_bytes = len(memory.buffers[0])
        self._driver = driver
        self._endpoints = endpoints
        self._staging = staging
        self._offers = offers
        self._send_message = send_message
        self._receptions: dict[int, _Reception] = {}
        # Numbers of slices, by transfer and error, so that one event reports many.
        self._ended: defaultdict[tuple[Route, str | None], list[int]] = defaultdict(list)

    def send(self, route: Route, span: Span, message_bytes: int) -> None:
        peer = span.peer or route.peer
        # A peer that cannot pack does not know offers either.
        may_offer = message_bytes > 0 and not self._offers.has_declined(peer) and self._endpoints.is_on_this_host(peer)
        if span.conversion or not may_offer:
            self._send_messages(route, span, message_bytes)
            return
        for part in span.messages(MOST_OFFERED_BYTES):
            send_instead = partial(self._send_messages, route, part, message_bytes)
            offer = self._memory.offer(part)
            if offer is None:
                send_instead()
            else:
                self._offer(route, part, offer, send_instead)

    def expect(self, route: Route, spans: Iterable[Span]) -> None:
        self._receptions[route.transfer_id] = _Reception(route, Expected(spans))

    def stop_expecting(self, route: Route) -> None:
        reception = self._receptions[route.transfer_id]
        reception.expected.clear()
        reception.stopping = True

    def accept(self, arrival: Arrival, transfer_id: int, number: int) -> None:
        """Receive a message that has announced itself. One that is late, unknown or repeated is dropped."""
        reception = self._receptions.get(transfer_id)
        claim = reception.expected.claim(number, arrival.length, self._buffer_bytes) if reception else None
        if reception is None or claim is None:
            self._driver.discard(arrival)
            return
        reception.in_flight += 1
        on_end = partial(self._end_receive, reception, claim.span)
        if claim.fault:
            self._reject(arrival, on_end, claim.fault)
            return
        place = self._in_place(reception.route, claim.span)
        if place is None:
            receive = partial(self._receive_staged, reception.route, arrival, claim.span, on_end)
            self._staging.ask(reception.route.peer, Direction.RECEIVE, receive, partial(self._reject, arrival, on_end))
        else:
            self._driver.receive(arrival, place, self._watched(reception.route, claim.span, on_end))

    def on_message(self, route: Route, message: LinkMessage) -> None:
        """Take an offer or its reply. The route's peer is the rank that sent it."""
        if isinstance(message, ReadOffer):
            can_read = self._can_read(route, message)
            if can_read:
                self._read(route.transfer_id, message)
            reply = ReadReply(first_number=message.first_number, is_declined=not can_read)
            self._send_message(route, reply, ignore_end)
        elif message.is_declined:
            self._offers.decline(route, message.first_number)
        else:
            self._offers.end(route, message.first_number, error=None)

    def report_ended(self, report: Callable[[LinkEvent], None]) -> None:
        """Report the slices that have ended since the last call, and then the transfers that have drained."""
        for (route, error), numbers in self._ended.items():
            report(PagesEnded(route, tuple(numbers), error))
        self._ended.clear()
        for transfer_id, reception in list(self._receptions.items()):
            if reception.stopping and not reception.in_flight:
                del self._receptions[transfer_id]
                report(Drained(reception.route))

    def _offer(self, route: Route, span: Span, offer: ReadOffer, send_instead: Callable[[], None]) -> None:
        route_to_rank = Route(span.peer or route.peer, route.transfer_id)

        def on_offer_sent(error: str | None) -> None:
            if error is not None:
                self._offers.end(route_to_rank, offer.first_number, error)

        def on_end(error: str | None) -> None:
            self._watched(route, span, partial(self._end_send, route, span))(error)

        self._offers.add(route_to_rank, offer.first_number, on_end, send_instead)
        self._send_message(route_to_rank, offer, on_offer_sent)

    def _can_read(self, route: Route, offer: ReadOffer) -> bool:
        reception = self._receptions.get(route.transfer_id)
        if reception is not None and reception.expected.needs_conversion:
            return False
        return self._endpoints.is_on_this_host(route.peer) and self._memory.can_read(offer)

    def _read(self, transfer_id: int, offer: ReadOffer) -> None:
        reception = self._receptions.get(transfer_id)
        if reception is None:
            return
        claim = reception.expected.claim(offer.first_number, offer.size_bytes, MOST_OFFERED_BYTES)
        if claim is None:
            return
        fault = claim.fault
        # A side with a drafter has smaller pages, and so more pieces to a slice.
        if claim.span.slice_bytes % offer.slice_bytes:
            fault = f"an offer has slices of {offer.slice_bytes} bytes, not {claim.span.slice_bytes} or a part of that"
        reception.in_flight += 1
        on_end = self._watched(reception.route, claim.span, partial(self._end_receive, reception, claim.span))
        on_end(fault or self._memory.read(offer, claim.span))

    def _send_messages(self, route: Route, span: Span, message_bytes: int) -> None:
        for message in span.messages(min(message_bytes, self._buffer_bytes)):
            on_end = partial(self._end_send, route, message)
            place = self._in_place(route, message)
            if place is None:
                self._staging.ask(route.peer, Direction.SEND, partial(self._pack, route, message, on_end), on_end)
            else:
                self._post(route, message, place, on_end)

    def _in_place(self, route: Route, message: Span) -> Any | None:
        """The message's own bytes in the pool, if it needs no staging buffer."""
        if message.conversion:
            return None
        run = self._memory.as_run(message)
        # UCX's direct copies and RDMA need a contiguous buffer. With pieces it would give them up.
        if run is None and self._endpoints.is_over_tcp(message.peer or route.peer):
            return self._memory.as_pieces(message)
        return run

    def _post(self, route: Route, message: Span, buffer: Any, on_end: OnEnd) -> None:
        tag = framing.page_tag(route.transfer_id, message.numbers[0])
        self._endpoints.send(message.peer or route.peer, buffer, tag, self._watched(route, message, on_end))

    def _pack(self, route: Route, message: Span, on_end: OnEnd, buffer: Any, release: Release) -> None:
        def on_sent(error: str | None) -> None:
            release()
            on_end(error)

        staged = buffer[: message.size_bytes]
        self._packer_of(message).gather(message, staged)
        self._post(route, message, staged, on_sent)

    def _receive_staged(
        self, route: Route, arrival: Arrival, message: Span, on_end: OnEnd, buffer: Any, release: Release
    ) -> None:
        staged = buffer[: message.size_bytes]

        def on_received(error: str | None) -> None:
            if error is None:
                self._packer_of(message).scatter(staged, message)
            release()
            on_end(error)

        self._driver.receive(arrival, staged, self._watched(route, message, on_received))

    def _packer_of(self, message: Span) -> Packer:
        if message.conversion is None:
            return self._memory
        assert self._converter is not None
        return self._converter

    def _watched(self, route: Route, message: Span, on_end: OnEnd) -> OnEnd:
        """A worker's transport is that between the first ranks."""
        return on_end if message.peer else self._endpoints.watch_transport(route.peer, message.size_bytes, on_end)

    def _reject(self, arrival: Arrival, on_end: OnEnd, reason: str) -> None:
        self._driver.discard(arrival)
        on_end(reason)

    def _end_send(self, route: Route, message: Span, error: str | None) -> None:
        self._ended[route, error] += message.numbers

    def _end_receive(self, reception: _Reception, message: Span, error: str | None) -> None:
        reception.in_flight -= 1
        self._ended[reception.route, error] += message.numbers
