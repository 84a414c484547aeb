"""Owns requests: asks a context worker for their KV, falls back to its own prefill, and decodes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count, islice
from math import isfinite

from transom import TransomError
from transom.proto.generate import Failure, FinishReason, GenerateRequest, Output, PromptScores, Token
from transom.proto.tokens import token_buffer, token_outside
from transom.proto.transfer import RequestInfo, WantedBlocks
from transom.proto.workers import WorkerInfo, pairing_fault
from transom.services.engine.role import Role, RoleConfig, Stages
from transom.services.engine.scheduler import Constraint, Remote, Scheduler, Sequence, State
from transom.services.engine.step import Sample, Step
from transom.services.kvcache.keys import Keys, salted
from transom.transceiver.incoming import IncomingTransfer, answer_stranger
from transom.transceiver.link import LinkEvent, Route
from transom.transceiver.slices import Slice

log = logging.getLogger(__name__)


class RejectedError(TransomError):
    """The request can never be served by this worker."""


@dataclass
class Stream:
    request: GenerateRequest
    sequence: Sequence
    final_length: int
    emit: Callable[[Output], None]
    arrived_at: float
    remote_stages: Stages | None = None
    transfer: IncomingTransfer | None = None
    contexts: list[WorkerInfo] = field(default_factory=list)
    """Those that have not been asked yet."""
    obstacle: str | None = None
    """Why a context worker cannot be asked, though the router wanted one to be."""


@dataclass
class Reception:
    stream: Stream
    transfer: IncomingTransfer
    asked_at: float
    positions: list[list[int]]
    slices: list[Slice]
    held: list[tuple[int, int]]
    """The groups and blocks that a peer may write to, held even if the sequence moves on without them."""


class GenerationRole(Role[Reception]):
    def __init__(self, scheduler: Scheduler, config: RoleConfig) -> None:
        super().__init__(scheduler, config)
        self._streams: dict[Sequence, Stream] = {}
        self._transfer_ids = count(config.first_transfer_id)
        self._unasked: list[tuple[Stream, list[list[int]]]] = []

    def check(self, request: GenerateRequest) -> None:
        """Raise RejectedError unless `request` may be submitted."""
        prompt, generated = token_buffer(request.prompt), token_buffer(request.generated)
        limit = self.config.info.max_model_len
        if not prompt:
            raise RejectedError("the prompt is empty")
        if generated and len(generated) >= request.max_tokens:
            raise RejectedError("max_tokens have already been generated")
        if request.needed_length > limit:
            raise RejectedError(
                f"{len(prompt)} prompt tokens and max_tokens of {request.max_tokens} exceed "
                f"this worker's limit of {limit} tokens"
            )
        vocab_size, sampling = self.config.vocab_size, request.sampling
        listed = (token for token in (*sampling.stop_tokens, *dict(sampling.logit_bias)) if not 0 <= token < vocab_size)
        if (token := next(listed, token_outside(prompt + generated, vocab_size))) is not None:
            raise RejectedError(f"token id {token} is outside the vocabulary of {vocab_size}")
        if sampling.min_tokens and len(set(sampling.stop_tokens)) == vocab_size:
            raise RejectedError("min_tokens cannot be reached, since stop_token_ids has every token")

    def submit(
        self, request: GenerateRequest, emit: Callable[[Output], None], now: float, constraint: Constraint | None = None
    ) -> Stream:
        """Queue a checked request. `emit` gets its tokens; the last has `finish`, or is a Failure."""
        prompt = token_buffer(request.prompt)
        keys = Keys(
            prompt + token_buffer(request.generated), self.layout.tokens_per_block, salted(self.scope, request.salt)
        )
        sequence = Sequence(keys, request.sampling, len(prompt), constraint)
        final_length = min(len(prompt) + request.max_tokens, self.config.info.max_model_len)
        self._streams[sequence] = stream = Stream(request, sequence, final_length, emit, now)
        if request.score_prompt and not request.generated:
            sequence.next_to_score = 1
        elif request.remote_prefill and len(sequence.tokens) > 1:
            stream.contexts = list(request.contexts)
            stream.obstacle = self._arrange_transfer(stream)
        self.scheduler.add(sequence)
        return stream

    def end(self, stream: Stream) -> None:
        """Stop a stream at whatever stage it is in. Ending it again does nothing."""
        if self._streams.pop(stream.sequence, None) is not None:
            self.scheduler.finish(stream.sequence)
            if stream.transfer is not None:
                self.actions += stream.transfer.cancel("the request ended")

    def admit(self, now: float) -> None:
        for sequence, lacking in self.scheduler.admit(now):
            stream, uncached = self._streams[sequence], len(sequence.tokens) - sequence.held.written
            if any(lacking):
                self._unasked.append((stream, lacking))
            elif stream.obstacle and uncached > max(1, stream.request.max_local_prefill):
                self._count_failure(stream, stream.obstacle)
            elif sequence.remote and uncached == 1:
                self.totals.add(self.sharding, lacking, [], sequence.held.written)
            stream.obstacle = None
        # Pages must not arrive in a block before what was evicted from it has been copied out.
        if not self.cache.tiers.moves:
            self._ask_contexts(now)

    def on_step(self, step: Step, samples: list[Sample], now: float) -> None:
        self._ask_contexts(now)
        remaining = iter(samples)
        for chunk in step.chunks:
            own = list(islice(remaining, len(chunk.predicted)))
            if chunk.sequence.state is State.RUNNING:
                self.scheduler.advance(chunk.sequence, chunk.end)
                if own:
                    self._take(self._streams[chunk.sequence], own, chunk.end, now)

    def on_event(self, event: LinkEvent, now: float) -> None:
        receptions = self.transfers_concerned(event)
        for reception in receptions:
            self.actions += reception.transfer.on_event(event, now)
            self._settle(reception, now)
        if not receptions:
            self.actions += answer_stranger(event)

    def on_tick(self, now: float) -> None:
        for reception in self.transfers.values():
            self.actions += reception.transfer.on_tick(now)

    def _arrange_transfer(self, stream: Stream) -> str | None:
        """Have the sequence ask its next context worker, or say why it cannot."""
        if not stream.contexts:
            return "no context worker is ready"
        own, context, tokens = self.config.info, stream.contexts[0], len(stream.sequence.tokens) - 1
        if fault := pairing_fault(own, context) or self.sharding_of(context).fault():
            return f"the context worker's {fault}"
        wants_all = own.transfer_all_blocks or context.transfer_all_blocks
        blocks = self.layout.all_blocks(tokens) if wants_all else self.layout.live_blocks(tokens)
        if self.layout.pages_in(blocks) > self.cache.arena.page_count:
            return "with --transfer-all-blocks the prompt does not fit in the KV cache"
        stream.sequence.remote = Remote(stream.request.max_local_prefill, blocks)
        return None

    def _ask_contexts(self, now: float) -> None:
        for stream, lacking in self._unasked:
            if stream.sequence.state is State.RECEIVING:
                self._ask_context(stream, lacking, now)
        self._unasked.clear()

    def _ask_context(self, stream: Stream, lacking: list[list[int]], now: float) -> None:
        sequence, context, size = stream.sequence, stream.contexts.pop(0), self.layout.tokens_per_block
        windows, held = {}, []
        for index, (group, positions) in enumerate(zip(self.layout.groups, lacking, strict=True)):
            hashes = (sequence.keys.up_to(min((at + 1) * size, len(sequence.tokens) - 1)) for at in positions)
            windows[group.label] = WantedBlocks(positions=tuple(positions), hashes=tuple(hashes))
            held += [(index, sequence.held.tables[index].at(position)) for position in positions]
        for index, block in held:
            self.cache.arena.hold(index, block)
        slices = self.slices(self.sharding_of(context), self.sharding, lacking, len(sequence.tokens) - 1)
        pages, addresses = [], (context.address, *context.other_ranks)
        for piece in slices:
            block = sequence.held.tables[piece.group].at(self.sharding.position_of(piece))
            pages.append(self.part(piece, block, piece.receiver, addresses[piece.sender]))
        route = Route(context.address, next(self._transfer_ids))
        stream.transfer = IncomingTransfer(route, tuple(pages), self.config.transfer_timeout_seconds, now)
        self.transfers[route] = Reception(stream, stream.transfer, now, lacking, slices, held)
        request = RequestInfo(
            tokens=sequence.tokens.tobytes(),
            scope=self.scope,
            salt=stream.request.salt,
            request_id=stream.request.request_id,
            tokens_per_block=self.layout.tokens_per_block,
            page_bytes=self.layout.page_bytes,
            other_ranks=self.config.info.other_ranks,
            windows=windows,
        )
        self.actions += stream.transfer.start(request)

    def _settle(self, reception: Reception, now: float) -> None:
        transfer, sequence = reception.transfer, reception.stream.sequence
        # The stream may have gone on to another context worker, while this transfer still drains.
        is_awaited = sequence.state is State.RECEIVING and reception.stream.transfer is transfer
        if is_awaited and transfer.succeeded:
            self.scheduler.advance(sequence, len(sequence.tokens) - 1)
            self.totals.add(self.sharding, reception.positions, reception.slices, len(sequence.tokens) - 1)
            commit = transfer.commit
            rest = max(0.0, now - reception.asked_at - commit.queue_seconds - commit.prefill_seconds)
            sequence.reused, reception.stream.remote_stages = (
                commit.reused_tokens,
                Stages(0, commit.prefill_seconds, rest),
            )
        elif is_awaited and transfer.error is not None:
            reception.stream.transfer = None
            self.scheduler.restart(sequence)
            self._count_failure(
                reception.stream, transfer.error, asks_another=self._arrange_transfer(reception.stream) is None
            )
        if transfer.closed:
            del self.transfers[transfer.route]
            for group, block in reception.held:
                self.cache.arena.release(group, block)

    def _count_failure(self, stream: Stream, reason: str, asks_another: bool = False) -> None:
        self.remote_prefill_failures += 1
        remedy = "asking another context worker" if asks_another else "prefilling locally"
        log.warning("%s, because %s", remedy, reason, extra={"request_id": stream.request.request_id})

    def _report_stages(self, stream: Stream, now: float) -> None:
        _, remote_prefill, transfer = stream.remote_stages or Stages(0, 0, None)
        prefill = remote_prefill + now - (stream.sequence.first_step_at or now)
        self.on_stages(stages := Stages(max(0, now - stream.arrived_at - prefill - (transfer or 0)), prefill, transfer))
        moving = "no transfer" if transfer is None else f"{transfer:.3f} s of transfer"
        message = f"first token after {stages.queue:.3f} s in queues, {prefill:.3f} s of prefill and {moving}"
        log.info("%s", message, extra={"request_id": stream.request.request_id})

    def _fail(self, stream: Stream, reason: str, is_requests_fault: bool = False) -> None:
        self.end(stream)
        stream.emit(Failure(reason=reason, is_requests_fault=is_requests_fault))

    def _take(self, stream: Stream, samples: list[Sample], last_position: int, now: float) -> None:
        if not all(isfinite(sample.logprob) for sample in samples):
            return self._fail(stream, "the model's logits are not finite; try --dtype bfloat16 or float32")
        drawn = samples.pop() if last_position == len(stream.sequence.tokens) else None
        stream.sequence.next_to_score = None if drawn else last_position + 1
        if samples:
            scores = (Token(id=sample.token, logprob=sample.logprob, top=sample.top) for sample in samples)
            stream.emit(PromptScores(tokens=tuple(scores)))
        if drawn:
            if 4 * last_position == len(stream.request.prompt) + len(stream.request.generated):
                self._report_stages(stream, now)
            self._append(stream, drawn)

    def _append(self, stream: Stream, sample: Sample) -> None:
        if stream.sequence.constraint and (fault := stream.sequence.constraint.advance(sample.token)):
            return self._fail(stream, f"the JSON schema is too complex to enforce: {fault}", is_requests_fault=True)
        stream.sequence.tokens.append(sample.token)
        self.generated_tokens += 1
        finish: FinishReason | None = None
        if sample.token in stream.request.sampling.stop_tokens:
            finish = "stop"
        elif len(stream.sequence.tokens) >= stream.final_length:
            finish = "length"
        if finish:
            self.end(stream)
        reused = min(stream.sequence.reused or 0, stream.sequence.prompt_length)
        stream.emit(Token(id=sample.token, logprob=sample.logprob, top=sample.top, finish=finish, reused_tokens=reused))
