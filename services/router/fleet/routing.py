"""Chooses a request's generation worker, and the context workers that it may ask. No I/O, no clock."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from transom.proto.capabilities import Capability
from transom.proto.generate import GenerateRequest
from transom.proto.reads import PeerRead, ReadPolicy
from transom.proto.tokens import Tokens
from transom.proto.workers import WorkerInfo, kv_path, pairing_fault
from transom.services.generation.prefill_policy import (
    auto_threshold,
    can_prefill_remotely,
    should_prefill_remotely,
    turn_threshold,
)
from transom.services.router.fleet.caches.estimate import CacheEstimate
from transom.services.router.fleet.caches.reads import ReadingEstimate
from transom.services.router.fleet.caches.replies import RecentReplies
from transom.services.router.fleet.members import Fleet, Member, ready
from transom.services.router.fleet.quarantine import CONTEXTS_TRIED, Suspect
from transom.transceiver.cache_specs import CacheSpec

Policy = Literal["cache", "least-load", "round-robin"]

# A generation worker with one more stream must have this many more tokens cached to be chosen.
TOKENS_PER_STREAM = 512
# A worker that must page the request's adapter in counts this much more. So a hot adapter spreads as its load grows.
TOKENS_PER_PAGE_IN = 768


class Placement(NamedTuple):
    generation: Member
    request: GenerateRequest
    """As it is to be sent, with the context workers filled in."""
    prefiller: Member
    prefill_tokens: int
    """This and `prefiller` are a forecast: the generation worker decides by what it really has cached."""
    contexts: tuple[Member, ...] = ()
    """Those of `request.contexts`."""

    def context_at(self, address: bytes) -> Member | None:
        by_address = {info.address: member for info, member in zip(self.request.contexts, self.contexts, strict=True)}
        return by_address.get(address)


class Routing:
    def __init__(
        self,
        fleet: Fleet,
        caches: Iterable[CacheSpec | None],
        policy: Policy,
        max_local_prefill: int | Literal["auto"],
        peer_reads: ReadPolicy = "auto",
    ) -> None:
        self.fleet = fleet
        self.specs = [spec for spec in dict.fromkeys(caches) if spec is not None]
        self._policy = policy
        self._max_local_prefill = max_local_prefill
        self._peer_reads = peer_reads
        self._replies = RecentReplies(can_rewind=all(spec.can_rewind for spec in self.specs))

    def needs_events(self, member: Member) -> bool:
        """Whether it is worth following a worker's cache events."""
        if self._policy == "cache" and len(self.fleet.of_role(member.role)) > 1:
            return True
        # One worker of each role need no router to find each other's KV.
        contexts, generations = len(self.fleet.contexts), len(self.fleet.generations)
        return max(contexts, generations) > 1 and self._allows_reads(member)

    def _allows_reads(self, member: Member) -> bool:
        return self._peer_reads != "never" and member.info is not None and member.info.can(Capability.PEER_READS)

    def on_reply_ended(self, placement: Placement, reply: Tokens) -> None:
        """A reply is remembered until its worker's cache events have told of it."""
        member, info = placement.generation, placement.generation.info
        if info is None or len(self.fleet.generations) == 1 or not self._allows_reads(member):
            return
        paths = (kv_path(info, context) for context in placement.request.contexts)
        if all(path == info.local_path for path in paths):
            self._replies.add(member, placement.request, reply)

    def place(
        self,
        request: GenerateRequest,
        preferred: Member | None,
        model: dict[str, str] | None,
        add_load: Callable[[Placement], None] = lambda _: None,
        suspect: Suspect | None = None,
    ) -> Placement | None:
        """Choose the request's workers, or return None if no generation worker can take it now.

        `model` is the identity that the generation worker must have, if the stream has begun on another. `add_load`
        is given the placement before any other request can be placed, in whichever of the router's processes.
        """
        able = self.able_workers(request, model)
        if not able:
            return None
        is_trial = suspect is not None and suspect.needs_trial()
        if not is_trial and preferred is not None and preferred in able:
            able = [preferred]

        contexts = dict(ready(self.fleet.contexts)) if can_prefill_remotely(request) else {}
        estimate = self._estimate(request, contexts.values())
        # Hashing the prompt is the slow part, and other processes need not wait for it.
        for member in [*able, *contexts]:
            self._cost(member, estimate)
        with self.fleet.counts.exclusive():
            if suspect is not None and is_trial:
                placement = self._choose_for_trial(request, able, estimate, suspect)
            else:
                placement = self._choose(request, able, estimate, suspect)
            if placement is not None:
                placement = self._with_read(placement, estimate)
                assert placement.generation.info is not None
                placement = placement._replace(request=placement.request.for_worker(placement.generation.info))
                add_load(placement)
        return placement

    def _estimate(self, request: GenerateRequest, contexts: Iterable[WorkerInfo]) -> ReadingEstimate:
        estimate = ReadingEstimate(request, self.specs, contexts)
        if self._peer_reads != "never" and not request.needs_prompt_scores:
            estimate.unreported = self._replies.continued_by(request)
            holders = [
                member for member, _ in ready(self.fleet.members) if member.blocks or member in estimate.unreported
            ]
            estimate.find_holders(holders, is_forced=self._peer_reads == "always")
        return estimate

    def _with_read(self, placement: Placement, estimate: ReadingEstimate) -> Placement:
        """Name the holder from which the worker that is expected to prefill should read, if there is one."""
        generation = placement.generation
        if not self._allows_reads(generation) or placement.request.needs_prompt_scores:
            return placement
        is_rest_local = self._is_rest_local(placement, estimate)
        if is_rest_local:
            placement = placement._replace(prefiller=generation, prefill_tokens=estimate.prefill_tokens(generation))
        read = estimate.read_by(placement.prefiller)
        # The generation worker knows its own cache better, and names itself.
        holder = read.holder if read is not None and read.member is not generation else None
        peer_read = PeerRead(holder=holder, is_forced=self._peer_reads == "always", is_rest_local=is_rest_local)
        return placement._replace(request=placement.request.model_copy(update={"peer_read": peer_read}))

    def _is_rest_local(self, placement: Placement, estimate: ReadingEstimate) -> bool:
        """Whether a read brings the generation worker within an automatic threshold, and is the quicker way."""
        generation, context, request = placement.generation, placement.prefiller, placement.request
        if self._max_local_prefill != "auto" or request.trial_tokens or estimate.read_by(generation) is None:
            return False
        is_short = estimate.prefill_tokens(generation) <= max(1, request.max_local_prefill)
        return is_short and estimate.work(generation) <= context.backlog + estimate.work(context)

    def able_workers(self, request: GenerateRequest, model: dict[str, str] | None) -> list[Member]:
        needed_length = request.needed_length
        return [
            member
            for member, info in ready(self.fleet.generations)
            if needed_length <= info.max_model_len and model in (None, info.model) and _takes_tiles(info, request)
            if member.can_run(request.adapter)
        ]

    def best_of(self, members: list[Member], estimate: CacheEstimate) -> Member:
        [best] = self._pick(members, estimate, count=1)
        return best

    def is_every_worker_taken(self, request: GenerateRequest, model: dict[str, str] | None, suspect: Suspect) -> bool:
        """Whether a suspect has workers to go to, but must wait for another's trial to end or for a poll."""
        able = self.able_workers(request, model)
        return bool(able) and not self._free_for_trial(request, able, suspect)

    def _free_for_trial(
        self, request: GenerateRequest, able: list[Member], suspect: Suspect
    ) -> dict[Member, list[Member]]:
        """The generation workers that could begin a trial now, each with the context workers that it could ask."""
        free = {}
        for generation in suspect.free_among(able):
            contexts = self._contexts_for(generation, request) if can_prefill_remotely(request) else []
            untried = suspect.untried_among(contexts)
            free_contexts = suspect.free_among(untried)
            if free_contexts or not untried:
                free[generation] = free_contexts
        return free

    def _choose_for_trial(
        self, request: GenerateRequest, able: list[Member], estimate: ReadingEstimate, suspect: Suspect
    ) -> Placement | None:
        free = self._free_for_trial(request, able, suspect)
        if not free:
            return None
        [generation] = self._pick(list(free), estimate, count=1)
        request = request.model_copy(update={"trial_tokens": suspect.tokens_to_clear})
        contexts = self._pick(free[generation], estimate, count=1)
        if not contexts:
            return Placement(generation, request, generation, estimate.prefill_tokens(generation))
        # However short a suspect prompt is, a context worker runs it: the loss of one of those ends no stream.
        return self._offer(request, generation, contexts, estimate, max_local_prefill=0)

    def _choose(
        self, request: GenerateRequest, able: list[Member], estimate: ReadingEstimate, suspect: Suspect | None
    ) -> Placement:
        [generation] = self._pick(able, estimate, count=1)
        local = Placement(generation, request, generation, estimate.prefill_tokens(generation))
        if not self.fleet.contexts or not can_prefill_remotely(request):
            return local
        candidates = self._contexts_for(generation, request)
        if request.adapter and not candidates and ready(self.fleet.contexts):
            return local  # No prefill has failed, and /cluster_info says which workers lack the adapter.
        if suspect is not None:
            candidates = suspect.untried_among(candidates)
            if not candidates:
                return local

        contexts = self._pick(candidates, estimate, count=CONTEXTS_TRIED)
        max_local_prefill = self._local_prefill_threshold(generation, contexts, estimate)
        if self._max_local_prefill == "auto" and not all(spec.can_rewind for spec in self.specs):
            assert generation.info is not None
            max_local_turn = turn_threshold(max_local_prefill, generation.load > 0, generation.info.tokens_per_block)
            request = request.model_copy(update={"max_local_turn": max_local_turn})
        return self._offer(request, generation, contexts, estimate, max_local_prefill)

    def _offer(
        self,
        request: GenerateRequest,
        generation: Member,
        contexts: list[Member],
        estimate: ReadingEstimate,
        max_local_prefill: int,
    ) -> Placement:
        """Let the generation worker ask these context workers."""
        offer = {
            "remote_prefill": True,
            "max_local_prefill": max_local_prefill,
            "contexts": tuple(context.info for context in contexts),
        }
        request = request.model_copy(update=offer)
        is_remote = bool(contexts) and should_prefill_remotely(request, estimate.uncached_tokens(generation))
        prefiller = contexts[0] if is_remote else generation
        return Placement(generation, request, prefiller, estimate.prefill_tokens(prefiller), tuple(contexts))

    def _contexts_for(self, generation: Member, request: GenerateRequest) -> list[Member]:
        assert generation.info is not None
        paired = [
            (member, info)
            for member, info in ready(self.fleet.contexts)
            if _takes_tiles(info, request)
            and member.can_run(request.adapter)
            and not pairing_fault(generation.info, info)
        ]
        length = request.length_so_far
        long_enough = [member for member, info in paired if length <= info.max_model_len]
        # One whose limit is too low is still asked if there is no other, so that its refusal is logged and counted.
        return long_enough or [member for member, _ in paired]

    def _local_prefill_threshold(self, generation: Member, contexts: list[Member], estimate: ReadingEstimate) -> int:
        if self._max_local_prefill != "auto":
            return self._max_local_prefill
        if not contexts:
            return 0
        context = contexts[0]
        tokens_ahead = context.backlog + max(0, estimate.work(context) - estimate.work(generation))
        return auto_threshold(generation.status, context.status, generation.load > 0, tokens_ahead)

    def _pick(self, members: list[Member], estimate: CacheEstimate, count: int) -> list[Member]:
        """The `count` cheapest workers, best first. Among equals, the one that was picked longest ago wins.

        One that has a trial comes last, since it may be about to die. No two are replicas of one worker, since the
        second is for when the first has failed.
        """

        def rank(member: Member) -> tuple[bool, int, int]:
            return member.has_trial, self._cost(member, estimate), member.counts.last_pick.total

        best_of_worker: dict[Member, Member] = {}
        for member in sorted(members, key=rank):
            best_of_worker.setdefault(member.first, member)
            if len(best_of_worker) == count:
                break
        best = list(best_of_worker.values())
        if best:
            picks = self.fleet.counts.picks
            picks.add(1)
            last_pick = best[0].counts.last_pick
            last_pick.add(picks.total - last_pick.total)
        return best

    def _cost(self, member: Member, estimate: CacheEstimate) -> int:
        if self._policy == "round-robin":
            return 0
        if self._policy == "least-load":
            return member.load
        streams = member.load if member.role == "generation" else 0
        page_ins = bool(estimate.adapter) and estimate.adapter not in member.adapters_in_slots
        return estimate.cost(member) + member.backlog + TOKENS_PER_STREAM * streams + TOKENS_PER_PAGE_IN * page_ins


def _takes_tiles(worker: WorkerInfo, request: GenerateRequest) -> bool:
    """A worker without the vision tower would skip the tiles, and answer as if to blanks."""
    return not request.tiles or worker.can(Capability.IMAGES)
