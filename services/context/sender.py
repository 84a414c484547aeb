"""The context worker's role: it prefills a prompt for a peer, and sends each wanted block as soon as it is written.

Sending overlaps the prefill. With three chunks, and a receiver that wants all blocks of the full-attention layers and
the last ones of the windowed layers:

    steps    │ chunk 1 │ chunk 2 │ 3 │
    link               │ full    │ full │ full, window │ Commit

The prompt's last token is left to the receiver, so this role never samples.
"""

import logging
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from transom.proto.capabilities import Capability
from transom.proto.transfer import Commit, Refuse, RequestInfo
from transom.services.context.validation import hash_fault, request_fault
from transom.services.engine.engine import Engine
from transom.services.engine.scheduler import Admission
from transom.services.engine.sequence import Chunk, Sequence
from transom.services.engine.step import Sample
from transom.services.engine.transfers import concerned_by, local_part, slices_of
from transom.services.kvcache.keys import Keys, prompt_keys
from transom.transceiver.link import LinkAction, LinkEvent, MessageReceived, PagesEnded, Part, Route, SendMessage
from transom.transceiver.outgoing import OutgoingTransfer, answer_unknown_transfer
from transom.transceiver.slices import Sharding, Slice

log = logging.getLogger(__name__)


@dataclass
class Prefill:
    """One accepted RequestInfo: the sequence that computes its KV, and the transfer that carries it."""

    request: RequestInfo
    sequence: Sequence
    transfer: OutgoingTransfer
    wanted: list[tuple[int, ...]]
    """For each group, the positions of the receiver's blocks."""
    slices: list[Slice]
    unsent: deque[int]
    """Indices into `slices`, earliest tokens first."""
    asked_at: float
    last_sent_at: float = 0.0
    in_flight: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The group and block of each slice on its way. Each has a reference, so it outlives its window and sequence."""


class KvSender:
    capabilities = (Capability.PREFILL, Capability.PAGED_TRANSFER)

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.prefills: dict[Route, Prefill] = {}
        self._prefill_of: dict[Sequence, Prefill] = {}

    @property
    def open_transfers(self) -> Collection[Route]:
        return self.prefills.keys()

    def on_admitted(self, admission: Admission) -> None:
        """Nothing is sent before the first step, even of a cached prompt."""

    def on_blocks_quiet(self, admission: Admission, now: float) -> None:
        """No peer writes into a sender's blocks."""

    def on_chunk_computed(self, chunk: Chunk, samples: list[Sample], now: float) -> None:
        prefill = self._prefill_of[chunk.sequence]
        # Send first: advancing frees the blocks that have left this worker's windows.
        self._send_written_blocks(prefill, chunk.end, now)
        self._engine.scheduler.advance(chunk.sequence, chunk.end)
        if not prefill.unsent:
            self._engine.finish(chunk.sequence)

    def on_link_event(self, event: LinkEvent, now: float) -> bool:
        prefills = concerned_by(event, self.prefills)
        for prefill in prefills:
            if isinstance(event, PagesEnded):
                self._release_sent_blocks(prefill, event, now)
            self._engine.link_actions += prefill.transfer.on_event(event, now)
            self._settle(prefill, now)
        if prefills:
            return True
        if isinstance(event, MessageReceived) and isinstance(event.message, RequestInfo):
            self._on_request(event.route, event.message, now)
            return True
        return False

    def answer_unknown_transfer(self, event: LinkEvent) -> list[LinkAction]:
        return answer_unknown_transfer(event)

    def on_tick(self, now: float) -> None:
        for prefill in self.prefills.values():
            self._engine.link_actions += prefill.transfer.on_tick(now)

    def _on_request(self, route: Route, request: RequestInfo, now: float) -> None:
        engine = self._engine
        prompt = request.prompt_to_prefill()
        fault = request_fault(engine, request, prompt)
        if fault:
            self._refuse(route, request, fault)
            return

        keys = prompt_keys(prompt, engine.scope, engine.layout.tokens_per_block)
        receivers_keys = keys
        if request.tokens_per_block != keys.tokens_per_block:
            receivers_keys = prompt_keys(prompt, engine.scope, request.tokens_per_block)
        fault = hash_fault(request, receivers_keys)
        if fault:
            self._refuse(route, request, fault)
            return
        self._accept(route, request, keys, now)

    def _refuse(self, route: Route, request: RequestInfo, reason: str) -> None:
        log.warning("refused a prefill: %s", reason, extra={"request_id": request.request_id})
        self._engine.link_actions.append(SendMessage(route, Refuse(reason=reason)))

    def _accept(self, route: Route, request: RequestInfo, keys: Keys, now: float) -> None:
        engine = self._engine
        receiver = engine.sharding_of(request)
        wanted = [request.windows[group.label].positions for group in engine.layout.groups]
        slices = slices_of(engine.layout, engine.sharding, receiver, wanted, len(keys.tokens))
        unsent = deque(sorted(range(len(slices)), key=lambda index: slices[index].tokens.start))
        sequence = Sequence(keys, needed_from=self._last_length_with(wanted, receiver))
        transfer = OutgoingTransfer(route, len(slices), engine.config.transfer_timeout_seconds, now)

        prefill = Prefill(request, sequence, transfer, wanted, slices, unsent, asked_at=now)
        self.prefills[route] = prefill
        self._prefill_of[sequence] = prefill
        engine.add(sequence, self)

    def _last_length_with(self, wanted: list[tuple[int, ...]], receiver: Sharding) -> int | None:
        """The greatest length of the sequence at which no wanted block has left its window yet."""
        block_size = self._engine.layout.tokens_per_block
        lengths = []
        for group, positions in zip(self._engine.layout.groups, wanted, strict=True):
            if positions and group.window is not None:
                first_own_block = positions[0] * receiver.tokens_per_block // block_size
                its_last_token = (first_own_block + 1) * block_size - 1
                lengths.append(its_last_token + group.window - 1)
        return min(lengths, default=None)

    def _send_written_blocks(self, prefill: Prefill, computed_tokens: int, now: float) -> None:
        parts = self._take_written_parts(prefill, computed_tokens)
        if not parts:
            return
        began_at = prefill.sequence.first_step_at or now
        prefill.last_sent_at = now
        prefill.transfer.commit = Commit(
            reused_tokens=prefill.sequence.reused_tokens or 0,
            queue_seconds=began_at - prefill.asked_at,
            prefill_seconds=now - began_at,
        )
        self._engine.link_actions += prefill.transfer.send(parts, now)

    def _take_written_parts(self, prefill: Prefill, computed_tokens: int) -> dict[int, Part]:
        """Move the unsent slices whose blocks are complete into flight, and return their places in the pool."""
        engine = self._engine
        sequence = prefill.sequence
        if computed_tokens == len(sequence.tokens):
            complete_blocks = engine.layout.blocks_for(computed_tokens)  # The last block may be partial.
        else:
            complete_blocks = computed_tokens // engine.layout.tokens_per_block

        receiver_addresses = (prefill.transfer.route.peer, *prefill.request.other_ranks)
        parts = {}
        while prefill.unsent:
            piece = prefill.slices[prefill.unsent[0]]
            position = engine.sharding.position_of(piece)
            if position >= complete_blocks:
                break
            index = prefill.unsent.popleft()
            block = sequence.allocated.tables[piece.group].at(position)
            engine.cache.arena.add_ref(piece.group, block)
            prefill.in_flight[index] = (piece.group, block)
            parts[index] = local_part(engine, piece, block, piece.sender, receiver_addresses[piece.receiver])
        return parts

    def _release_sent_blocks(self, prefill: Prefill, event: PagesEnded, now: float) -> None:
        for index in event.numbers:
            group, block = prefill.in_flight.pop(index)
            self._engine.cache.arena.drop_ref(group, block)
        # Transfers to one peer share a connection, so those that queue behind this one are not stuck.
        for route, other in self.prefills.items():
            if route.peer == event.route.peer:
                other.transfer.on_peer_progress(now)

    def _settle(self, prefill: Prefill, now: float) -> None:
        """Act on the state that the transfer is now in."""
        transfer = prefill.transfer
        if transfer.error is not None:
            self._engine.finish(prefill.sequence)
        if not transfer.closed:
            return
        del self.prefills[transfer.route]
        del self._prefill_of[prefill.sequence]
        if transfer.committed:
            self._record_commit(prefill, now)
        else:
            log.info("a prefill ended early: %s", transfer.error, extra={"request_id": prefill.request.request_id})

    def _record_commit(self, prefill: Prefill, now: float) -> None:
        stats = self._engine.stats
        tokens = len(prefill.sequence.tokens)
        stats.transfer_tail.add(now - prefill.last_sent_at)
        stats.transfers.add(self._engine.sharding_of(prefill.request), prefill.wanted, prefill.slices, tokens)
        stats.transfers.sending_seconds += prefill.transfer.sending_seconds
        log.info(
            "sent %d blocks for %d tokens, %d of them cached",
            sum(map(len, prefill.wanted)),
            tokens,
            prefill.transfer.commit.reused_tokens,
            extra={"request_id": prefill.request.request_id},
        )
