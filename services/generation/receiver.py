"""Gets a stream's KV from a context worker. This is where the blocks to transfer are chosen.

1. `prepare`, as a request arrives, lists the blocks that its next token will read in each layer's window.
2. The scheduler allocates them, takes those that it can from the local cache, and reports the rest as missing.
3. `ask` sends a RequestInfo for the missing ones.
4. On a commit the sequence starts to run. On a failure it goes back in line, for the next context worker or for a
   local prefill, so that the client notices nothing but the delay. If the context worker may have died of it, the
   router is asked to do the retrying, in quarantine.

A stream that is to be prefilled here may first read a prefix from a peer. If that fails, it goes on from step 1.
When a context worker is lost, the streams that have yet to ask it go elsewhere at once.

A stream has the keys of the path on which it is to get its KV (proto/precision.py). So it finds and leaves only blocks
of that path, even if it then computes all that is missing by itself, or is preempted. When it turns to another context
worker or falls back to a local prefill, it has no blocks, and takes the keys of its new path.

A drafter's blocks travel only from a context worker that has the same drafter. From any other they are zeroed instead,
which is a path of its own.
"""

import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial

from transom.proto.capabilities import Capability
from transom.proto.generate import Failure, GenerateRequest
from transom.proto.precision import KvPath
from transom.proto.transfer import RequestInfo
from transom.proto.workers import WorkerInfo, kv_path, pairing_fault
from transom.services.engine.engine import Engine, OpenTransfer
from transom.services.engine.reads.reader import PrefixReader
from transom.services.engine.scheduling.admission import Admission
from transom.services.engine.sequence import RemotePrefill, Sequence, State
from transom.services.engine.transfers.receiving import Reception, Receptions, zero_draft_blocks
from transom.services.engine.transfers.requests import keys_on_link, kv_request
from transom.services.engine.transfers.shapes import geometries_on_link, sharding_fault, sharding_of
from transom.services.generation.holders import read_for_context
from transom.services.generation.prefill_policy import can_prefill_remotely, should_prefill_remotely
from transom.services.generation.stream import Stream
from transom.services.kvcache.keys import prompt_keys
from transom.transceiver.incoming import IncomingTransfer
from transom.transceiver.link import LinkEvent, PeerLost, Route
from transom.transceiver.plan import Plan
from transom.transceiver.sharding import Sharding

log = logging.getLogger(__name__)


class PromptReception(Reception):
    """One attempt to get a stream's KV from a context worker."""

    def __init__(
        self, engine: Engine, context: WorkerInfo, stream: Stream, missing: list[list[int]], now: float
    ) -> None:
        sequence = stream.sequence
        super().__init__(engine, context, stream.kv_path, sequence.allocated, missing, _prefilled_tokens(sequence), now)
        self.stream = stream


