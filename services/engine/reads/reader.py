"""Gets a prefix of a sequence from a peer's cache, for a role that then prefills the rest.

1. `offer` lets the scheduler admit the sequence as one that receives that prefix. It does so only if reading is still
   worth it, given what the local cache has by then.
2. `ask` sends a PrefixRequest for the blocks that are missing.
3. On a commit the sequence starts to run. On any failure it goes back in line, as if there had been no holder.

A read is only a short cut, so the reader does not wait for the transfer's timeout. If nothing arrives for half as long
as computing would take, it cancels the read, and asks that holder for no other until the link has let go of this one.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from transom.proto.images import Tile
from transom.proto.prompt import Prompt
from transom.proto.reads import PeerRead, read_fault
from transom.proto.transfer import PrefixRequest
from transom.proto.workers import WorkerInfo
from transom.services.engine.engine import Engine
from transom.services.engine.read_stats import ReadOutcome
from transom.services.engine.reads.costs import ReadCost, read_cost
from transom.services.engine.scheduling.admission import Admission
from transom.services.engine.sequence import RemotePrefill, Sequence
from transom.services.engine.transfers.receiving import Reception, Receptions
from transom.services.engine.transfers.requests import keys_on_link, kv_request
from transom.services.engine.transfers.shapes import sharding_fault
from transom.transceiver.link import LinkEvent, PagesEnded, Route

log = logging.getLogger(__name__)

# A holder first lets its steps in flight end, and a first read also has to connect.
LEAST_PATIENCE_SECONDS = 1.0
PATIENCE_SHARE = 1 / 2
_TIMER_SLACK_SECONDS = 0.01  # A timer can fire a little early.


@dataclass(eq=False)
class _Offer:
    sequence: Sequence
    prompt: Prompt
    request_id: str
    holder: WorkerInfo
    tokens: int
    is_forced: bool
    on_failed: Callable[[], None]
    reception: "PrefixReception | None" = None


class PrefixReception(Reception):
    def __init__(self, engine: Engine, offer: _Offer, missing: list[list[int]], patience: float, now: float) -> None:
        lease = offer.sequence.allocated
        super().__init__(engine, offer.holder, engine.info.local_path, lease, missing, offer.tokens, now)
        self.offer = offer
        self.patience_seconds = patience
        self.heard_at = now
        self.has_timed_out = False


class PrefixReader:
    """A part of a role, which passes it the engine's calls for the sequences that it `has`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._offers: dict[Sequence, _Offer] = {}
        self._receptions: Receptions[PrefixReception] = Receptions(engine, self._settle)

    @property
    def open_transfers(self) -> Mapping[Route, PrefixReception]:
        return self._receptions.by_route

    def has(self, sequence: Sequence) -> bool:
        return sequence in self._offers

    def offer(
        self,
        sequence: Sequence,
        prompt: Prompt,
        read: PeerRead,
        request_id: str,
        on_failed: Callable[[], None] = lambda: None,
    ) -> bool:
        """Offer the scheduler a read for a sequence that it has waiting, under the keys of local KV.

        Returns whether it did. If the read fails, `on_failed` is called once the sequence is back in line.
        """
        if read.holder is None or sequence.next_to_score or not self._can_ask(read.holder.worker):
            return False
        # The last token is always run.
        tokens = sequence.indivisible.round_down(min(read.holder.tokens, len(sequence.tokens) - 1))
        if not tokens or (sequence.needed_from is not None and tokens > sequence.needed_from):
            return False
        offer = _Offer(sequence, prompt, request_id, read.holder.worker, tokens, read.is_forced, on_failed)
        self._offers[sequence] = offer
        blocks = self._engine.layout.live_blocks(tokens)
        sequence.remote_prefill = RemotePrefill(partial(self._is_wanted, offer), blocks, tokens)
        return True

    def on_admitted(self, admission: Admission) -> None:
        if any(admission.missing):
            return
        offer = self._offers.pop(admission.sequence)
        if self._cost(offer, offer.sequence.uncomputed_tokens) is not None:
            self._engine.stats.reads.outcomes[ReadOutcome.DECLINED] += 1

    def ask(self, admission: Admission, now: float) -> None:
        """Start an admitted sequence's read. No step and no copy may touch its missing blocks any more."""
        engine = self._engine
        offer = self._offers[admission.sequence]
        cost = self._cost(offer, offer.sequence.uncached_tokens or 0)
        patience = max(LEAST_PATIENCE_SECONDS, PATIENCE_SHARE * cost.compute_seconds if cost else 0)
        reception = PrefixReception(engine, offer, admission.missing, patience, now)
        if not reception.plan.slice_count:  # It lacks only blocks in which no entry ends, and those hold nothing.
            self._resume(offer)
            return
        offer.reception = reception
        self._receptions.start(reception, self._request(offer, reception.wanted))
        engine.tick_after(patience + _TIMER_SLACK_SECONDS)

    def cancel(self, sequence: Sequence) -> None:
        """Call this for each sequence that ends."""
        offer = self._offers.pop(sequence, None)
        if offer is not None and offer.reception is not None:
            self._engine.link_actions += offer.reception.transfer.cancel("the request ended")

    def on_link_event(self, event: LinkEvent, now: float) -> bool:
        """Returns whether the event concerned a read."""
        if not self.open_transfers:
            return False
        if isinstance(event, PagesEnded):
            # Transfers from one peer share a connection, so a read that queues behind another is not stuck.
            for route, reception in self.open_transfers.items():
                if route.peer == event.route.peer:
                    reception.heard_at = now
        return self._receptions.on_link_event(event, now)

    def on_tick(self, now: float) -> None:
        self._receptions.on_tick(now)
        for reception in self.open_transfers.values():
            if self._is_awaited(reception) and now - reception.heard_at >= reception.patience_seconds:
                reception.has_timed_out = True
                reason = f"the holder sent nothing for {reception.patience_seconds:.3g} s"
                self._engine.link_actions += reception.transfer.cancel(reason)
                self._settle(reception, now)

    def _can_ask(self, holder: WorkerInfo) -> bool:
        engine = self._engine
        if read_fault(engine.info, holder) or sharding_fault(engine, holder, engine.info.drafter is not None):
            return False
        return not self._is_silent(holder)

    def _is_silent(self, holder: WorkerInfo) -> bool:
        return any(each.has_timed_out and route.peer == holder.address for route, each in self.open_transfers.items())

    def _is_wanted(self, offer: _Offer, uncached_tokens: int, received_tokens: int) -> bool:
        cost = self._cost(offer, uncached_tokens)
        return cost is not None and (offer.is_forced or cost.is_worth_reading) and not self._is_silent(offer.holder)

    def _cost(self, offer: _Offer, uncached_tokens: int) -> ReadCost | None:
        engine = self._engine
        token_seconds = engine.stats.prefill_token.seconds or offer.holder.status.token_seconds
        specs = (group.spec for group in engine.layout.groups)
        cached_tokens = len(offer.sequence.tokens) - uncached_tokens
        rates = engine.stats.reads.rates
        return read_cost(rates, token_seconds, specs, engine.layout.tokens_per_block, cached_tokens, offer.tokens)

    def _request(self, offer: _Offer, wanted: list[list[int]]) -> PrefixRequest:
        engine, prompt = self._engine, offer.prompt
        path = engine.info.local_path
        keys = keys_on_link(engine, prompt, path, offer.sequence.keys)
        blocks = kv_request(engine, offer.holder, path, wanted, keys, offer.tokens, offer.request_id)
        end = offer.tokens + 1
        tiles = tuple(
            Tile(start=tile.start, tokens=min(tile.end, end) - tile.start, pixels=b"", digest=tile.digest)
            for tile in offer.sequence.tiles_in(0, end)
        )
        tokens = prompt.tokens[:end].tobytes()
        return PrefixRequest(**dict(blocks), tokens=tokens, salt=prompt.salt, tiles=tiles, adapter=prompt.adapter)

    def _is_awaited(self, reception: PrefixReception) -> bool:
        """The sequence may have ended, or gone on without the read, while its transfer still drains."""
        return self._offers.get(reception.offer.sequence) is reception.offer

    def _settle(self, reception: PrefixReception, now: float) -> None:
        if not self._is_awaited(reception):
            return
        if reception.transfer.succeeded:
            self._resume(reception.offer)
            blocks = sum(map(len, reception.wanted))
            size_bytes = sum(reception.plan.group_bytes)
            self._engine.stats.reads.add_received(blocks, size_bytes, now - reception.asked_at, now)
        elif reception.transfer.error is not None:
            self._give_up(reception)

    def _resume(self, offer: _Offer) -> None:
        del self._offers[offer.sequence]
        self._engine.scheduler.advance(offer.sequence, offer.tokens)
        offer.sequence.reused_tokens = offer.tokens

    def _give_up(self, reception: PrefixReception) -> None:
        offer, transfer = reception.offer, reception.transfer
        if reception.has_timed_out:
            outcome = ReadOutcome.TIMED_OUT
        else:
            outcome = ReadOutcome.REFUSED if transfer.was_refused else ReadOutcome.FAILED
        self._engine.stats.reads.outcomes[outcome] += 1
        # A refusal is routine, since a holder is named by what it had a moment ago.
        level = logging.INFO if transfer.was_refused else logging.WARNING
        log.log(level, "a prefix was not read, because %s", transfer.error, extra={"request_id": offer.request_id})

        del self._offers[offer.sequence]
        self._engine.scheduler.requeue(offer.sequence)
        offer.on_failed()
