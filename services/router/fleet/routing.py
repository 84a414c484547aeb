"""Chooses a request's workers, and where its prompt is prefilled. No I/O, no clock."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Literal, NamedTuple

from transom.proto.generate import GenerateRequest
from transom.proto.identity import model_scope
from transom.proto.tokens import token_buffer
from transom.proto.workers import WorkerInfo, pairing_fault
from transom.services.kvcache.keys import Keys, salted
from transom.services.kvcache.matching import Endings, exact_endings, longest_hit
from transom.services.router.fleet.members import Fleet, Member, ready
from transom.transceiver.windows import Window, window_label

Policy = Literal["cache", "least-load", "round-robin"]

CONTEXTS_TRIED = 2
# A generation worker with one more stream must have this many more tokens cached to be chosen.
TOKENS_PER_STREAM = 512
# An idle generation worker hands a prefill over only if that adds less than this share to its time.
TOLERATED_OVERHEAD = 0.25


class Placement(NamedTuple):
    generation: Member
    request: GenerateRequest
    prefiller: Member
    prefill_tokens: int
    """With `prefiller`, a forecast: the generation worker decides by what it really has cached."""


class Routing:
    def __init__(
        self, fleet: Fleet, windows: Iterable[Window], policy: Policy, max_local_prefill: int | Literal["auto"]
    ) -> None:
        self.fleet = fleet
        self.windows = list(dict.fromkeys(windows))
        self._policy, self._max_local_prefill = policy, max_local_prefill
        self._picks = 0

    def needs_events(self, member: Member) -> bool:
        return self._policy == "cache" and len(self.fleet.of_role(member.role)) > 1

    def place(
        self, request: GenerateRequest, preferred: Member | None, model: dict[str, str] | None
    ) -> Placement | None:
        """`model` is the identity that the generation worker must have, if the stream has begun on one."""
        needed, uncached = request.needed_length, self._uncached_counter(request)
        able = [
            member
            for member, info in ready(self.fleet.generations)
            if needed <= info.max_model_len and model in (None, info.model)
        ]
        if not able:
            return None
        [generation] = self._best([preferred] if preferred and preferred in able else able, uncached, 1)
        assert generation.info is not None
        local = Placement(generation, request, generation, uncached(generation))
        # A context worker makes no logits, so it cannot score.
        if not self.fleet.contexts or request.score_prompt:
            return local
        contexts = self._best(self._contexts_for(generation.info, request), uncached, CONTEXTS_TRIED)
        most_local = self._max_local_prefill
        if most_local == "auto":
            most_local = _worth_doing_locally(generation, contexts[0], uncached) if contexts else 0
        infos = tuple(context.info for context in contexts)
        request = request.model_copy(
            update={"remote_prefill": True, "max_local_prefill": most_local, "contexts": infos}
        )
        if contexts and local.prefill_tokens > max(1, most_local):
            return Placement(generation, request, contexts[0], uncached(contexts[0]))
        return local._replace(request=request)

    def _contexts_for(self, generation: WorkerInfo, request: GenerateRequest) -> list[Member]:
        """One with too low a limit is asked only if there is no other, so that its refusal is seen."""
        paired = [(member, info) for member, info in ready(self.fleet.contexts) if not pairing_fault(generation, info)]
        tokens = (len(request.prompt) + len(request.generated)) // 4
        return [member for member, info in paired if tokens <= info.max_model_len] or [member for member, _ in paired]

    def _best(self, members: list[Member], uncached: Callable[[Member], int], count: int) -> list[Member]:
        def cost(member: Member) -> int:
            if self._policy != "cache":
                return member.load if self._policy == "least-load" else 0
            streams = member.load if member.role == "generation" else 0
            return uncached(member) + member.backlog + TOKENS_PER_STREAM * streams

        best = sorted(members, key=lambda member: (cost(member), member.last_pick))[:count]
        if best:
            self._picks += 1
            best[0].last_pick = self._picks
        return best

    def _uncached_counter(self, request: GenerateRequest) -> Callable[[Member], int]:
        tokens = token_buffer(request.prompt + request.generated)
        endings: Endings = cache(lambda keys, position: list(exact_endings(keys, position)))
        known_keys: dict[object, Keys] = {}

        @cache
        def uncached(member: Member) -> int:
            if member.info is None or not member.blocks or request.score_prompt:
                return len(tokens)
            size = member.info.tokens_per_block
            if (identity := (size, *member.info.model.values())) not in known_keys:
                known_keys[identity] = Keys(tokens, size, salted(model_scope(member.info.model), request.salt))
            held = [member.blocks[window_label(window)] for window in self.windows]
            return len(tokens) - longest_hit(known_keys[identity], len(tokens) - 1, self.windows, held, endings).tokens

        return uncached


def _worth_doing_locally(generation: Member, context: Member, uncached: Callable[[Member], int]) -> int:
    """The most tokens that the generation worker should prefill by itself, from both workers' measured costs."""
    own, other = generation.status, context.status
    token_seconds = own.token_seconds or other.token_seconds
    if not token_seconds:
        return 0
    if generation.load:
        # A running stream may wait for one decode step more, and no longer.
        return int(own.decode_seconds / token_seconds)
    waiting_seconds = (context.backlog + max(0, uncached(context) - uncached(generation))) * other.token_seconds
    return int((waiting_seconds + (other.transfer_seconds + own.decode_seconds) / TOLERATED_OVERHEAD) / token_seconds)
