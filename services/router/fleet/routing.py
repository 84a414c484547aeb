"""Chooses a request's generation worker, and the context workers that it may ask. No I/O, no clock."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Literal, NamedTuple

from transom.proto.generate import GenerateRequest
from transom.proto.identity import model_scope
from transom.proto.workers import WorkerInfo, pairing_fault
from transom.services.generation.prefill_policy import auto_threshold, can_prefill_remotely, should_prefill_remotely
from transom.services.kvcache.keys import Keys, prompt_keys
from transom.services.kvcache.matching import longest_hit, partial_matches_by_key
from transom.services.router.fleet.members import Fleet, Member, ready
from transom.transceiver.windows import Window, window_label

Policy = Literal["cache", "least-load", "round-robin"]

CONTEXTS_TRIED = 2
# A generation worker with one more stream must have this many more tokens cached to be chosen.
TOKENS_PER_STREAM = 512


class Placement(NamedTuple):
    generation: Member
    request: GenerateRequest
    """As it is to be sent, with the context workers filled in."""
    prefiller: Member
    prefill_tokens: int
    """This and `prefiller` are a forecast: the generation worker decides by what it really has cached."""


class CacheEstimate:
    """How much of one request each worker would have to prefill, going by the cache events that it has reported."""

    def __init__(self, request: GenerateRequest, windows: list[Window]) -> None:
        self._prompt = request.prompt_so_far()
        self._can_reuse = not request.needs_prompt_scores  # A cached token gives no logits.
        self._windows = windows
        # Workers mostly share a model and a block size, so the prompt is hashed once for all of them.
        self._keys: dict[object, Keys] = {}
        self._partial_keys = cache(lambda keys, position: list(partial_matches_by_key(keys, position)))
        self._uncached: dict[Member, int] = {}

    def uncached_tokens(self, member: Member) -> int:
        if member not in self._uncached:
            self._uncached[member] = len(self._prompt.tokens) - self._cached_tokens(member)
        return self._uncached[member]

    def _cached_tokens(self, member: Member) -> int:
        if member.info is None or not member.blocks or not self._can_reuse:
            return 0
        cached = [member.blocks[window_label(window)] for window in self._windows]
        all_but_last = len(self._prompt.tokens) - 1
        return longest_hit(self._keys_on(member.info), all_but_last, self._windows, cached, self._partial_keys).tokens

    def _keys_on(self, worker: WorkerInfo) -> Keys:
        kind = (worker.tokens_per_block, *worker.model.values())
        if kind not in self._keys:
            self._keys[kind] = prompt_keys(self._prompt, model_scope(worker.model), worker.tokens_per_block)
        return self._keys[kind]


class Routing:
    def __init__(
        self, fleet: Fleet, windows: Iterable[Window], policy: Policy, max_local_prefill: int | Literal["auto"]
    ) -> None:
        self.fleet = fleet
        self.windows = list(dict.fromkeys(windows))
        self._policy = policy
        self._max_local_prefill = max_local_prefill

    def needs_events(self, member: Member) -> bool:
        """Whether it is worth following a worker's cache events."""
        return self._policy == "cache" and len(self.fleet.of_role(member.role)) > 1

    def place(
        self,
        request: GenerateRequest,
        preferred: Member | None,
        model: dict[str, str] | None,
        add_load: Callable[[Placement], None] = lambda _: None,
    ) -> Placement | None:
        """Choose the request's workers, or return None if no generation worker can take it now.

        `model` is the identity that the generation worker must have, if the stream has begun on another. `add_load`
        is given the placement before any other request can be placed, in whichever of the router's processes.
        """
        needed_length = request.needed_length
        able = [
            member
            for member, info in ready(self.fleet.generations)
            if needed_length <= info.max_model_len and model in (None, info.model)
        ]
        if not able:
            return None
        if preferred is not None and preferred in able:
            able = [preferred]

        estimate = CacheEstimate(request, self.windows)
        # Hashing the prompt is the slow part, and other processes need not wait for it.
        contexts = [member for member, _ in ready(self.fleet.contexts)] if can_prefill_remotely(request) else []
        for member in able + contexts:
            estimate.uncached_tokens(member)
        with self.fleet.counts.exclusive():
            placement = self._choose(request, able, estimate)
            add_load(placement)
        return placement

    def _choose(self, request: GenerateRequest, able: list[Member], estimate: CacheEstimate) -> Placement:
        [generation] = self._pick(able, estimate, count=1)
        uncached_tokens = estimate.uncached_tokens(generation)
        if not self.fleet.contexts or not can_prefill_remotely(request):
            return Placement(generation, request, generation, uncached_tokens)

        contexts = self._pick(self._contexts_for(generation, request), estimate, count=CONTEXTS_TRIED)
        offer = {
            "remote_prefill": True,
            "max_local_prefill": self._local_prefill_threshold(generation, contexts, estimate),
            "contexts": tuple(context.info for context in contexts),
        }
        request = request.model_copy(update=offer)
        is_remote = bool(contexts) and should_prefill_remotely(request, uncached_tokens)
        prefiller = contexts[0] if is_remote else generation
        return Placement(generation, request, prefiller, estimate.uncached_tokens(prefiller))

    def _contexts_for(self, generation: Member, request: GenerateRequest) -> list[Member]:
        assert generation.info is not None
        paired = [
            (member, info) for member, info in ready(self.fleet.contexts) if not pairing_fault(generation.info, info)
        ]
        length = request.length_so_far
        long_enough = [member for member, info in paired if length <= info.max_model_len]
        # One whose limit is too low is still asked if there is no other, so that its refusal is logged and counted.
        return long_enough or [member for member, _ in paired]

    def _local_prefill_threshold(self, generation: Member, contexts: list[Member], estimate: CacheEstimate) -> int:
        if self._max_local_prefill != "auto":
            return self._max_local_prefill
        if not contexts:
            return 0
        context = contexts[0]
        cached_only_locally = max(0, estimate.uncached_tokens(context) - estimate.uncached_tokens(generation))
        tokens_ahead = context.backlog + cached_only_locally
        return auto_threshold(generation.status, context.status, generation.load > 0, tokens_ahead)

    def _pick(self, members: list[Member], estimate: CacheEstimate, count: int) -> list[Member]:
        """The `count` cheapest workers, best first. Among equals, the one that was picked longest ago wins."""
        best = sorted(members, key=lambda member: (self._cost(member, estimate), member.counts.last_pick.total))[:count]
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
        return estimate.uncached_tokens(member) + member.backlog + TOKENS_PER_STREAM * streams
