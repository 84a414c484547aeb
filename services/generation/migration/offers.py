"""Which streams a generation worker offers to routers: all when it leaves, and some when its pool is full."""

from collections.abc import Mapping

import numpy as np

from transom.proto.migration import MoveCause, MoveOffer, StreamPath
from transom.services.engine.engine import Engine
from transom.services.engine.scheduling.fairness import first_to_lose_blocks
from transom.services.engine.sequence import Sequence
from transom.services.generation.stream import Stream

# The pool counts as full if its streams would exhaust it within this many tokens, which leaves time for a move.
HORIZON_TOKENS = 64
# But not while more than this share is available, or a stream might be offered again as soon as it has arrived.
AMPLE_SHARE = 1 / 4
STEPS_BETWEEN_LOOKS = 8
# An offer takes a while to bring relief, and one that no router has taken is then made again.
STEPS_AFTER_OFFER = 32


class Offers:
    def __init__(self, engine: Engine, streams: Mapping[Sequence, Stream]) -> None:
        """`streams` is a live view of all the worker's streams."""
        self._engine = engine
        self._streams = streams
        self._standing_cause: MoveCause | None = None
        self._due: dict[Sequence, MoveCause] = {}
        """Those that are offered as soon as they decode."""
        self._by_ticket: dict[int, Stream] = {}
        self._steps_until_look = STEPS_BETWEEN_LOOKS
        self._growth_pages = engine.layout.growth_pages

    def offer(self, stream: Stream, cause: MoveCause) -> None:
        if stream.request.can_move and stream.sequence in self._streams:
            self._due[stream.sequence] = cause
            stream.is_asked_to_move |= cause == "asked"

    def offer_all(self, cause: MoveCause) -> None:
        """Also those that arrive later, until `stop_offering`."""
        self._standing_cause = cause
        for stream in self._streams.values():
            self.offer(stream, cause)

    def stop_offering(self) -> None:
        self._due = {sequence: cause for sequence, cause in self._due.items() if cause != self._standing_cause}
        self._standing_cause = None

    def find(self, ticket: int) -> Stream | None:
        return self._by_ticket.get(ticket)

    def on_submitted(self, stream: Stream) -> None:
        if self._standing_cause is not None:
            self.offer(stream, self._standing_cause)

    def forget(self, stream: Stream) -> None:
        self._due.pop(stream.sequence, None)
        if stream.ticket is not None:
            del self._by_ticket[stream.ticket]

    def after_step(self) -> None:
        self._steps_until_look -= 1
        if not self._steps_until_look:
            self._steps_until_look = STEPS_AFTER_OFFER if self._relieve_pool() else STEPS_BETWEEN_LOOKS
        for sequence in list(self._due):
            # An outlet may have just ended it.
            if sequence in self._due and self._is_decoding(sequence):
                self._make_offer(self._streams[sequence], self._due.pop(sequence))

    def _is_decoding(self, sequence: Sequence) -> bool:
        return self._streams[sequence].has_its_kv and not sequence.is_on_trial

    def _make_offer(self, stream: Stream, cause: MoveCause) -> None:
        if stream.ticket is None:
            stream.ticket = self._engine.next_transfer_id()
            self._by_ticket[stream.ticket] = stream
        size_bytes = stream.sequence.allocated.pages * self._engine.page_bytes
        path = StreamPath.of(stream.kv_path)
        stream.emit(MoveOffer(ticket=stream.ticket, cause=cause, path=path, size_bytes=size_bytes))

    def _relieve_pool(self) -> bool:
        """Offer the streams that would soon be preempted. Returns whether there are any."""
        arena = self._engine.cache.arena
        if self._standing_cause is not None or arena.available_pages > arena.page_count * AMPLE_SHARE:
            return False
        decoding = self._engine.scheduler.decoding
        tokens_left = np.where(decoding.tenancies > 0, decoding.final_lengths - 1 - decoding.allocated, 0)
        blocks = -(-tokens_left.clip(0, HORIZON_TOKENS) // self._engine.layout.tokens_per_block)
        pages_short = int(blocks.sum()) * self._growth_pages - arena.available_pages
        if pages_short <= 0:
            return False

        streams = [sequence for sequence in self._engine.scheduler.running if sequence in self._streams]
        # The oldest is never chosen. Passing over the others one by one would take quadratic time if none can move.
        candidates = streams[:1] + [each for each in streams[1:] if self._streams[each].request.can_move]
        has_offered = False
        while pages_short > 0 and (victim := first_to_lose_blocks(candidates)):
            candidates.remove(victim)
            if victim.slot is not None:
                # An offer replaces the last, and a router is choosier about the target of a full pool's stream.
                self._due.setdefault(victim, "asked" if self._streams[victim].is_asked_to_move else "full-pool")
                pages_short -= victim.allocated.pages + int(blocks[victim.slot]) * self._growth_pages
                has_offered = True
        return has_offered
