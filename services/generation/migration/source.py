"""The source's side of a migration: it answers StreamRequests for the streams that it has offered."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial
from math import inf

from transom.proto.migration import MovedOut
from transom.proto.transfer import Refuse, StreamCommit, StreamRequest
from transom.services.engine.engine import Engine
from transom.services.engine.sequence import Sequence
from transom.services.engine.transfers.sending import Deliveries, Delivery
from transom.services.engine.transfers.validation import plan_fault
from transom.services.generation.migration.offers import Offers
from transom.services.generation.migration.pacing import Pacing
from transom.services.generation.migration.validation import request_fault, tokens_with_kv
from transom.services.generation.stream import Stream
from transom.services.kvcache.lease import Lease
from transom.transceiver.link import LinkEvent, MessageReceived, PagesEnded, Route, SendMessage

log = logging.getLogger(__name__)

# A stream waits for its last blocks to arrive for this share of the transfer timeout, and then goes on here.
LONGEST_HOLD_SHARE = 1 / 4
_LEFT_BATCH = "the stream has ended, or was preempted"


class Departure(Delivery):
    """The bulk or the handover of a stream."""

    request: StreamRequest

    def __init__(
        self, engine: Engine, route: Route, request: StreamRequest, stream: Stream, pacing: Pacing, now: float
    ) -> None:
        super().__init__(engine, route, request, tokens_with_kv(request), now)
        self.stream = stream
        self.lease = stream.sequence.allocated
        self.length = len(stream.sequence.tokens)
        self.grew_at = now
        """When the stream reached that length."""
        self._pacing = pacing

    @property
    def is_decoding(self) -> bool:
        """Whether the stream still has the blocks that it had when it was asked for."""
        return self.stream.sequence.lease is self.lease

    @property
    def is_at_handover(self) -> bool:
        return len(self.stream.sequence.tokens) == self.request.handover_length

    def lacks_blocks(self) -> bool:
        """Whether a wanted block has left its window already."""
        block_size = self.plan.sender.tokens_per_block
        return any(
            len(stretches) and stretches[0] // block_size < table.first
            for stretches, table in zip(self.plan.stretches, self.lease.tables, strict=False)
        )

    def report(self, now: float) -> StreamCommit:
        request, sequence = self.request, self.stream.sequence
        proposal = 0 if request.handover_length else self._pacing.propose(self.stream, request, now)
        return StreamCommit(
            reused_tokens=sequence.reused_tokens or 0,
            tokens=sequence.tokens[request.known_length :].tobytes(),
            handover_length=proposal,
        )

    def on_event(self, event: LinkEvent, now: float) -> None:
        """The end of any send may bring the commit, which must say how things stand at that moment."""
        if not self.is_decoding:
            self.abort(_LEFT_BATCH)
        elif isinstance(event, PagesEnded) and self.is_all_sent:
            self.transfer.commit = self.report(now)
        super().on_event(event, now)


class MigrationSource:
    def __init__(self, engine: Engine, offers: Offers, end: Callable[[Stream], None]) -> None:
        """`end` stops a stream without a word to its outlet."""
        self._engine = engine
        self._offers = offers
        self._end = end
        self._pacing = Pacing(engine)
        self.departures: Deliveries[Departure] = Deliveries(engine, self._settle)
        self._handovers: dict[Sequence, Departure] = {}
        self._spent_bytes: Counter[bytes] = Counter()
        """By target: what was still in flight after the last step, and what has been sent since."""
        self._fenced: list[Lease] = []
        """Nothing of these is sent until the copies into their blocks are made. One can be here twice."""

    def after_step(self, now: float) -> None:
        if self.departures.by_route:
            self._spent_bytes.clear()
            for route, departure in self.departures.by_route.items():
                self._spent_bytes[route.peer] += departure.bytes_in_flight
            self._send(now)

    def on_link_event(self, event: LinkEvent, now: float) -> bool:
        if self.departures.on_link_event(event, now):
            return True
        if isinstance(event, MessageReceived) and isinstance(event.message, StreamRequest):
            self._on_request(event.route, event.message, now)
            return True
        return False

    def on_tick(self, now: float) -> None:
        self.departures.on_tick(now)
        timeout_seconds = self._engine.config.transfer_timeout_seconds
        for handover in list(self._handovers.values()):
            # Before its length, a stream may be in a long step. But the windows that it keeps may also fill the pool.
            limit = timeout_seconds * LONGEST_HOLD_SHARE if handover.is_at_handover else timeout_seconds
            if not handover.is_decoding:
                self.departures.abort(handover, _LEFT_BATCH, now)
            elif now - handover.grew_at >= limit:
                self.departures.abort(handover, f"the stream stood still for {limit:g} s", now)

    def _on_request(self, route: Route, request: StreamRequest, now: float) -> None:
        stream = self._offers.find(request.ticket)
        if stream is None or not stream.has_its_kv:
            fault: str | None = _LEFT_BATCH
        elif stream.sequence in self._handovers:
            fault = "the stream is being handed over already"
        else:
            fault = request_fault(self._engine, request, stream) or self._try_to_begin(route, request, stream, now)
            if fault and request.handover_length:
                stream.late_handovers += 1
        if fault:
            log.debug("refused to send a stream: %s", fault, extra={"request_id": request.request_id})
            self._engine.link_actions.append(SendMessage(route, Refuse(reason=fault)))

    def _try_to_begin(self, route: Route, request: StreamRequest, stream: Stream, now: float) -> str | None:
        """Returns why it cannot, if it cannot."""
        departure = Departure(self._engine, route, request, stream, self._pacing, now)
        if not request.handover_length and not departure.plan.slice_count:
            self._engine.link_actions.append(SendMessage(route, departure.report(now)))
            self._pacing.book(stream, request, now)
            return None
        if departure.lacks_blocks():
            return "a block that is asked for has left its window"
        fault = plan_fault(departure.plan)
        if fault:
            return fault

        self.departures.add(departure)
        if request.handover_length:
            self._handovers[stream.sequence] = departure
            self._engine.scheduler.stop_at(stream.sequence, request.handover_length)
            departure.lease.keep_windows_of(departure.last_length_with_wanted_blocks())
        self._send(now)
        return None

    def _send(self, now: float) -> None:
        """Send all of the streams that stand still, and of the others what this step has left: handovers first."""
        departures = self.departures.by_route.values()
        unsent = [each for each in departures if each.transfer.error is None and not each.is_all_sent]
        unsent.sort(key=lambda each: (not each.is_at_handover, not each.request.handover_length))
        for departure in unsent:
            if not departure.is_decoding:
                self.departures.abort(departure, _LEFT_BATCH, now)
                continue
            target = departure.transfer.route.peer
            room_bytes = self._pacing.bytes_per_step - self._spent_bytes[target]
            bytes_before = departure.bytes_in_flight
            self._send_written_blocks(departure, inf if departure.is_at_handover else room_bytes, now)
            self._spent_bytes[target] += departure.bytes_in_flight - bytes_before

    def _send_written_blocks(self, departure: Departure, most_bytes: float, now: float) -> None:
        length = len(departure.stream.sequence.tokens)
        if length > departure.length:
            departure.length = length
            departure.grew_at = now
        lease = departure.lease
        if lease.has_swapped_blocks:
            lease.has_swapped_blocks = False
            self._fenced.append(lease)
            self._engine.fence(partial(self._on_blocks_filled, lease))
        if most_bytes > 0 and lease not in self._fenced:
            departure.send_written(lease.tables, length - 1, now, most_bytes=most_bytes)

    def _on_blocks_filled(self, lease: Lease, now: float) -> None:
        self._fenced.remove(lease)
        self._send(now)

    def _settle(self, departure: Departure, now: float) -> None:
        """Act on the state that the transfer is now in."""
        transfer = departure.transfer
        if transfer.committed:
            size_bytes = sum(departure.plan.group_bytes)
            self._engine.stats.migrated_bytes += size_bytes
            self._pacing.on_sent(size_bytes, transfer.sending_seconds)
            if not departure.request.handover_length:
                self._pacing.book(departure.stream, departure.request, now)
        is_over = transfer.committed or transfer.error is not None
        sequence = departure.stream.sequence
        if not is_over or self._handovers.get(sequence) is not departure:
            return

        del self._handovers[sequence]
        departure.lease.keep_windows_of(None)
        if transfer.committed and departure.is_at_handover:
            self._give_up(departure.stream)
        elif departure.is_decoding:
            self._engine.scheduler.stop_at(sequence, sequence.final_length)
            # If the kept windows have filled the pool, no step can run until they are freed.
            self._engine.scheduler.advance(sequence, len(sequence.tokens) - 1)
            log.info("a stream stays here: %s", transfer.error, extra={"request_id": departure.request.request_id})

    def _give_up(self, stream: Stream) -> None:
        length = len(stream.sequence.tokens)
        self._end(stream)
        self._engine.stats.migrations_out += 1
        log.info("handed a stream over at %d tokens", length, extra={"request_id": stream.request.request_id})
        stream.emit(MovedOut(end_length=length))
