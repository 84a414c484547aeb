"""The context worker's role: it prefills a prompt for a peer, and sends each wanted block as soon as it is written.

Sending overlaps the prefill. With three chunks, and a receiver that wants all blocks of the full-attention layers and
the last ones of the windowed layers:

    steps    │ chunk 1 │ chunk 2 │ 3 │
    link               │ full    │ full │ full, window │ Commit

A recurrent state is final only after the last chunk, so it goes with that chunk's blocks. In a pipeline, each stage
sends its own layers of a chunk as soon as it has run it, while the later stages have yet to.

The prompt's last token is left to the receiver, so this role never samples.
"""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import chain

from transom.proto.capabilities import Capability
from transom.proto.transfer import Commit, Refuse, RequestInfo
from transom.services.context.validation import hash_fault, plan_fault, request_fault
from transom.services.engine.engine import Engine
from transom.services.engine.scheduling.admission import Admission
from transom.services.engine.scheduling.decode_batch import Slots
from transom.services.engine.sequence import Chunk, Sequence
from transom.services.engine.step import Sample, Samples
from transom.services.engine.transfers import (
    TRANSFER_CAPABILITIES,
    concerned_by,
    geometries_on_link,
    groups_on_link,
    sharding_of,
    spans_in,
)
from transom.services.kvcache.keys import Keys, prompt_keys
from transom.transceiver.link import LinkAction, LinkEvent, MessageReceived, PagesEnded, Route, SendMessage
from transom.transceiver.outgoing import OutgoingTransfer, answer_unknown_transfer
from transom.transceiver.plan import Plan, Side
from transom.transceiver.sharding import Sharding
from transom.transceiver.spans import Span

log = logging.getLogger(__name__)


@dataclass
class Shipment:
    """The blocks of one group that one stage has sent after one step.

    Each has a reference until all of their slices have ended, so it outlives its window and its sequence.
    """

    group: int
    blocks: list[int]
    unended: set[int]


@dataclass
class Prefill:
    """One accepted RequestInfo: the sequence that computes its KV, and the transfer that carries it."""

    request: RequestInfo
    sequence: Sequence
    transfer: OutgoingTransfer
    wanted: list[tuple[int, ...]]
    """For each group that travels, the positions of the receiver's blocks."""
    plan: Plan
    unsent: list[list[range]]
    """For each stage and group, the plan's stretches that have yet to be sent."""
    asked_at: float
    last_sent_at: float = 0.0
    in_flight: list[Shipment] = field(default_factory=list)


