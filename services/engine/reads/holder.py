"""The role that every worker has: it answers a PrefixRequest out of its cache, and computes nothing.

    PrefixRequest ──▶ find the blocks ──▶ (read the disk) ──▶ lend them ──▶ fence ──▶ send ──▶ Commit

A read never waits for room, and never takes any that the worker's own sequences will need. It is refused instead, and
the reader computes. So two workers that read from each other cannot deadlock.
"""

import logging
from collections.abc import Collection, Mapping
from functools import partial

from transom.proto.capabilities import Capability
from transom.proto.prompt import Prompt
from transom.proto.transfer import PrefixRequest, Refuse
from transom.services.engine.engine import Engine
from transom.services.engine.reads.loan import Loan, Wanted, find_blocks, only_on_disk, pages_to_lend
from transom.services.engine.reads.validation import request_fault
from transom.services.engine.scheduling.admission import Admission
from transom.services.engine.scheduling.decode_batch import Slots
from transom.services.engine.sequence import Chunk
from transom.services.engine.step import Sample, Samples
from transom.services.engine.transfers.sending import Deliveries, Delivery
from transom.services.engine.transfers.validation import hash_fault, plan_fault
from transom.services.kvcache.keys import Keys, prompt_keys
from transom.services.kvcache.tiers import Entry, Fetch
from transom.transceiver.link import LinkAction, LinkEvent, MessageReceived, Route, SendMessage
from transom.transceiver.outgoing import answer_unknown_transfer
from transom.transceiver.plan import Side

log = logging.getLogger(__name__)


class PrefixDelivery(Delivery):
    """The answer to a PrefixRequest."""

    def __init__(self, engine: Engine, route: Route, request: PrefixRequest, keys: list[Keys], now: float) -> None:
        super().__init__(engine, route, request, request.prefix_length, now)
        self.keys = keys
        """All under which this worker may keep the prefix."""
        self.loan: Loan | None = None

    @property
    def held_blocks(self) -> list[tuple[int, int]]:
        return super().held_blocks + (self.loan.held_blocks if self.loan else [])

    def own_positions(self) -> list[list[int]]:
        """For each group that travels, the positions of this worker's blocks that have the wanted tokens."""
        side = Side(is_sender=True, peer_addresses=())
        return [
            list(dict.fromkeys(self.plan.positions(side, group, range(len(stretches))).tolist()))
            for group, stretches in enumerate(self.plan.stretches)
        ]


