"""Follows a scheduler's sequences, and reads and writes the store for them."""

from dataclasses import dataclass

from transom.services.engine.scheduling.scheduler import Scheduler
from transom.services.engine.sequence import Sequence, State
from transom.services.engine.store.entries import FEWEST_TOKENS
from transom.services.engine.store.jobs import Driver
from transom.services.engine.store.lookups import Lookups
from transom.services.engine.store.patience import Patience
from transom.services.engine.store.reader import Reader
from transom.services.engine.store.selection import keep_first_units, select
from transom.services.engine.store.totals import ReadOutcome, Totals
from transom.services.engine.store.writer import Writer
from transom.services.kvcache.lease import Lease
from transom.services.kvcache.planning import Plan
from transom.services.kvcache.tiers import Chore, CopyIn, CopyOut


@dataclass
class _Progress:
    """Of an admitted sequence."""

    known_tokens: int
    """The store has been offered these, by this worker or by the peer that sent them."""
    overwrites: bool
    """A read of it has failed, so what the store has of it is suspect."""


class StoreTier:
    """The scheduler's `OutsideStore`."""

    def __init__(self, scheduler: Scheduler, driver: Driver, patience: Patience) -> None:
        self.totals = Totals()
        self._cache = scheduler.cache
        self._lookups = Lookups(self._cache.layout, driver, patience, self.totals, scheduler.reconsider)
        self.reader = Reader(scheduler, driver, patience, self.totals, self._on_read_ended)
        self.writer = Writer(self._cache, driver, self.totals)
        self._offer: tuple[Plan, int] | None = None
        """The last plan that it has made, and the number of tokens that this was to improve on."""
        self._arrivals: list[Sequence] = []
        self._failed: set[Sequence] = set()
        self._progress: dict[Sequence, _Progress] = {}
        self._prompt_ends: dict[Sequence, int] = {}
        """Of the generating sequences whose prompts have yet to be written."""

    def search_for_arrivals(self, now: float) -> None:
        """Begin while the step in flight runs, so that a miss seldom costs a sequence a step."""
        arrivals, self._arrivals = self._arrivals, []
        for sequence in arrivals:
            remote = sequence.remote_prefill
            may_compute = remote is None or remote.tokens is not None
            if may_compute and sequence.state is State.WAITING and self._lookups.has_room:
                planner = self._cache.planner
                hit = planner.match(sequence.keys, sequence.longest_hit, None, sequence.indivisible, is_estimate=True)
                peers_tokens = 0 if remote is None else remote.tokens or 0
                self.must_wait(sequence, hit.tokens, max(hit.tokens, peers_tokens), now)

    def poll(self, now: float) -> None:
        """Act on the jobs that have ended, on deadlines, and on the prompts that have been computed."""
        self.search_for_arrivals(now)
        self._lookups.poll(now)
        self.reader.poll(now)
        for sequence, prompt_end in list(self._prompt_ends.items()):
            if _has_published(sequence.allocated, prompt_end):
                del self._prompt_ends[sequence]
                self._write(sequence, sequence.allocated, prompt_end)
        self.writer.poll(now)

    def on_moves_made(self, moves: list[Chore]) -> None:
        for move in moves:
            if isinstance(move, CopyIn):
                self.reader.on_copied(move)
            elif isinstance(move, CopyOut):
                self.writer.on_copied(move)

    # For the scheduler

    def on_arrival(self, sequence: Sequence) -> None:
        if sequence.longest_hit >= FEWEST_TOKENS:
            self._arrivals.append(sequence)

    def must_wait(self, sequence: Sequence, cached_tokens: int, offered_tokens: int, now: float) -> bool:
        if sequence.longest_hit - offered_tokens < FEWEST_TOKENS:
            return False
        return self._lookups.must_wait(sequence, cached_tokens, now)

    def plan(self, sequence: Sequence, offered_tokens: int) -> Plan | None:
        found = self._lookups.found_for(sequence)
        if found is None or found.tokens - offered_tokens < FEWEST_TOKENS:
            return None
        blocks = self._cache.layout.live_blocks(found.tokens)
        needed_from = len(sequence.tokens) if sequence.needed_from is None else sequence.needed_from
        plan = self._cache.planner.plan_receive(sequence.keys, blocks, found.tokens, needed_from, sequence.indivisible)
        if not any(plan.missing):
            return None
        self._offer = plan, offered_tokens
        return plan

    def on_admitted(self, sequence: Sequence, plan: Plan) -> bool:
        offer, self._offer = self._offer, None
        found = self._lookups.found_for(sequence)
        self._lookups.forget(sequence)
        is_own_plan = offer is not None and offer[0] is plan
        if offer is not None and found is not None and is_own_plan:
            self.reader.start(sequence, found, plan.missing, cached_tokens=offer[1])

        keep_first_units(self._cache.layout, sequence.allocated)
        is_sent_by_peer = any(plan.missing) and not is_own_plan
        self._progress[sequence] = _Progress(plan.tokens if is_sent_by_peer else 0, sequence in self._failed)
        self._failed.discard(sequence)
        if sequence.sampling is not None:
            self._prompt_ends[sequence] = len(sequence.tokens) - 1
        return is_own_plan

    def on_released(self, sequence: Sequence, lease: Lease) -> None:
        prompt_end = self._prompt_ends.pop(sequence, None)
        if prompt_end is not None and prompt_end < lease.publishable:
            self._write(sequence, lease, prompt_end)
        self._write(sequence, lease, lease.publishable)
        del self._progress[sequence]

    def on_finished(self, sequence: Sequence) -> None:
        self._lookups.forget(sequence)
        self._failed.discard(sequence)

    def _on_read_ended(self, sequence: Sequence, outcome: ReadOutcome) -> None:
        if outcome != "complete":
            self._lookups.rule_out(sequence)
        if outcome == "failed":
            self._failed.add(sequence)

    def _write(self, sequence: Sequence, lease: Lease, length: int) -> None:
        progress = self._progress[sequence]
        if length > max(progress.known_tokens, FEWEST_TOKENS - 1):
            candidates = select(self._cache, lease, length, progress.known_tokens)
            self.writer.write(candidates, lease.retention, progress.overwrites)
            progress.known_tokens = length


def _has_published(lease: Lease, prompt_end: int) -> bool:
    """Whether the prefix tree has got all that it is going to get of a prompt."""
    return lease.publishable >= prompt_end and not lease.snapshot_lengths and not lease.unpublished_snapshots
