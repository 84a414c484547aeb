"""Gives waiting sequences their first blocks, in the order of fairness.py.

A sequence needs a place in the batch, pages, a slot for its adapter if it has one, and for a remote prefill a transfer
slot. One that lacks any of these is passed by those that do not. For a place or for pages, it may preempt the choices
of a request that has many, and a trial may preempt any.

A sequence gets blocks chunk by chunk, but the pages that the rest of its prompt will need are reserved from the start:
admitting others into them would only lead to preemptions.

Planning a long prompt takes milliseconds, so one that did not fit is planned again only once it might. And after a
round that admits nobody, there is no other until something has happened that could change its outcome: more pages are
available, a disk read has ended, or `reconsider` is called.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from transom.services.engine.offload.prefetch import DiskPrefetcher
from transom.services.engine.scheduling.adapter_slots import AdapterSlots
from transom.services.engine.scheduling.fairness import (
    Places,
    admission_order,
    is_overdue,
    next_to_give_way,
    should_give_way,
)
from transom.services.engine.scheduling.limits import Limits
from transom.services.engine.scheduling.outside_store import OutsideStore
from transom.services.engine.scheduling.queues import Queues
from transom.services.engine.sequence import RemotePrefill, Sequence, State
from transom.services.kvcache.manager import CacheManager
from transom.services.kvcache.matching import ESTIMATE_REACH_TOKENS
from transom.services.kvcache.planning import Plan
from transom.services.models.adapters.adapter import Adapter

# Looking for choices to preempt takes a pass over the batch, so a round gives that up after this many failures.
MOST_FAILED_DISPLACEMENTS = 4
# This share of the transfer slots is kept for prompts that fit in one step.
SHORT_TRANSFERS_SHARE = 1 / 8


class Admission(NamedTuple):
    sequence: Sequence
    missing: list[list[int]]
    """For each group, the positions of the blocks that a peer is to fill. All are empty if no peer is to."""


class _Conditions(NamedTuple):
    """What a round depends on, and can change without the scheduler's doing."""

    available_pages: int
    is_reading_disk: bool

    def are_no_better_than(self, earlier: "_Conditions") -> bool:
        return self.available_pages <= earlier.available_pages and self.is_reading_disk == earlier.is_reading_disk