class PrefixHolder:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._deliveries: Deliveries[PrefixDelivery] = Deliveries(engine, self._settle)
        self._on_disk: tuple[PrefixDelivery, Fetch] | None = None
        """The one read that waits for the disk, which bounds the memory that is taken."""

    @property
    def capabilities(self) -> Collection[Capability]:
        return (Capability.PEER_READS,) if self._engine.cache.allows_reuse else ()

    @property
    def open_transfers(self) -> Mapping[Route, PrefixDelivery]:
        return self._deliveries.by_route

    def on_admitted(self, admission: Admission) -> None:
        """A holder has no sequences."""

    def on_blocks_quiet(self, admission: Admission, now: float) -> None:
        """A holder has no sequences."""

    def on_chunk_left_stage(self, chunk: Chunk, stage: int, now: float) -> None:
        """A holder has no sequences."""

    def on_chunk_computed(self, chunk: Chunk, samples: list[Sample], now: float) -> None:
        """A holder has no sequences."""

    def on_tokens_sampled(self, slots: Slots, samples: Samples, now: float) -> None:
        """A holder has no sequences."""

    def on_link_event(self, event: LinkEvent, now: float) -> bool:
        if self._deliveries.on_link_event(event, now):
            return True
        if not (isinstance(event, MessageReceived) and isinstance(event.message, PrefixRequest)):
            return False
        fault = self._try_to_accept(event.route, event.message, now)
        if fault:
            log.info("refused a read: %s", fault, extra={"request_id": event.message.request_id})
            self._engine.link_actions.append(SendMessage(event.route, Refuse(reason=fault)))
        return True

    def answer_unknown_transfer(self, event: LinkEvent) -> list[LinkAction]:
        return answer_unknown_transfer(event)

    def on_tick(self, now: float) -> None:
        self._go_on_after_disk(now)
        self._deliveries.on_tick(now)

    def _try_to_accept(self, route: Route, request: PrefixRequest, now: float) -> str | None:
        """Returns why the request is refused, if it is."""
        engine = self._engine
        most_reads = engine.scheduler.limits.transfers
        if len(self._deliveries.by_route) >= most_reads:
            return f"it is answering {most_reads} reads already"
        prompt = request.prompt()
        fault = request_fault(engine, request, prompt)
        if fault:
            return fault

        keys = self._own_keys(prompt, request.has_draft)
        readers_keys = keys[0]
        if engine.info.drafter is not None or request.tokens_per_block != readers_keys.tokens_per_block:
            readers_keys = prompt_keys(prompt, request.scope, request.tokens_per_block)
        fault = hash_fault(request, readers_keys, request.prefix_length)
        if fault:
            return fault

        self._go_on_after_disk(now)
        delivery = PrefixDelivery(engine, route, request, keys, now)
        fault = plan_fault(delivery.plan) or self._try_to_lend(delivery, fetched=None)
        if fault:
            return fault
        self._deliveries.add(delivery)
        return None

    def _own_keys(self, prompt: Prompt, has_draft: bool) -> list[Keys]:
        """Never those of narrowed KV. A reader without a drafter does not mind if a drafter's blocks hold zeros."""
        info = self._engine.info
        paths = [info.local_path]
        if info.drafter is not None and not has_draft:
            paths.append(info.local_path._replace(lacks_draft=True))
        return [prompt_keys(prompt, info.scope(path), info.tokens_per_block, info.looks_ahead) for path in paths]

    def _try_to_lend(self, delivery: PrefixDelivery, fetched: dict[Entry, bytes] | None) -> str | None:
        """Get the blocks ready to be sent, or return why that cannot be. `fetched` is None before the disk is read."""
        cache = self._engine.cache
        wanted = self._find(delivery)
        if wanted is None:
            return f"it does not have the first {delivery.tokens} tokens"
        pages = pages_to_lend(cache, wanted)
        if pages and pages > self._spare_pages():
            return "its own requests need the room"

        unread = [entry for entry in only_on_disk(cache, wanted) if entry not in (fetched or {})]
        if not unread:
            delivery.loan = Loan(cache, wanted, fetched or {})
            self._engine.fence(partial(self._send, delivery, delivery.loan))
        elif fetched is None and self._on_disk is None:
            fetch = Fetch(unread)
            self._on_disk = (delivery, fetch)
            cache.tiers.moves.append(fetch)
        else:
            return "the prefix is on its disk, which is busy"
        return None

    def _find(self, delivery: PrefixDelivery) -> Wanted | None:
        positions = delivery.own_positions()
        found = (find_blocks(self._engine.cache, keys, delivery.tokens, positions) for keys in delivery.keys)
        return next(filter(None, found), None)

    def _spare_pages(self) -> int:
        """The available pages, less those that admitted sequences need for their prompts and for one block more."""
        scheduler, layout = self._engine.scheduler, self._engine.layout
        pages = self._engine.cache.arena.available_pages
        for sequence in scheduler.running + scheduler.receiving:
            needed = layout.peak_pages(len(sequence.tokens) + layout.tokens_per_block)
            pages -= max(0, needed - sequence.allocated.pages)
        return pages

    def _go_on_after_disk(self, now: float) -> None:
        if self._on_disk is None:
            return
        delivery, fetch = self._on_disk
        if fetch.payloads is None:
            return
        self._on_disk = None
        for entry in fetch.entries:
            if entry not in fetch.payloads:
                self._engine.cache.tiers.drop_from_disk(entry)
        if delivery.transfer.error is None:
            fault = self._try_to_lend(delivery, fetch.payloads)
            if fault:
                self._deliveries.abort(delivery, fault, now)

    def _send(self, delivery: PrefixDelivery, loan: Loan, now: float) -> None:
        if delivery.transfer.error is None:
            delivery.send_written(loan.tables, delivery.tokens, now)
        loan.release()  # What is in flight has references of its own.

    def _settle(self, delivery: PrefixDelivery, now: float) -> None:
        if delivery.transfer.error is not None and delivery.loan is not None:
            delivery.loan.release()
        if delivery.transfer.committed:
            self._engine.stats.reads.sent_bytes += sum(delivery.plan.group_bytes)
