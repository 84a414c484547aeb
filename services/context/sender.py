"""The context worker's role: it prefills a prompt for a peer, and sends each wanted block as soon as it is written.

Sending overlaps the prefill. With three chunks, and a receiver that wants all blocks of the full-attention layers and
the last ones of the windowed layers:

    steps    │ chunk 1 │ chunk 2 │ 3 │
    link               │ full    │ full │ full, window │ Commit

A recurrent state is final only after the last chunk, so it goes with that chunk's blocks. In a pipeline, each stage
sends its own layers of a chunk as soon as it has run it, while the later stages have yet to.

The prompt's last token is left to the receiver, so this role never samples. If the request names a holder, a prefix of
the prompt may first be read from there.
"""

import logging
from collections.abc import Iterable, Mapping

from transom.proto.capabilities import Capability
from transom.proto.prompt import Prompt
from transom.proto.transfer import Commit, Refuse, RequestInfo
from transom.services.context.validation import request_fault
from transom.services.engine.engine import Engine, OpenTransfer
from transom.services.engine.reads.reader import PrefixReader
from transom.services.engine.scheduling.admission import Admission
from transom.services.engine.scheduling.decode_batch import Slots
from transom.services.engine.sequence import Chunk, Sequence, State
from transom.services.engine.step import Sample, Samples
from transom.services.engine.transfers.sending import Deliveries, Delivery
from transom.services.engine.transfers.shapes import TRANSFER_CAPABILITIES
from transom.services.engine.transfers.validation import hash_fault, plan_fault
from transom.services.kvcache.keys import Keys, prompt_keys
from transom.transceiver.link import LinkAction, LinkEvent, MessageReceived, Route, SendMessage
from transom.transceiver.outgoing import answer_unknown_transfer

log = logging.getLogger(__name__)


class Prefill(Delivery):
    """The answer to a RequestInfo, with the sequence that computes its KV."""

    def __init__(self, engine: Engine, route: Route, request: RequestInfo, keys: Keys, now: float) -> None:
        super().__init__(engine, route, request, len(keys.tokens), now)
        self.sequence = Sequence(
            keys,
            tiles=request.tiles,
            adapter=engine.adapters.find(request.adapter),
            needed_from=self.last_length_with_wanted_blocks(),
            requested_priority=request.priority,
            parent_id=request.parent_id,
            waiting_since=now,
            retention=request.retention,
        )
        self.asked_at = now
        self.last_sent_at = now


class KvSender:
    capabilities = (Capability.PREFILL, *TRANSFER_CAPABILITIES)

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._prefills: Deliveries[Prefill] = Deliveries(engine, self._settle)
        self._prefill_of: dict[Sequence, Prefill] = {}
        self._reader = PrefixReader(engine)
        self._last_chunk_at = 0.0

    @property
    def open_transfers(self) -> Mapping[Route, OpenTransfer]:
        return {**self._prefills.by_route, **self._reader.open_transfers}

    def on_admitted(self, admission: Admission) -> None:
        """Nothing is sent before the first step, even of a cached prompt."""
        if self._reader.has(admission.sequence):
            self._reader.on_admitted(admission)

    def on_blocks_quiet(self, admission: Admission, now: float) -> None:
        self._reader.ask(admission, now)

    def on_chunk_left_stage(self, chunk: Chunk, stage: int, now: float) -> None:
        self._send_written_blocks(self._prefill_of[chunk.sequence], chunk.end, now, [stage])

    def on_chunk_computed(self, chunk: Chunk, samples: list[Sample], now: float) -> None:
        prefill = self._prefill_of[chunk.sequence]
        self._last_chunk_at = now
        # Send first: advancing frees the blocks that have left this worker's windows.
        self._send_written_blocks(prefill, chunk.end, now)
        self._engine.scheduler.advance(chunk.sequence, chunk.end)
        if prefill.is_all_sent:
            self._engine.finish(chunk.sequence)

    def on_tokens_sampled(self, slots: Slots, samples: Samples, now: float) -> None:
        """None of them is a sender's."""

    def on_link_event(self, event: LinkEvent, now: float) -> bool:
        # A lost peer can concern both. Then the prefills end first, and their reads with them.
        if any([self._prefills.on_link_event(event, now), self._reader.on_link_event(event, now)]):
            return True
        if isinstance(event, MessageReceived) and isinstance(event.message, RequestInfo):
            self._on_request(event.route, event.message, now)
            return True
        return False

    def answer_unknown_transfer(self, event: LinkEvent) -> list[LinkAction]:
        return answer_unknown_transfer(event)

    def on_tick(self, now: float) -> None:
        self._prefills.on_tick(now)
        self._reader.on_tick(now)
        if any(sequence.sampling is not None for sequence in self._engine.scheduler.receiving):
            self._refuse_stuck_prefills(now)

    def _refuse_stuck_prefills(self, now: float) -> None:
        """Two workers that have swapped roles can each fill their pool with streams that wait for the other's prefills.

        Heartbeats would keep all of those transfers open for ever.
        """
        timeout_seconds = self._engine.config.transfer_timeout_seconds
        for sequence, prefill in list(self._prefill_of.items()):
            idle_seconds = now - max(prefill.asked_at, self._last_chunk_at)
            if sequence.state is State.WAITING and idle_seconds >= timeout_seconds:
                self._prefills.refuse(prefill, "its own streams take the room, and wait for prefills themselves", now)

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
        fault = hash_fault(request, receivers_keys, len(prompt.tokens))
        if fault:
            self._refuse(route, request, fault)
            return
        keys.foresee(request.last_token)
        self._accept(route, request, prompt, keys, now)

    def _refuse(self, route: Route, request: RequestInfo, reason: str) -> None:
        log.warning("refused a prefill: %s", reason, extra={"request_id": request.request_id})
        self._engine.link_actions.append(SendMessage(route, Refuse(reason=reason)))

    def _accept(self, route: Route, request: RequestInfo, prompt: Prompt, keys: Keys, now: float) -> None:
        prefill = Prefill(self._engine, route, request, keys, now)
        fault = plan_fault(prefill.plan)
        if fault:
            self._refuse(route, request, fault)
            return
        self._prefills.add(prefill)
        self._prefill_of[prefill.sequence] = prefill
        self._engine.add(prefill.sequence, self)
        if request.peer_read is not None:
            self._reader.offer(prefill.sequence, prompt, request.peer_read, request.request_id)

    def _send_written_blocks(
        self, prefill: Prefill, computed_tokens: int, now: float, stages: Iterable[int] | None = None
    ) -> None:
        if not prefill.send_written(prefill.sequence.allocated.tables, computed_tokens, now, stages):
            return
        began_at = prefill.sequence.first_step_at or now
        prefill.last_sent_at = now
        prefill.transfer.commit = Commit(
            reused_tokens=prefill.sequence.reused_tokens or 0,
            queue_seconds=began_at - prefill.asked_at,
            prefill_seconds=now - began_at,
        )

    def _settle(self, prefill: Prefill, now: float) -> None:
        """Act on the state that the transfer is now in."""
        transfer = prefill.transfer
        # If the last stage has nothing that is wanted, the commit can come before the last step has ended.
        if transfer.error is not None or transfer.committed:
            self._engine.finish(prefill.sequence)
            self._reader.cancel(prefill.sequence)
        if not transfer.closed:
            return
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
