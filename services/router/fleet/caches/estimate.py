"""How much of one request each worker would have to prefill, going by the cache events that it has reported."""

from collections.abc import Iterable
from functools import cache

from transom.proto.generate import GenerateRequest
from transom.proto.precision import KvPath
from transom.proto.workers import WorkerInfo, kv_path
from transom.services.kvcache.keys import Keys, prompt_keys
from transom.services.kvcache.matching import longest_hit, partial_matches_by_key
from transom.services.router.fleet.members import Member
from transom.transceiver.cache_specs import CacheSpec

# Attention's blocks save no prefill without their state, but need not travel again. That counts for this much of it.
SHARE_SAVED_WITHOUT_STATE = 1 / 8


class CacheEstimate:
    """A generation worker keeps KV under the keys of its path, so it is searched for that from each of `contexts`."""

    def __init__(self, request: GenerateRequest, specs: list[CacheSpec], contexts: Iterable[WorkerInfo]) -> None:
        self._prompt = request.prompt_so_far()
        self.length = len(self._prompt.tokens)
        self.adapter = request.adapter
        self.specs = specs
        self.unreported: dict[Member, int] = {}
        """How many of its tokens some workers are known to have, though their events do not say so yet."""
        self._can_reuse = not request.needs_prompt_scores  # A cached token gives no logits.
        self._rewinding_specs = [spec for spec in specs if spec.can_rewind]
        # One context worker stands for all whose KV would take the same path.
        self._contexts = {
            (each.kv_cache_dtype, each.transfer_dtype, each.capabilities, each.drafter): each for each in contexts
        }
        # Workers mostly share a model and a block size, so the prompt is hashed once for all of them.
        self._keys: dict[object, Keys] = {}
        self._partial_keys = cache(lambda keys, position: list(partial_matches_by_key(keys, position)))
        self._by_path: dict[Member, dict[KvPath, int]] = {}
        self._uncached: dict[Member, int] = {}
        self._without_state: dict[Member, int] = {}

    def uncached_tokens(self, member: Member) -> int:
        if member not in self._uncached:
            self._by_path[member] = self._hits(member, self.specs, self.length - 1)
            cached_tokens = max([self.unreported.get(member, 0), *self._by_path[member].values()])
            self._uncached[member] = self.length - cached_tokens
            if member.role == "generation" and self._contexts and 0 < len(self._rewinding_specs) < len(self.specs):
                without_state = self._hits(member, self._rewinding_specs, self.length - 1)
                self._without_state[member] = max([cached_tokens, *without_state.values()]) - cached_tokens
        return self._uncached[member]

    def cost(self, member: Member) -> int:
        """The uncached tokens, less a little for those of which a generation worker lacks only the state."""
        return self.uncached_tokens(member) - int(self._without_state.get(member, 0) * SHARE_SAVED_WITHOUT_STATE)

    def readable_tokens(self, member: Member, reader: WorkerInfo, limit: int) -> int:
        """The longest prefix, of `limit` tokens at most, that a worker has in a form which a reader can keep."""
        cached_tokens = self.length - self.uncached_tokens(member)
        hits = self._by_path[member] if cached_tokens <= limit else self._hits(member, self.specs, limit)
        lengths = [
            tokens
            for path, tokens in hits.items()
            if path.dtypes == reader.local_path.dtypes and not (path.lacks_draft and reader.drafter)
        ]
        return max(tokens for tokens in [0, self.unreported.get(member, 0), *lengths] if tokens <= limit)

    def _hits(self, member: Member, specs: list[CacheSpec], limit: int) -> dict[KvPath, int]:
        if member.info is None or not member.blocks or not self._can_reuse:
            return {}
        cached = [member.blocks[spec.label] for spec in specs]
        paths = {member.info.local_path}
        if member.role == "generation":
            paths.update(kv_path(member.info, context) for context in self._contexts.values())
        all_keys = {path: self._keys_on(member.info, path) for path in paths}
        return {
            path: longest_hit(keys, limit, specs, cached, self._partial_keys, is_estimate=True).tokens
            for path, keys in all_keys.items()
        }

    def _keys_on(self, worker: WorkerInfo, path: KvPath) -> Keys:
        kind = (worker.tokens_per_block, path, worker.drafter, *worker.model.values())
        if kind not in self._keys:
            self._keys[kind] = prompt_keys(
                self._prompt, worker.scope(path), worker.tokens_per_block, worker.looks_ahead
            )
        return self._keys[kind]
