"""The generation worker's role: it owns each request's stream, and turns the engine's samples into its tokens."""

import logging
from collections.abc import Mapping
from math import isfinite

from transom.proto.capabilities import Capability
from transom.proto.generate import Failure, FinishReason, GenerateRequest, PromptScores, Token
from transom.services.engine.engine import Engine, OpenTransfer
from transom.services.engine.scheduling.admission import Admission
from transom.services.engine.scheduling.decode_batch import Slots
from transom.services.engine.sequence import Chunk, Constraint, Sequence
from transom.services.engine.stats import TtftStages
from transom.services.engine.step import Sample, Samples
from transom.services.engine.transfers.shapes import TRANSFER_CAPABILITIES
from transom.services.generation.migration.offers import Offers
from transom.services.generation.migration.source import MigrationSource
from transom.services.generation.migration.target import MigrationTarget
from transom.services.generation.outlet import Outlet
from transom.services.generation.plain_streams import PlainStreams
from transom.services.generation.receiver import KvReceiver
from transom.services.generation.stream import Stream
from transom.services.kvcache.keys import prompt_keys
from transom.services.models.adapters.adapter import Adapter
from transom.transceiver import incoming, outgoing
from transom.transceiver.link import LinkAction, LinkEvent, Route

log = logging.getLogger(__name__)

_NOT_FINITE = Failure(reason="the model's logits are not finite; try --dtype bfloat16 or float32")


