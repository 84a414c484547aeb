"""Gives waiting sequences their first blocks.

Admission is first come, first served. A sequence gets blocks chunk by chunk, but the pages that the rest of its
prompt will need are reserved from the start: admitting others into them would only lead to preemptions.

Planning a long prompt takes milliseconds. So after a round that admits nobody, there is no other until something has
happened that could change its outcome: more pages are available, a disk read has ended, or `reconsider` is called.
"""

from typing import NamedTuple

from transom.services.engine.offload.prefetch import DiskPrefetcher
from transom.services.engine.scheduling.limits import Limits
from transom.services.engine.scheduling.queues import Queues
from transom.services.engine.sequence import Sequence, State
from transom.services.kvcache.manager import CacheManager
from transom.services.kvcache.planning import Plan


class Admission(NamedTuple):
    sequence: Sequence
    missing: list[list[int]]
    """For each group, the positions of the blocks that a peer is to fill. All are empty for a local prefill."""


class _Conditions(NamedTuple):
    """What a round depends on, and can change without the scheduler's doing."""

    available_pages: int
    is_reading_disk: bool

    def are_no_better_than(self, earlier: "_Conditions") -> bool:
        return self.available_pages <= earlier.available_pages and self.is_reading_disk == earlier.is_reading_disk


class Admitter:
    def __init__(self, cache: CacheManager, queues: Queues, limits: Limits) -> None:
        self._cache = cache
        self._queues = queues
        self._limits = limits
        self._prefetcher = DiskPrefetcher(cache.tiers, limits.disk_wait_seconds)
        self._fruitless_under: _Conditions | None = None
        self._waits_for_memory = False

    def reconsider(self) -> None:
        """Call this when a sequence has changed its state, or has put a whole prompt in the cache."""
        self._fruitless_under = None

    def on_arrival(self) -> None:
        # A newcomer cannot pass a sequence that waits for memory, so it changes nothing.
        if not self._waits_for_memory:
            self.reconsider()

    def admit(self, now: float) -> list[Admission]:
        """Give blocks to as many waiting sequences as fit, oldest first."""
        conditions = _Conditions(self._cache.arena.available_pages, self._prefetcher.is_reading(now))
        self._prefetcher.settle()
        if not self._queues.waiting or self._is_batch_full():
            return []
        if self._fruitless_under is not None and conditions.are_no_better_than(self._fruitless_under):
            return []

        self._fruitless_under = conditions
        admissions = self._admit_in_order(now)
        if admissions:
            self.reconsider()
        return admissions

    def _admit_in_order(self, now: float) -> list[Admission]:
        queues = self._queues
        admissions = []
        self._waits_for_memory = False
        reserved_pages = sum(map(self._pages_reserved_for, queues.running + queues.receiving))
        for sequence in list(queues.waiting):
            if self._is_batch_full():
                break
            # A sequence that waits for a transfer slot or for the disk lets younger ones pass.
            if sequence.remote_prefill and len(queues.receiving) >= self._limits.transfers:
                continue
            plan = self._plan(sequence, now)
            if plan is None:
                continue
            # One that waits for memory does not, or small requests would starve it.
            pages_to_reserve = self._pages_still_needed(sequence, self._cache.layout.pages_in(plan.positions))
            if not self._can_allocate(plan, pages_to_reserve, reserved_pages):
                self._waits_for_memory = True
                break
            reserved_pages += pages_to_reserve
            admissions.append(self._allocate(sequence, plan))
            self._prefetcher.settle()
        return admissions

    def _is_batch_full(self) -> bool:
        return len(self._queues.running) + len(self._queues.receiving) >= self._limits.sequences

    def _plan(self, sequence: Sequence, now: float) -> Plan | None:
        """Work out where the sequence's KV is to come from. None means that it must wait for the disk."""
        from_disk = self._prefetcher.blocks_read_for(sequence, now)
        if from_disk is None and sequence.awaits_disk and self._prefetcher.is_busy:
            return None

        length = len(sequence.tokens)
        # A cached token gives no logits, so the one before the first to be scored or sampled has to be run.
        longest_hit = (sequence.next_to_score or length) - 1
        needed_from = length if sequence.needed_from is None else sequence.needed_from
        local_plan = self._cache.planner.plan_resume(sequence.keys, longest_hit, from_disk, needed_from)

        remote = sequence.remote_prefill
        if remote is not None and remote.is_wanted(length - local_plan.tokens):
            return self._cache.planner.plan_receive(sequence.keys, remote.blocks)

        sequence.awaits_disk = from_disk is None and bool(local_plan.on_disk)
        if not sequence.awaits_disk:
            return local_plan
        if not self._prefetcher.is_busy:
            self._prefetcher.start(sequence, local_plan.on_disk, now)
            self.reconsider()
        return None

    def _can_allocate(self, plan: Plan, pages_to_reserve: int, reserved_for_others: int) -> bool:
        pages_now = plan.pages
        pages_later = plan.pages - plan.borrowed_pages + pages_to_reserve
        return max(pages_now, pages_later) <= self._cache.arena.available_pages - reserved_for_others

    def _allocate(self, sequence: Sequence, plan: Plan) -> Admission:
        sequence.lease = self._cache.start(plan)
        sequence.scheduled_tokens = plan.tokens
        missing = plan.missing
        if any(missing):
            self._queues.move(sequence, State.RECEIVING)
            return Admission(sequence, missing)

        # After a preemption a sequence finds its own blocks, which do not count as reused.
        if sequence.reused_tokens is None or plan.tokens < sequence.reused_tokens:
            sequence.reused_tokens = plan.tokens
        self._queues.move(sequence, State.RUNNING)
        return Admission(sequence, missing)

    def _pages_reserved_for(self, sequence: Sequence) -> int:
        allocated_pages = sum(len(table.pages) for table in sequence.allocated.tables)
        return self._pages_still_needed(sequence, allocated_pages)

    def _pages_still_needed(self, sequence: Sequence, allocated_pages: int) -> int:
        """How many more pages the sequence needs to get through the tokens that it has now."""
        return max(0, self._cache.layout.peak_pages(len(sequence.tokens)) - allocated_pages)