class KvSender:
    capabilities = (Capability.PREFILL, *TRANSFER_CAPABILITIES)

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stages = range(engine.sharding.degrees.pipeline)
        self.prefills: dict[Route, Prefill] = {}
        self._prefill_of: dict[Sequence, Prefill] = {}

    @property
    def open_transfers(self) -> Collection[Route]:
        return self.prefills.keys()

    def on_admitted(self, admission: Admission) -> None:
        """Nothing is sent before the first step, even of a cached prompt."""

    def on_blocks_quiet(self, admission: Admission, now: float) -> None:
        """No peer writes into a sender's blocks."""

    def on_chunk_left_stage(self, chunk: Chunk, stage: int, now: float) -> None:
        self._send_written_blocks(self._prefill_of[chunk.sequence], [stage], chunk.end, now)

    def on_chunk_computed(self, chunk: Chunk, samples: list[Sample], now: float) -> None:
        prefill = self._prefill_of[chunk.sequence]
        # Send first: advancing frees the blocks that have left this worker's windows.
        self._send_written_blocks(prefill, self._stages, chunk.end, now)
        self._engine.scheduler.advance(chunk.sequence, chunk.end)
        if not any(chain.from_iterable(prefill.unsent)):
            self._engine.finish(chunk.sequence)

    def on_tokens_sampled(self, slots: Slots, samples: Samples, now: float) -> None:
        """None of them is a sender's."""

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

        keys = prompt_keys(prompt, engine.scope, engine.layout.tokens_per_block, engine.info.looks_ahead)
        receivers_keys = keys
        if (request.scope, request.tokens_per_block) != (engine.scope, keys.tokens_per_block):
            receivers_keys = prompt_keys(prompt, request.scope, request.tokens_per_block)
        fault = hash_fault(request, receivers_keys)
        if fault:
            self._refuse(route, request, fault)
            return
        keys.foresee(request.last_token)
        self._accept(route, request, keys, now)

    def _refuse(self, route: Route, request: RequestInfo, reason: str) -> None:
        log.warning("refused a prefill: %s", reason, extra={"request_id": request.request_id})
        self._engine.link_actions.append(SendMessage(route, Refuse(reason=reason)))

    def _accept(self, route: Route, request: RequestInfo, keys: Keys, now: float) -> None:
        engine = self._engine
        receiver = sharding_of(request)
        wanted = [request.windows[group.label].positions for group in groups_on_link(engine, request.has_draft)]
        geometries = geometries_on_link(engine, request.link_dtype, request.has_draft)
        plan = Plan(geometries, engine.sharding, receiver, wanted, len(keys.tokens))
        fault = plan_fault(plan)
        if fault:
            self._refuse(route, request, fault)
            return
        unsent = [plan.stretches_of_stage(stage) for stage in self._stages]
        sequence = Sequence(
            keys,
            tiles=request.tiles,
            adapter=engine.adapters.find(request.adapter),
            needed_from=self._last_length_with(wanted, receiver),
            requested_priority=request.priority,
            parent_id=request.parent_id,
            waiting_since=now,
        )
        timeout_seconds = engine.config.transfer_timeout_seconds
        transfer = OutgoingTransfer(route, plan.slice_count, request.message_bytes, timeout_seconds, now)

        prefill = Prefill(request, sequence, transfer, wanted, plan, unsent, asked_at=now)
        self.prefills[route] = prefill
        self._prefill_of[sequence] = prefill
        engine.add(sequence, self)

    def _last_length_with(self, wanted: list[tuple[int, ...]], receiver: Sharding) -> int | None:
        """The greatest length of the sequence at which no wanted block has left its window yet."""
        block_size = self._engine.layout.tokens_per_block
        lengths = []
        for group, positions in zip(self._engine.layout.groups, wanted, strict=False):
            if positions and group.spec.can_rewind:
                first_own_block = positions[0] * receiver.tokens_per_block // block_size
                its_last_token = (first_own_block + 1) * block_size - 1
                lengths.append(group.spec.last_live_length(its_last_token))
        return min((length for length in lengths if length is not None), default=None)

    def _send_written_blocks(self, prefill: Prefill, stages: Iterable[int], computed_tokens: int, now: float) -> None:
        spans = tuple(span for stage in stages for span in self._ship_written_blocks(prefill, stage, computed_tokens))
        if not spans:
            return
        began_at = prefill.sequence.first_step_at or now
        prefill.last_sent_at = now
        prefill.transfer.commit = Commit(
            reused_tokens=prefill.sequence.reused_tokens or 0,
            queue_seconds=began_at - prefill.asked_at,
            prefill_seconds=now - began_at,
        )
        self._engine.link_actions += prefill.transfer.send(spans, now)

    def _ship_written_blocks(self, prefill: Prefill, stage: int, computed_tokens: int) -> list[Span]:
        """Move a stage's unsent slices whose blocks are complete into flight, and return their places in the pool."""
        sendable_tokens = computed_tokens
        if computed_tokens < len(prefill.sequence.tokens):  # Only the last block is sent partial.
            sendable_tokens -= computed_tokens % self._engine.layout.tokens_per_block

        spans = []
        for group, unsent in enumerate(prefill.unsent[stage]):
            written = range(unsent.start, min(unsent.stop, prefill.plan.stretches_before(group, sendable_tokens)))
            if written:
                prefill.unsent[stage][group] = unsent[len(written) :]
                spans += self._ship(prefill, stage, group, written)
        return spans

    def _ship(self, prefill: Prefill, stage: int, group: int, stretches: range) -> list[Span]:
        plan = prefill.plan
        table = prefill.sequence.allocated.tables[group]
        side = Side(is_sender=True, peer_addresses=(prefill.transfer.route.peer, *prefill.request.other_ranks))
        blocks = [table.at(position) for position in plan.positions(side, group, stretches).tolist()]
        for block in blocks:
            self._engine.cache.arena.add_ref(group, block)
        spans = spans_in(table, plan, side, group, stretches, stage)
        numbers = set(chain.from_iterable(span.numbers for span in spans))
        prefill.in_flight.append(Shipment(group, blocks, unended=numbers))
        return spans

    def _release_sent_blocks(self, prefill: Prefill, event: PagesEnded, now: float) -> None:
        for shipment in prefill.in_flight:
            shipment.unended.difference_update(event.numbers)
            if not shipment.unended:
                for block in shipment.blocks:
                    self._engine.cache.arena.drop_ref(shipment.group, block)
        prefill.in_flight = [shipment for shipment in prefill.in_flight if shipment.unended]
        # Transfers to one peer share a connection, so those that queue behind this one are not stuck.
        for route, other in self.prefills.items():
            if route.peer == event.route.peer:
                other.transfer.on_peer_progress(now)

    def _settle(self, prefill: Prefill, now: float) -> None:
        """Act on the state that the transfer is now in."""
        transfer = prefill.transfer
        # If the last stage has nothing that is wanted, the commit can come before the last step has ended.
        if transfer.error is not None or transfer.committed:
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
        plan = prefill.plan
        stats.transfers.add(plan.sender, plan.receiver, plan.geometries, prefill.wanted, plan.group_bytes, tokens)
        stats.transfers.sending_seconds += prefill.transfer.sending_seconds
        log.info(
            "sent %d blocks for %d tokens, %d of them cached",
            sum(map(len, prefill.wanted)),
            tokens,
            prefill.transfer.commit.reused_tokens,
            extra={"request_id": prefill.request.request_id},
        )