class TokenGenerator:
    """Runs streams on an engine. Its `receiver` fetches the KV of those that are prefilled remotely.

    A stream that is among its `offers` may move to another worker, and others may move here: see migration/.
    """

    capabilities = (Capability.GENERATE, Capability.CHANNEL, Capability.MIGRATION, *TRANSFER_CAPABILITIES)

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._streams: dict[Sequence, Stream] = {}
        self.receiver = KvReceiver(engine, self._streams.values(), self._fail)
        self.offers = Offers(engine, self._streams)
        self._source = MigrationSource(engine, self.offers, self.end)
        self._target = MigrationTarget(engine, self._fail)
        self._plain = PlainStreams(engine.scheduler.decoding, engine.config.vocab_size)

    def _adapter_of(self, request: GenerateRequest) -> Adapter | None:
        adapter = self._engine.adapters.find(request.adapter)
        assert adapter is not None or not request.adapter, "the base model must never answer for an adapter"
        return adapter

    def submit(
        self,
        request: GenerateRequest,
        outlet: Outlet,
        stream_id: int,
        now: float,
        constraint: Constraint | None = None,
        adapter: Adapter | None = None,
    ) -> Stream:
        """Queue a request that has passed `check_request`. `outlet` gets its outputs, under `stream_id`.

        If the request has an adapter, that must be loaded, or be given as it was found earlier.
        """
        engine = self._engine
        prompt = request.prompt_so_far()
        keys = prompt_keys(prompt, engine.scope, engine.layout.tokens_per_block, engine.info.looks_ahead)
        sequence = Sequence(
            keys,
            request.sampling,
            request.prompt_length,
            constraint,
            requested_priority=request.priority,
            trial_length=request.length_so_far + request.trial_tokens,
            parent_id=request.parent_id,
            waiting_since=now,
            tiles=prompt.tiles,
            adapter=adapter or self._adapter_of(request),
            retention=request.retention,
        )
        if request.needs_prompt_scores:
            sequence.next_to_score = 1  # Nothing predicts the first token.
        sequence.final_length = min(request.prompt_length + request.max_tokens, engine.info.max_model_len)

        stream = Stream(request, outlet, stream_id, prompt, sequence, engine.info.local_path, arrived_at=now)
        self._streams[sequence] = stream
        self._plain.watch_stop_tokens(stream)
        self.offers.on_submitted(stream)
        engine.add(sequence, self)
        if request.source is None:
            self.receiver.prepare(stream)
        else:
            self._target.prepare(stream, request.source)
        return stream

    def end(self, stream: Stream) -> None:
        """Stop a stream at whatever stage it is in. Ending it again does nothing."""
        if stream.sequence in self._streams:
            del self._streams[stream.sequence]
            self._plain.forget(stream)
            self._engine.finish(stream.sequence)
            self.receiver.cancel(stream)
            self._target.cancel(stream)
            self.offers.forget(stream)

    @property
    def open_transfers(self) -> Mapping[Route, OpenTransfer]:
        return {
            **self.receiver.open_transfers,
            **self._target.receptions.by_route,
            **self._source.departures.by_route,
        }

    def on_admitted(self, admission: Admission) -> None:
        stream = self._streams[admission.sequence]
        stream.admitted_length = len(stream.sequence.tokens)
        self.receiver.on_admitted(stream, admission)

    def on_blocks_quiet(self, admission: Admission, now: float) -> None:
        if self._target.has(admission.sequence):
            self._target.on_blocks_quiet(admission.sequence, admission.missing, now)
        else:
            self.receiver.ask(self._streams[admission.sequence], admission, now)

    def on_link_event(self, event: LinkEvent, now: float) -> bool:
        # Each sees it, since a lost peer can concern all.
        parts = (self.receiver, self._target.receptions, self._source)
        concerned = [part.on_link_event(event, now) for part in parts]
        return any(concerned)

    def answer_unknown_transfer(self, event: LinkEvent) -> list[LinkAction]:
        return outgoing.answer_unknown_transfer(event) + incoming.answer_unknown_transfer(event)

    def on_tick(self, now: float) -> None:
        self.receiver.on_tick(now)
        self._target.on_tick(now)
        self._source.on_tick(now)

    def on_chunk_left_stage(self, chunk: Chunk, stage: int, now: float) -> None:
        """Only the last stage gives anything that a stream can use."""

    def on_chunk_computed(self, chunk: Chunk, samples: list[Sample], now: float) -> None:
        sequence = chunk.sequence
        self._engine.scheduler.advance(sequence, chunk.end)
        if not samples:
            return
        stream = self._streams[sequence]
        if not all(isfinite(sample.logprob) for sample in samples):
            self._fail(stream, _NOT_FINITE)
            return
        is_all_scored = chunk.scored.stop == len(sequence.tokens)
        sequence.next_to_score = None if is_all_scored else chunk.scored.stop
        _emit_scores(stream, samples)

    def on_tokens_sampled(self, slots: Slots, samples: Samples, now: float) -> None:
        """Pass the plain tokens on all at once, and look at the others one by one."""
        is_plain = self._plain.which_are_plain(slots, samples)
        other_sequences = self._engine.scheduler.decoding.sequences[slots[~is_plain]]
        self._plain.deliver(slots[is_plain], samples.take(is_plain))
        self._engine.stats.generated_tokens += len(slots) - len(other_sequences)

        other_samples = samples.take(~is_plain)
        for row, sequence in enumerate(other_sequences):
            # An outlet may have just ended it.
            stream = self._streams.get(sequence)
            if stream is not None:
                self._take_sample(stream, other_samples.row(row, stream.request.sampling.top_logprobs), now)
        self._source.after_step(now)
        self.offers.after_step()

    def _take_sample(self, stream: Stream, sample: Sample, now: float) -> None:
        if not isfinite(sample.logprob):
            self._fail(stream, _NOT_FINITE)
            return
        if not stream.has_sampled:
            stream.has_sampled = True
            stream.sequence.next_to_score = None
            self._report_ttft(stream, now)
        self._plain.enrol(stream)
        self._append_token(stream, sample)

    def _append_token(self, stream: Stream, sample: Sample) -> None:
        sequence = stream.sequence
        if sequence.constraint is not None:
            fault = sequence.constraint.advance(sample.token)
            if fault:
                reason = f"the JSON schema, regex or grammar is too complex to enforce: {fault}"
                self._fail(stream, Failure(reason=reason, is_requests_fault=True))
                return
        sequence.tokens.append(sample.token)
        self._engine.stats.generated_tokens += 1

        finish: FinishReason | None = None
        if sample.token in stream.request.sampling.stop_tokens:
            finish = "stop"
        elif len(sequence.tokens) >= sequence.final_length:
            finish = "length"
        if finish:
            self.end(stream)
        # After a failover the cache may also have had tokens of the reply, which are not the prompt's.
        reused = min(sequence.reused_tokens or 0, sequence.prompt_length)
        stream.emit(Token(id=sample.token, logprob=sample.logprob, top=sample.top, finish=finish, reused_tokens=reused))

    def _fail(self, stream: Stream, failure: Failure) -> None:
        self.end(stream)
        stream.emit(failure)

    def _report_ttft(self, stream: Stream, now: float) -> None:
        local_prefill = now - (stream.sequence.first_step_at or now)
        prefill = stream.remote_prefill_seconds + local_prefill
        transfer = stream.transfer_seconds
        queue = max(0.0, now - stream.arrived_at - prefill - (transfer or 0))
        self._engine.stats.on_first_token(TtftStages(queue, prefill, transfer))
        log.info(
            "first token after %.3f s in queues, %.3f s of prefill and %s",
            queue,
            prefill,
            "no transfer" if transfer is None else f"{transfer:.3f} s of transfer",
            extra={"request_id": stream.request.request_id},
        )


def _emit_scores(stream: Stream, samples: list[Sample]) -> None:
    scores = tuple(Token(id=sample.token, logprob=sample.logprob, top=sample.top) for sample in samples)
    stream.emit(PromptScores(tokens=scores, ranks=tuple(sample.rank for sample in samples)))
