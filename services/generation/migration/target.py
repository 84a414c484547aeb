"""The target's side of a migration: it gets a stream's KV and tokens from the source, and then runs the stream.

The stream is admitted like one that a context worker prefills, and is RECEIVING throughout. Its lease then follows
the source's stream to the length of the handover.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from transom.proto.generate import Failure
from transom.proto.migration import MovedIn, MoveSource, migration_fault
from transom.proto.precision import KvPath
from transom.proto.tokens import token_buffer, token_outside
from transom.proto.transfer import StreamCommit, StreamRequest
from transom.services.engine.engine import Engine
from transom.services.engine.sequence import RemotePrefill, Sequence, State
from transom.services.engine.transfers.receiving import Reception, Receptions, zero_draft_blocks
from transom.services.engine.transfers.requests import keys_on_link, kv_request
from transom.services.engine.transfers.shapes import sharding_fault
from transom.services.generation.stream import Stream
from transom.services.kvcache.keys import prompt_keys
from transom.transceiver.incoming import IncomingTransfer

log = logging.getLogger(__name__)

MOST_HANDOVERS = 5
# A stream that has no blocks after this share of the transfer timeout is better off elsewhere, or where it is.
LONGEST_WAIT_SHARE = 1 / 10


@dataclass
class Arrival:
    """A stream on its way here."""

    stream: Stream
    source: MoveSource
    filled: list[set[int]] = field(default_factory=list)
    """For each group, the positions of the blocks that have their KV."""
    handovers: int = 0
    followed_length: int = 0
    """The length for which its lease has the blocks. Those that are live only at a shorter one are gone."""
    transfer: IncomingTransfer | None = None

    @property
    def link_path(self) -> KvPath:
        """However the stream got its KV, that now goes from pool to pool as it is."""
        path = self.stream.kv_path
        return KvPath.local(path.receiver)._replace(lacks_draft=path.lacks_draft)


class StreamReception(Reception):
    """The bulk of a stream, or its handover if that has a length."""

    def __init__(
        self, engine: Engine, arrival: Arrival, missing: list[list[int]], handover_length: int, now: float
    ) -> None:
        sequence = arrival.stream.sequence
        tokens = (handover_length or len(sequence.tokens)) - 1
        super().__init__(engine, arrival.source.worker, arrival.link_path, sequence.allocated, missing, tokens, now)
        self.arrival = arrival
        self.handover_length = handover_length


class MigrationTarget:
    def __init__(self, engine: Engine, fail: Callable[[Stream, Failure], None]) -> None:
        self._engine = engine
        self._fail = fail
        self.receptions: Receptions[StreamReception] = Receptions(engine, self._settle)
        self._arrivals: dict[Sequence, Arrival] = {}

    def prepare(self, stream: Stream, source: MoveSource) -> None:
        """Have a new stream admitted to receive."""
        info, layout = self._engine.info, self._engine.layout
        sequence = stream.sequence
        self._arrivals[sequence] = Arrival(stream, source)
        stream.kv_path = source.path.on(info, source.worker)
        sequence.keys = prompt_keys(stream.prompt, info.scope(stream.kv_path), info.tokens_per_block, info.looks_ahead)

        # With the block of its newest token, which no cache can have. So it always has something to wait for.
        length = len(sequence.tokens)
        end = layout.blocks_for(length)
        blocks = [
            range(live.start if group.spec.can_rewind else end - 1, end)
            for group, live in zip(layout.groups, layout.live_blocks(length - 1), strict=True)
        ]
        sequence.remote_prefill = RemotePrefill(lambda uncached, received: True, blocks)

    def has(self, sequence: Sequence) -> bool:
        return sequence in self._arrivals

    def on_blocks_quiet(self, sequence: Sequence, missing: list[list[int]], now: float) -> None:
        arrival = self._arrivals[sequence]
        fault = self._source_fault(arrival)
        if fault:
            self._give_up(arrival, fault)
            return
        assert sequence.remote_prefill is not None
        allocated = sequence.remote_prefill.blocks
        arrival.filled = [set(blocks).difference(lacking) for blocks, lacking in zip(allocated, missing, strict=True)]
        self._ask_for_bulk(arrival, now)

    def cancel(self, stream: Stream) -> None:
        arrival = self._arrivals.pop(stream.sequence, None)
        if arrival is not None and arrival.transfer is not None:
            self._engine.link_actions += arrival.transfer.cancel("the request ended")

    def on_tick(self, now: float) -> None:
        self.receptions.on_tick(now)
        limit = self._engine.config.transfer_timeout_seconds * LONGEST_WAIT_SHARE
        for sequence, arrival in list(self._arrivals.items()):
            if sequence.state is State.WAITING and now - arrival.stream.arrived_at >= limit:
                self._give_up(arrival, "this worker has no room for it")

    def _source_fault(self, arrival: Arrival) -> str | None:
        engine = self._engine
        source, path = arrival.source.worker, arrival.stream.kv_path
        if path.receiver != engine.info.kv_cache_dtype:
            return f"its KV is {path.receiver}, not {engine.info.kv_cache_dtype}"
        return migration_fault(source, engine.info) or sharding_fault(engine, source, not path.lacks_draft)

    # Asking

    def _ask_for_bulk(self, arrival: Arrival, now: float) -> None:
        layout = self._engine.layout
        whole_blocks = range((len(arrival.stream.sequence.tokens) - 1) // layout.tokens_per_block)
        blocks = [whole_blocks if group.spec.keeps_all else range(0) for group in layout.groups]
        self._ask(arrival, blocks, handover_length=0, now=now)

    def _prepare_handover(self, arrival: Arrival, proposed_length: int) -> None:
        sequence = arrival.stream.sequence
        length = max(proposed_length, arrival.followed_length)
        if not len(sequence.tokens) < length < sequence.final_length or arrival.handovers == MOST_HANDOVERS:
            self._give_up(arrival, "it is about to end, or runs ahead of the link")
        elif not self._engine.cache.follow(sequence.allocated, length - 1):
            self._give_up(arrival, "this worker has no room for it")
        else:
            arrival.handovers += 1
            self._engine.due_sequences.add(sequence)
            arrival.followed_length = length
            self._engine.fence(partial(self._ask_for_handover, arrival, length))

    def _ask_for_handover(self, arrival: Arrival, length: int, now: float) -> None:
        if self.has(arrival.stream.sequence):
            self._ask(arrival, self._engine.layout.live_blocks(length - 1), length, now)

    def _ask(self, arrival: Arrival, blocks: list[range], handover_length: int, now: float) -> None:
        engine = self._engine
        stream = arrival.stream
        missing = [
            [position for position in positions if position not in filled]
            for positions, filled in zip(blocks, arrival.filled, strict=True)
        ]
        reception = StreamReception(engine, arrival, missing, handover_length, now)
        keys = keys_on_link(engine, stream.prompt, stream.kv_path, stream.sequence.keys)
        known_length = len(keys.tokens)
        request_id = stream.request.request_id
        common = kv_request(
            engine, arrival.source.worker, arrival.link_path, reception.wanted, keys, known_length, request_id
        )
        request = StreamRequest(
            **dict(common.model_copy(update={"scope": stream.kv_path.scope(engine.info.model)})),
            ticket=arrival.source.ticket,
            known_length=known_length,
            known_key=keys.prefix_key(known_length),
            handover_length=handover_length,
        )
        arrival.transfer = reception.transfer
        self.receptions.start(reception, request)

    # Answers

    def _settle(self, reception: StreamReception, now: float) -> None:
        """Act on the state that the transfer is now in."""
        arrival, transfer = reception.arrival, reception.transfer
        if arrival.transfer is not transfer or not self.has(arrival.stream.sequence):
            return
        if transfer.succeeded:
            arrival.transfer = None
            self._on_committed(reception)
        elif transfer.was_refused and reception.handover_length:
            self._ask_for_bulk(arrival, now)
        elif transfer.error is not None:
            self._give_up(arrival, transfer.error)

    def _on_committed(self, reception: StreamReception) -> None:
        arrival, commit = reception.arrival, reception.transfer.commit
        sequence = arrival.stream.sequence
        if not isinstance(commit, StreamCommit):
            self._give_up(arrival, "the source has not sent its tokens")
            return
        tokens = token_buffer(commit.tokens)
        length = len(sequence.tokens) + len(tokens)
        is_known = token_outside(tokens, self._engine.config.vocab_size) is None
        if not is_known or length >= sequence.final_length or reception.handover_length not in (0, length):
            self._give_up(arrival, "the source's tokens do not fit it")
            return

        sequence.tokens.extend(tokens)
        for filled, positions in zip(arrival.filled, reception.wanted, strict=False):
            filled.update(positions)
        if reception.handover_length:
            sequence.reused_tokens = commit.reused_tokens
            self._take_over(arrival, reception.missing)
        else:
            self._prepare_handover(arrival, commit.handover_length)

    def _take_over(self, arrival: Arrival, missing: list[list[int]]) -> None:
        engine = self._engine
        stream, sequence = arrival.stream, arrival.stream.sequence
        length = len(sequence.tokens)
        del self._arrivals[sequence]
        engine.due_sequences.remove(sequence)
        if stream.kv_path.lacks_draft:
            zero_draft_blocks(engine, sequence.allocated, missing)
        if sequence.constraint is not None:
            sequence.constraint.catch_up(sequence.tokens[stream.request.length_so_far :])
        sequence.scheduled_tokens = length - 1
        engine.scheduler.advance(sequence, length - 1)
        stream.has_sampled = True
        engine.stats.migrations_in += 1
        log.info("took a stream over at %d tokens", length, extra={"request_id": stream.request.request_id})
        stream.emit(MovedIn(start_length=length))

    def _give_up(self, arrival: Arrival, reason: str) -> None:
        self._fail(arrival.stream, Failure(reason=f"the stream cannot move here: {reason}"))
