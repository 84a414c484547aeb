"""Finds, for each worker that might prefill a request, the peer from which it should first read a prefix."""

from collections.abc import Iterable
from heapq import nsmallest
from typing import NamedTuple

from transom.proto.generate import GenerateRequest
from transom.proto.reads import Holder, read_fault
from transom.proto.workers import WorkerInfo
from transom.services.engine.reads.costs import read_cost
from transom.services.router.fleet.caches.estimate import CacheEstimate
from transom.services.router.fleet.members import Member
from transom.transceiver.cache_specs import CacheSpec

# Only the workers that have most of a prompt are considered, so the work for each reader does not grow with the fleet.
HOLDERS_CONSIDERED = 3
# However quick a read is, it leaves the fleet with two copies. So routing counts it as this much of what it saves.
LEAST_SHARE_OF_SAVED = 1 / 2


class Read(NamedTuple):
    member: Member
    holder: Holder
    saved_tokens: int
    token_cost: int
    """How many tokens the reader could prefill in the time that it takes."""


class ReadingEstimate(CacheEstimate):
    """An estimate in which a worker may read what it lacks. Until `find_holders` is called, none does."""

    def __init__(self, request: GenerateRequest, specs: list[CacheSpec], contexts: Iterable[WorkerInfo]) -> None:
        super().__init__(request, specs, contexts)
        self._holders: list[Member] = []
        self._is_forced = False
        self._best_for_kind: dict[object, tuple[Member, Holder] | None] = {}
        self._reads: dict[Member, Read | None] = {}

    def find_holders(self, members: list[Member], is_forced: bool) -> None:
        """`members` must be ready. If reads are forced, one is chosen even where computing would be quicker."""
        with_prefix = [member for member in members if self.uncached_tokens(member) < self.length]
        self._holders = nsmallest(HOLDERS_CONSIDERED, with_prefix, key=self.uncached_tokens)
        self._is_forced = is_forced

    def read_by(self, reader: Member) -> Read | None:
        if not self._holders:
            return None
        if reader not in self._reads:
            self._reads[reader] = self._find_read(reader)
        return self._reads[reader]

    def prefill_tokens(self, member: Member) -> int:
        """What a worker would have left to compute after its read."""
        read = self.read_by(member)
        return self.uncached_tokens(member) - (read.saved_tokens if read else 0)

    def work(self, member: Member) -> int:
        """The time of a worker's read and prefill, in tokens."""
        read = self.read_by(member)
        return self.prefill_tokens(member) + (read.token_cost if read else 0)

    def cost(self, member: Member) -> int:
        read = self.read_by(member)
        if read is None:
            return super().cost(member)
        token_cost = max(read.token_cost, int(read.saved_tokens * LEAST_SHARE_OF_SAVED))
        return super().cost(member) - read.saved_tokens + token_cost

    def _find_read(self, reader: Member) -> Read | None:
        info = reader.info
        assert info is not None
        rates = info.status.read_rates
        uncached_tokens = self.uncached_tokens(reader)
        if rates is None or uncached_tokens <= self.uncached_tokens(self._holders[0]):
            return None
        # Most workers of a fleet are alike, and then have the same holder.
        kind = reader if reader in self._holders else (reader.role, info.drafter, *info.transport.values())
        if kind not in self._best_for_kind:
            self._best_for_kind[kind] = self._best_holder(reader, info)
        best = self._best_for_kind[kind]
        if best is None:
            return None

        member, holder = best
        token_seconds = info.status.token_seconds or holder.worker.status.token_seconds
        cached_tokens = self.length - uncached_tokens
        cost = read_cost(rates, token_seconds, self.specs, info.tokens_per_block, cached_tokens, holder.tokens)
        if cost is None or not (self._is_forced or cost.is_worth_reading):
            return None
        token_cost = min(cost.saved_tokens, int(cost.read_seconds / token_seconds)) if token_seconds else 0
        return Read(member, holder, cost.saved_tokens, token_cost)

    def _best_holder(self, reader: Member, info: WorkerInfo) -> tuple[Member, Holder] | None:
        # The last token is always run, and a context worker's last is the one before the prompt's.
        limit = self.length - (2 if reader.role == "context" else 1)
        found = []
        for member in self._holders:
            assert member.info is not None
            tokens = self.readable_tokens(member, info, limit)
            if tokens and read_fault(info, member.info) is None:
                found.append((member, Holder(worker=member.info, tokens=tokens)))
        return max(found, key=lambda each: each[1].tokens, default=None)