class Admitter:
    def __init__(
        self,
        cache: CacheManager,
        adapters: AdapterSlots,
        queues: Queues,
        limits: Limits,
        preempt: Callable[[Sequence], None],
    ) -> None:
        self.store: OutsideStore | None = None
        self._cache = cache
        self._adapters = adapters
        self._queues = queues
        self._limits = limits
        self._preempt = preempt
        self._prefetcher = DiskPrefetcher(cache.tiers, limits.disk_wait_seconds)
        self._fruitless_under: _Conditions | None = None
        # These are counted anew for each round.
        self._places: Places = Counter()
        self._reserved_pages = 0
        self._failed_displacements = 0
        self._admissions: list[Admission] = []

    def reconsider(self) -> None:
        """Call this when a sequence has arrived, or has changed its state."""
        self._fruitless_under = None

    def on_prompt_cached(self, sequence: Sequence) -> None:
        """Waiting sequences that have this one's first new block may now share its blocks, and need fewer pages."""
        block_size = self._cache.layout.tokens_per_block
        cached_before = len(sequence.tokens) - (sequence.uncached_tokens or 0)
        start = cached_before - cached_before % block_size
        new_block = slice(start, start + block_size)
        for each in self._queues.waiting:
            if each.pages_to_start > 0 and each.tokens[new_block] == sequence.tokens[new_block]:
                each.pages_to_start -= sequence.allocated.pages
        self.reconsider()

    def admit(self, now: float) -> list[Admission]:
        """Give blocks to as many waiting sequences as fit."""
        conditions = _Conditions(self._cache.arena.available_pages, self._prefetcher.is_reading(now))
        self._prefetcher.settle()
        if not self._queues.waiting:
            return []
        if self._fruitless_under is not None and conditions.are_no_better_than(self._fruitless_under):
            return []

        self._fruitless_under = conditions
        self._admissions = []
        self._run_round(now)
        if self._admissions:
            self.reconsider()
        return self._admissions

    def _run_round(self, now: float) -> None:
        admitted = self._queues.running + self._queues.receiving
        self._places = Counter(sequence.parent for sequence in admitted)
        self._failed_displacements = 0
        trials = [sequence for sequence in self._queues.waiting if sequence.is_on_trial]
        if self._is_closed() and not trials:
            return
        self._reserved_pages = sum(map(self._pages_reserved_for, admitted))

        for sequence in filter(self._may_start, trials):
            self._try_to_admit(sequence, now)
        for sequence in admission_order(self._queues.waiting, self._places, self._uncached_tokens):
            if self._is_closed():
                return
            if not sequence.is_on_trial and self._may_start(sequence):
                self._try_to_admit(sequence, now)
                if self._is_starved_of_pages(sequence):
                    return

    def _try_to_admit(self, sequence: Sequence, now: float) -> None:
        plan = None
        if self._pages_short(sequence) <= 0:
            plan = self._plan(sequence, now)
            if plan is None:
                return
        if not self._fits(sequence) and self._displace_others_for(sequence):
            plan = self._plan(sequence, now)
        if plan is not None and self._fits(sequence):
            self._allocate(sequence, plan)

    def _fits(self, sequence: Sequence) -> bool:
        return self._pages_short(sequence) <= 0 and not self._is_batch_full()

    def _is_starved_of_pages(self, sequence: Sequence) -> bool:
        """Whether it is overdue, and kept out only by those that have passed it. Then no more of them may."""
        if sequence.state is not State.WAITING or not is_overdue(sequence):
            return False
        admitted = self._queues.running + self._queues.receiving
        younger = [each for each in admitted if each.arrival > sequence.arrival]
        their_pages = sum(each.allocated.pages + self._pages_reserved_for(each) for each in younger)
        return 0 < self._pages_short(sequence) <= their_pages

    # Places and transfer slots

    def _is_batch_full(self) -> bool:
        return len(self._queues.running) + len(self._queues.receiving) >= self._limits.sequences

    def _has_one_place_each(self) -> bool:
        return len(self._places) == len(self._queues.running) + len(self._queues.receiving)

    def _is_closed(self) -> bool:
        return self._is_batch_full() and self._has_one_place_each()

    def _may_start(self, sequence: Sequence) -> bool:
        """The checks that are quicker than planning."""
        if self._is_batch_full() and not self._could_displace(sequence):
            return False
        if sequence.adapter is not None and not self._adapters.has_slot_for(sequence.adapter, self._overdue_adapter()):
            return False
        if sequence.remote_prefill is None or self._has_transfer_slot(sequence):
            return True
        return not self._is_wanted(sequence.remote_prefill, sequence)

    def _overdue_adapter(self) -> Adapter | None:
        oldest = self._queues.waiting[0]
        return oldest.adapter if is_overdue(oldest) else None

    def _is_wanted(self, remote: RemotePrefill, sequence: Sequence) -> bool:
        uncached_tokens = self._uncached_tokens(sequence)
        return remote.is_wanted(uncached_tokens, sequence.received_tokens)

    def _could_displace(self, sequence: Sequence) -> bool:
        if sequence.is_on_trial:
            return True
        if self._failed_displacements >= MOST_FAILED_DISPLACEMENTS or self._has_one_place_each():
            return False
        return should_give_way(max(self._places.values()), self._places[sequence.parent])

    def _has_transfer_slot(self, sequence: Sequence) -> bool:
        free_slots = self._limits.transfers - len(self._queues.receiving)
        if free_slots > int(self._limits.transfers * SHORT_TRANSFERS_SHARE):
            return True
        is_short = self._uncached_tokens(sequence) <= self._limits.tokens_per_step
        return free_slots > 0 and (is_short or is_overdue(sequence))

    def _uncached_tokens(self, sequence: Sequence) -> int:
        """An estimate, since the cache is looked at only once."""
        if sequence.uncached_tokens is None:
            length = len(sequence.tokens)
            longest_hit = (sequence.next_to_score or length) - 1
            hit = self._cache.planner.match(sequence.keys, longest_hit, None, sequence.indivisible, is_estimate=True)
            return self._note_hit(sequence, hit.tokens)
        return sequence.uncached_tokens

    def _note_hit(self, sequence: Sequence, cached_tokens: int) -> int:
        """Remember what the cache has of a sequence, for the rounds that pass it by. Returns its uncached tokens."""
        sequence.received_tokens = self._cache.planner.received_tokens(sequence.keys)
        sequence.uncached_tokens = len(sequence.tokens) - cached_tokens
        return sequence.uncached_tokens

    # Making room

    def _displace_others_for(self, sequence: Sequence) -> bool:
        """Preempt the sequences that should give way, if that makes the sequence fit. Returns whether it did."""
        if not self._could_displace(sequence):
            return False
        victims = self._victims_for(sequence)
        self._failed_displacements += not victims
        for victim in victims:
            self._reserved_pages -= self._pages_reserved_for(victim)
            self._places[victim.parent] -= 1
            self._preempt(victim)
        return bool(victims)

    def _victims_for(self, sequence: Sequence) -> list[Sequence]:
        pages_short = self._pages_short(sequence)
        # One that has just been admitted has not been announced to its role yet.
        just_admitted = {admission.sequence for admission in self._admissions}
        running = [each for each in self._queues.running if each not in just_admitted]
        places = self._places.copy()
        victims: list[Sequence] = []
        while pages_short > 0 or not victims:
            victim = next_to_give_way(sequence, running, places)
            if victim is None:
                return []
            victims.append(victim)
            running.remove(victim)
            places[victim.parent] -= 1
            pages_short -= self._unshared_pages(victim) + self._pages_reserved_for(victim)
        return victims

    # Blocks

    def _plan(self, sequence: Sequence, now: float) -> Plan | None:
        """Make a plan, and note how many pages the sequence would need to get through its prompt by it."""
        plan = self._choose_sources(sequence, now)
        if plan is not None:
            pages_to_reserve = self._pages_still_needed(sequence, self._cache.layout.pages_in(plan.positions))
            sequence.pages_to_start = max(plan.pages, plan.pages - plan.borrowed_pages + pages_to_reserve)
        return plan

    def _choose_sources(self, sequence: Sequence, now: float) -> Plan | None:
        """Work out where the sequence's KV is to come from. None means that it waits for a tier, or a slot."""
        from_disk = self._prefetcher.blocks_read_for(sequence, now)
        if from_disk is None and sequence.awaits_disk and self._prefetcher.is_busy:
            # A read that has ended keeps the disk until its sequence fits, which may be never while others pass.
            is_urgent = is_overdue(sequence) or sequence.is_on_trial
            if not is_urgent or self._prefetcher.is_reading(now):
                return None
            from_disk = {}

        length = len(sequence.tokens)
        longest_hit = sequence.longest_hit
        needed_from = length if sequence.needed_from is None else sequence.needed_from
        planner = self._cache.planner

        def plan_locally(is_estimate: bool) -> Plan:
            keys = sequence.keys
            plan = planner.plan_resume(keys, longest_hit, from_disk, needed_from, sequence.indivisible, is_estimate)
            self._note_hit(sequence, plan.tokens)
            return plan

        remote = sequence.remote_prefill
        local_plan = plan_locally(is_estimate=remote is not None)
        is_remote_wanted = remote is not None and self._is_wanted(remote, sequence)
        if self.store is not None:
            offered_tokens = (remote.tokens or length - 1) if remote and is_remote_wanted else local_plan.tokens
            if self.store.must_wait(sequence, local_plan.tokens, offered_tokens, now):
                return None
            stored_plan = self.store.plan(sequence, offered_tokens)
            if stored_plan is not None:
                return stored_plan
        if remote is not None and is_remote_wanted:
            if not self._has_transfer_slot(sequence):
                return None
            return planner.plan_receive(sequence.keys, remote.blocks, remote.tokens, needed_from, sequence.indivisible)
        if remote is not None and longest_hit - local_plan.tokens > ESTIMATE_REACH_TOKENS:
            local_plan = plan_locally(is_estimate=False)

        sequence.awaits_disk = from_disk is None and bool(local_plan.on_disk)
        if not sequence.awaits_disk:
            return local_plan
        if not self._prefetcher.is_busy:
            self._prefetcher.start(sequence, local_plan.on_disk, now)
            self.reconsider()
        return None

    def _pages_short(self, sequence: Sequence) -> int:
        """How many more pages would have to be available, going by the sequence's last plan."""
        return sequence.pages_to_start - (self._cache.arena.available_pages - self._reserved_pages)

    def _allocate(self, sequence: Sequence, plan: Plan) -> None:
        if sequence.adapter is not None:
            self._adapters.acquire(sequence.adapter)
        oldest = self._queues.waiting[0]
        if oldest is not sequence:
            oldest.times_passed += 1
        sequence.lease = self._cache.start(
            plan, lacks_last_token=sequence.sampling is None, retention=sequence.retention
        )
        sequence.scheduled_tokens = plan.tokens
        missing = plan.missing
        if any(missing):
            self._queues.move(sequence, State.RECEIVING)
        else:
            sequence.count_as_reused(plan.tokens)
            self._queues.move(sequence, State.RUNNING)
        if self.store is not None and self.store.on_admitted(sequence, plan):
            missing = [[] for _ in missing]

        self._admissions.append(Admission(sequence, missing))
        self._places[sequence.parent] += 1
        self._reserved_pages += self._pages_reserved_for(sequence)
        self._prefetcher.settle()

    def _unshared_pages(self, sequence: Sequence) -> int:
        ref_counts = self._cache.arena.ref_counts
        return sum(
            group.pages_per_block
            for group, table in zip(self._cache.layout.groups, sequence.allocated.tables, strict=True)
            for block in table.blocks
            if block >= 0 and ref_counts[block] == 1
        )

    def _pages_reserved_for(self, sequence: Sequence) -> int:
        return self._pages_still_needed(sequence, sequence.allocated.pages)

    def _pages_still_needed(self, sequence: Sequence, allocated_pages: int) -> int:
        """How many more pages the sequence needs to get through the tokens that it has now."""
        layout = self._cache.layout
        pages = layout.peak_pages(len(sequence.tokens))
        spans = sequence.indivisible.spans
        if spans and (sequence.lease is None or sequence.scheduled_tokens < spans[-1].stop):
            pages = max(pages, layout.prefill_pages(spans[-1].stop, sequence.indivisible.longest, has_scratch=False))
        return max(0, pages - allocated_pages)
