"""Answers a RequestInfo: prefills all but the last token, and sends each block once it is written."""

import logging
from collections import deque
from dataclasses import dataclass, field

from transom.proto.tokens import Tokens, token_buffer, token_outside
from transom.proto.transfer import Commit, Refuse, RequestInfo
from transom.services.engine.role import Role
from transom.services.engine.scheduler import Sequence, State
from transom.services.engine.step import Sample, Step
from transom.services.kvcache.keys import Keys, salted
from transom.transceiver.link import LinkEvent, MessageReceived, PagesEnded, Route, SendMessage
from transom.transceiver.outgoing import OutgoingTransfer, answer_stranger
from transom.transceiver.slices import Sharding, Slice

log = logging.getLogger(__name__)


@dataclass
class Prefill:
    sequence: Sequence
    transfer: OutgoingTransfer
    receiver: Sharding
    addresses: tuple[bytes, ...]
    """Of the receiver's ranks."""
    positions: list[tuple[int, ...]]
    slices: list[Slice]
    unsent: deque[int]
    """Numbers of slices, earliest tokens first."""
    request_id: str
    asked_at: float
    last_sent_at: float = 0.0
    held: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The group and block of each page in flight, which outlives its window and its sequence."""


class ContextRole(Role[Prefill]):
    def admit(self, now: float) -> None:
        self.scheduler.admit(now)

    def on_step(self, step: Step, samples: list[Sample], now: float) -> None:
        prefills = {prefill.sequence: prefill for prefill in self.transfers.values()}
        for sequence, _, end in step.chunks:
            if sequence.state is State.RUNNING:
                self._send_written(prefills[sequence], end, now)
                self.scheduler.advance(sequence, end)
                if not prefills[sequence].unsent:
                    self.scheduler.finish(sequence)

    def on_event(self, event: LinkEvent, now: float) -> None:
        if prefills := self.transfers_concerned(event):
            if isinstance(event, PagesEnded):
                self._release_sent(prefills[0], event, now)
            for prefill in prefills:
                self.actions += prefill.transfer.on_event(event, now)
                self._settle(prefill, now)
        elif isinstance(event, MessageReceived) and isinstance(event.message, RequestInfo):
            self._accept(event.route, event.message, now)
        else:
            self.actions += answer_stranger(event)

    def on_tick(self, now: float) -> None:
        for prefill in self.transfers.values():
            self.actions += prefill.transfer.on_tick(now)

    def _accept(self, route: Route, request: RequestInfo, now: float) -> None:
        tokens = token_buffer(request.tokens)[:-1]
        receiver = self.sharding_of(request)
        if reason := self._fault_in(request, tokens, receiver):
            return self._refuse(route, request, reason)
        size, scope = self.layout.tokens_per_block, salted(self.scope, request.salt)
        keys = Keys(tokens, size, scope)
        their_keys = keys if receiver.tokens_per_block == size else Keys(tokens, receiver.tokens_per_block, scope)
        if reason := _wrong_hash(request, their_keys):
            return self._refuse(route, request, reason)
        positions = [request.windows[group.label].positions for group in self.layout.groups]
        slices = self.slices(self.sharding, receiver, positions, len(tokens))
        unsent = deque(sorted(range(len(slices)), key=lambda number: slices[number].tokens.start))
        # The most tokens at which each window still has its first wanted block.
        reaches = [
            (some[0] * receiver.tokens_per_block // size + 1) * size + group.window - 2
            for some, group in zip(positions, self.layout.groups, strict=True)
            if some and group.window is not None
        ]
        sequence = Sequence(keys, needed_from=min(reaches, default=None))
        transfer = OutgoingTransfer(route, len(slices), self.config.transfer_timeout_seconds, now)
        self.transfers[route] = Prefill(
            sequence,
            transfer,
            receiver,
            (route.peer, *request.other_ranks),
            positions,
            slices,
            unsent,
            request.request_id,
            now,
        )
        self.scheduler.add(sequence)

    def _refuse(self, route: Route, request: RequestInfo, reason: str) -> None:
        log.warning("refused a prefill: %s", reason, extra={"request_id": request.request_id})
        self.actions.append(SendMessage(route, Refuse(reason=reason)))

    def _fault_in(self, request: RequestInfo, tokens: Tokens, receiver: Sharding) -> str | None:
        layout, limit = self.layout, self.config.info.max_model_len
        labels = [group.label for group in layout.groups]
        if request.scope != self.scope:
            return "the two workers differ in config, weights or dtype"
        if fault := receiver.fault():
            return fault
        page_bytes = len(receiver.heads_of(0)) * receiver.tokens_per_block * layout.head_token_bytes
        if request.page_bytes != page_bytes:
            return f"page_bytes is {request.page_bytes}, not {page_bytes}"
        if sorted(request.windows) != sorted(labels):
            return f"the windows are not {' and '.join(labels)}"
        if len(tokens) >= limit:
            return f"the prompt has {len(tokens) + 1} tokens, and this worker's limit is {limit}"
        if (token := token_outside(tokens, self.config.vocab_size)) is not None:
            return f"token id {token} is outside the vocabulary"
        if not any(wanted.positions for wanted in request.windows.values()):
            return "no block is asked for"
        return None

    def _send_written(self, prefill: Prefill, computed: int, now: float) -> None:
        sequence, unsent = prefill.sequence, prefill.unsent
        is_last_chunk = computed == len(sequence.tokens)
        written = self.layout.blocks_for(computed) if is_last_chunk else computed // self.layout.tokens_per_block
        pages = {}
        while unsent and (position := self.sharding.position_of(piece := prefill.slices[unsent[0]])) < written:
            number, block = unsent.popleft(), sequence.held.tables[piece.group].at(position)
            pages[number] = self.part(piece, block, piece.sender, prefill.addresses[piece.receiver])
            prefill.held[number] = (piece.group, block)
            self.cache.arena.hold(piece.group, block)
        if pages:
            prefill.last_sent_at = now
            began_at = sequence.first_step_at or now
            times = {"queue_seconds": began_at - prefill.asked_at, "prefill_seconds": now - began_at}
            prefill.transfer.commit = Commit(reused_tokens=sequence.reused or 0, **times)
            self.actions += prefill.transfer.send(pages, now)

    def _release_sent(self, prefill: Prefill, event: PagesEnded, now: float) -> None:
        for number in event.numbers:
            self.cache.arena.release(*prefill.held.pop(number))
        for route, other in self.transfers.items():
            if route.peer == event.route.peer:
                other.transfer.on_peer_progress(now)

    def _settle(self, prefill: Prefill, now: float) -> None:
        transfer = prefill.transfer
        if transfer.error is not None:
            self.scheduler.finish(prefill.sequence)
        if transfer.closed:
            del self.transfers[transfer.route]
            if transfer.committed:
                self.costs.transfer.add(now - prefill.last_sent_at)
                self.totals.add(prefill.receiver, prefill.positions, prefill.slices, len(prefill.sequence.tokens))
                self.totals.sending_seconds += transfer.sending_seconds
                tokens, blocks, commit = len(prefill.sequence.tokens), sum(map(len, prefill.positions)), transfer.commit
                outcome = f"sent {blocks} blocks for {tokens} tokens, {commit.reused_tokens} of them cached"
            else:
                outcome = f"a prefill ended early: {transfer.error}"
            log.info("%s", outcome, extra={"request_id": prefill.request_id})


def _wrong_hash(request: RequestInfo, keys: Keys) -> str | None:
    size, length = keys.tokens_per_block, len(keys.tokens)
    keys.whole(0, length // size)
    for label, wanted in request.windows.items():
        for position, key in zip(wanted.positions, wanted.hashes, strict=True):
            if position * size >= length or keys.up_to(min(length, (position + 1) * size)) != key:
                return f"the hash of block {position} in window {label} does not match the tokens"
    return None