class KvReceiver:
    def __init__(self, engine: Engine, streams: Collection[Stream], fail: Callable[[Stream, Failure], None]) -> None:
        """`streams` is a live view of all the worker's streams, and `fail` ends one."""
        self._engine = engine
        self._streams = streams
        self._fail = fail
        self.receptions: Receptions[PromptReception] = Receptions(engine, self._settle)
        self._reader = PrefixReader(engine)
        self._has_warned_of_drafter = False

    @property
    def open_transfers(self) -> Mapping[Route, OpenTransfer]:
        return {**self.receptions.by_route, **self._reader.open_transfers}

    def prepare(self, stream: Stream) -> None:
        """Offer the scheduler a read or a remote prefill of a stream that it has just got, as the router proposes."""
        if not self._offer_read(stream):
            self._offer_first_context(stream)

    def _offer_read(self, stream: Stream) -> bool:
        request = stream.request
        read = request.peer_read
        if read is None or read.holder is None:
            return False
        if request.contexts and not read.is_rest_local and not self._is_cached_enough(stream):
            return False  # The context worker reads it.
        on_failed = partial(self._offer_first_context, stream)
        return self._reader.offer(stream.sequence, stream.prompt, read, request.request_id, on_failed)

    def _offer_first_context(self, stream: Stream) -> None:
        if stream.request.remote_prefill and can_prefill_remotely(stream.request):
            stream.contexts_left = list(stream.request.contexts)
            if stream.prompt.tiles:
                # A worker of an earlier release would ignore the tiles, and prefill their placeholders as text.
                stream.contexts_left = [context for context in stream.contexts_left if context.can(Capability.IMAGES)]
            if stream.prompt.adapter:
                stream.contexts_left = [each for each in stream.contexts_left if each.can(Capability.ADAPTERS)]
            stream.obstacle = self._offer_next_context(stream)

    def on_admitted(self, stream: Stream, admission: Admission) -> None:
        sequence, missing = admission.sequence, admission.missing
        if self._reader.has(sequence):
            self._reader.on_admitted(admission)
            return
        if any(missing):
            return
        if stream.obstacle and should_prefill_remotely(stream.request, sequence.uncomputed_tokens):
            self._count_failure(stream, stream.obstacle, remedy="prefilling locally")
        elif sequence.remote_prefill and sequence.uncomputed_tokens == 1:
            # All of it was cached here, which counts as a transfer of nothing.
            self._count_transfer(stream, sharding_of(stream.contexts_left[0]), missing, group_bytes=[])
        stream.obstacle = None

    def ask(self, stream: Stream, admission: Admission, now: float) -> None:
        """Start an admitted stream's transfer. No step and no copy may touch its missing blocks any more."""
        if self._reader.has(stream.sequence):
            self._reader.ask(admission, now)
        else:
            self._ask_context(stream.contexts_left.pop(0), stream, admission.missing, now)

    def cancel(self, stream: Stream) -> None:
        self._reader.cancel(stream.sequence)
        if stream.transfer is not None:
            self._engine.link_actions += stream.transfer.cancel("the request ended")

    def on_link_event(self, event: LinkEvent, now: float) -> bool:
        """Returns whether the event concerned a transfer of this receiver's."""
        if isinstance(event, PeerLost) and any(route.peer == event.peer for route in self.receptions.by_route):
            for stream in self._streams:
                self._avoid_context(stream, event.peer)
        return any([self.receptions.on_link_event(event, now), self._reader.on_link_event(event, now)])

    def on_tick(self, now: float) -> None:
        self.receptions.on_tick(now)
        self._reader.on_tick(now)

    def _avoid_context(self, stream: Stream, address: bytes) -> None:
        """Keep a stream from asking a context worker that is lost, and so from waiting for a timeout of its own."""
        sequence = stream.sequence
        is_next = bool(stream.contexts_left) and stream.contexts_left[0].address == address
        stream.contexts_left = [context for context in stream.contexts_left if context.address != address]
        has_yet_to_ask = sequence.remote_prefill and stream.transfer is None and sequence.state is not State.RUNNING
        if is_next and has_yet_to_ask:
            self._engine.scheduler.requeue(sequence)
            stream.obstacle = self._offer_next_context(stream)

    def _offer_next_context(self, stream: Stream) -> str | None:
        """Let the stream's next context worker prefill it, or return why that cannot be."""
        self._take_path(stream, self._engine.info.local_path)
        if not stream.contexts_left:
            return (
                "no context worker that takes images is ready" if stream.prompt.tiles else "no context worker is ready"
            )
        engine = self._engine
        context = stream.contexts_left[0]
        path = kv_path(engine.info, context)
        fault = pairing_fault(engine.info, context) or sharding_fault(engine, context, not path.lacks_draft)
        if fault:
            return f"the context worker's {fault}"

        blocks = self._blocks_to_have(stream.sequence, context)
        if engine.layout.pages_in(blocks) > engine.cache.arena.page_count:
            return "with --transfer-all-blocks the prompt does not fit in the KV cache"
        if path != stream.kv_path and self._is_cached_enough(stream):
            return None
        self._take_path(stream, path)
        is_wanted = partial(self._wants_remote_prefill, stream.request)
        stream.sequence.remote_prefill = RemotePrefill(is_wanted, blocks)
        return None

    def _wants_remote_prefill(self, request: GenerateRequest, uncached_tokens: int, received_tokens: int) -> bool:
        is_idle = len(self._streams) == 1
        return should_prefill_remotely(request, uncached_tokens, received_tokens, is_idle)

    def _is_cached_enough(self, stream: Stream) -> bool:
        """Whether it would be prefilled here under its present keys. Then it need not settle for narrowed KV."""
        sequence = stream.sequence
        hit = self._engine.cache.planner.match(sequence.keys, _prefilled_tokens(sequence), None, is_estimate=True)
        return not self._wants_remote_prefill(stream.request, len(sequence.tokens) - hit.tokens, received_tokens=0)

    def _take_path(self, stream: Stream, path: KvPath) -> None:
        """Give a stream that has no blocks the keys of a path."""
        if path != stream.kv_path:
            info = self._engine.info
            stream.kv_path = path
            stream.sequence.keys = prompt_keys(stream.prompt, info.scope(path), info.tokens_per_block, info.looks_ahead)

    def _blocks_to_have(self, sequence: Sequence, context: WorkerInfo) -> list[range]:
        """For each group, the blocks that the prompt's last token reads. Those before its window need not travel."""
        tokens = _prefilled_tokens(sequence)
        if self._engine.info.transfer_all_blocks or context.transfer_all_blocks:
            return self._engine.layout.all_blocks(tokens)
        return self._engine.layout.live_blocks(tokens)

    def _ask_context(self, context: WorkerInfo, stream: Stream, missing: list[list[int]], now: float) -> None:
        reception = PromptReception(self._engine, context, stream, missing, now)
        if not reception.plan.slice_count:  # It lacks only blocks in which no entry ends, and those hold nothing.
            self._resume(stream, missing, reception.plan)
            stream.sequence.reused_tokens = _prefilled_tokens(stream.sequence)
            return
        stream.transfer = reception.transfer
        self.receptions.start(reception, self._request_info(context, stream, reception.wanted))

    def _request_info(self, context: WorkerInfo, stream: Stream, wanted: list[list[int]]) -> RequestInfo:
        prompt, sequence = stream.prompt, stream.sequence
        keys = keys_on_link(self._engine, prompt, stream.kv_path, sequence.keys)
        tokens = _prefilled_tokens(sequence)
        blocks = kv_request(self._engine, context, stream.kv_path, wanted, keys, tokens, stream.request.request_id)
        return RequestInfo(
            **dict(blocks),
            tokens=prompt.tokens.tobytes(),
            salt=prompt.salt,
            priority=sequence.priority,
            parent_id=stream.request.parent_id,
            tiles=prompt.tiles,
            adapter=prompt.adapter,
            peer_read=read_for_context(self._engine, stream, context),
            retention=sequence.retention if context.can(Capability.RETENTION) else (),
        )

    def _settle(self, reception: PromptReception, now: float) -> None:
        """Act on the state that the transfer is now in."""
        transfer = reception.transfer
        stream = reception.stream
        # The stream may have ended, or gone on to another context worker, while this transfer still drains.
        is_awaited = stream.sequence.state is State.RECEIVING and stream.transfer is transfer
        if is_awaited and transfer.succeeded:
            self._on_committed(reception, now)
        elif is_awaited and transfer.error is not None:
            self._on_failed(stream, transfer, transfer.error)

    def _on_committed(self, reception: PromptReception, now: float) -> None:
        stream = reception.stream
        self._resume(stream, reception.missing, reception.plan)

        commit = reception.transfer.commit
        stream.sequence.reused_tokens = commit.reused_tokens
        stream.remote_prefill_seconds = commit.prefill_seconds
        stream.transfer_seconds = max(0.0, now - reception.asked_at - commit.queue_seconds - commit.prefill_seconds)

    def _resume(self, stream: Stream, missing: list[list[int]], plan: Plan) -> None:
        """Let a stream run, now that all its blocks are filled that a peer can fill."""
        if stream.kv_path.lacks_draft:
            self._zero_draft_blocks(stream.sequence, missing)
        self._engine.scheduler.advance(stream.sequence, _prefilled_tokens(stream.sequence))
        self._count_transfer(stream, plan.sender, missing, plan.group_bytes)

    def _zero_draft_blocks(self, sequence: Sequence, missing: list[list[int]]) -> None:
        zero_draft_blocks(self._engine, sequence.allocated, missing)
        if not self._has_warned_of_drafter:
            self._has_warned_of_drafter = True
            log.warning(
                "a context worker does not have this worker's drafter, or the router is too old to say so; the drafter "
                "gets no KV of the prompts that it prefills, so fewer drafts are accepted. Give both workers the same "
                "--speculative-config"
            )

    def _on_failed(self, stream: Stream, transfer: IncomingTransfer, reason: str) -> None:
        stream.transfer = None
        self._engine.scheduler.requeue(stream.sequence)
        obstacle = self._offer_next_context(stream)
        self._count_failure(stream, reason, "prefilling locally" if obstacle else "asking another context worker")
        if stream.request.reports_lost_context and not transfer.was_refused:
            self._fail(stream, Failure(reason=reason, lost_context=transfer.route.peer))

    def _count_transfer(self, stream: Stream, sender: Sharding, moved: list[list[int]], group_bytes: list[int]) -> None:
        engine = self._engine
        tokens = _prefilled_tokens(stream.sequence)
        geometries = geometries_on_link(engine, stream.kv_path.link, not stream.kv_path.lacks_draft)
        engine.stats.transfers.add(sender, engine.sharding, geometries, moved[: len(geometries)], group_bytes, tokens)

    def _count_failure(self, stream: Stream, reason: str, remedy: str) -> None:
        self._engine.stats.remote_prefill_failures += 1
        log.warning("%s, because %s", remedy, reason, extra={"request_id": stream.request.request_id})


def _prefilled_tokens(sequence: Sequence) -> int:
    """A context worker leaves out the last token. Running it here gives the logits of the reply's first."""
    return len(sequence.tokens) - 1
