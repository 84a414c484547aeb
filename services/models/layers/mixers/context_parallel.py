"""Completes attention across context ranks, each of which has attended to its own stripe.

They all have the same queries, and all need the whole result. For a few tokens each rank gathers all partials and
merges them. That moves as many times the bytes as there are ranks, so for more tokens each merges a share, and they
gather the results. A token is merged by itself, so both ways give the same bits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, ParamSpec

from torch import Tensor
from torch.nn import functional

from transom.services.kernels.backend import Backend
from transom.services.kernels.batch import Array
from transom.services.kernels.stripes import Stripe
from transom.services.models.loading.shard import Shard
from transom.services.models.ranks import Ranks

Arguments = ParamSpec("Arguments")

# Below this, a second collective is taken to cost more than the bytes that it saves.
MOST_GATHERED_BYTES = 4 << 20


def stripe_of(shard: Shard[Array]) -> Stripe | None:
    """This rank's stripe of each block of KV. None if there are no other context ranks."""
    ranks = shard.mesh.context
    if ranks.count == 1:
        return None
    return Stripe(ranks.index, ranks.count, shard.tokens_per_block // ranks.count)


@dataclass(frozen=True)
class Merger(Generic[Array]):
    """Turns this rank's partial into the attention over all keys. All context ranks call it together."""

    backend: Backend[Array]
    ranks: Ranks
    sinks: Array | None

    def __call__(self, partial: Array) -> Array:
        own = self.backend.tensor(partial)
        if own.nbytes * self.ranks.count <= MOST_GATHERED_BYTES:
            return self._merged(self.ranks.all_gather(own))
        tokens = len(own)
        one_each = [1] * self.ranks.count
        share = self._merged(self.ranks.all_to_all(self._by_rank(own), one_each, one_each))
        shares = self.ranks.all_gather(self.backend.tensor(share))
        return self.backend.array(shares.flatten(0, 1)[:tokens])

    def _merged(self, partials: Tensor) -> Array:
        return self.backend.merge_partials(self.backend.array(partials), self.sinks)

    def _by_rank(self, partial: Tensor) -> Tensor:
        """Cut the tokens into equal shares, along a new first axis."""
        if padding := -len(partial) % self.ranks.count:
            partial = functional.pad(partial, (0, 0, 0, 0, 0, padding))
        return partial.view(self.ranks.count, -1, *partial.shape[1:])


def over_all_stripes(
    shard: Shard[Array], attend: Callable[Arguments, Array], sinks: Array | None
) -> Callable[Arguments, Array]:
    """Wrap a backend's `attend`, for a layer whose settings have `stripe_of(shard)`."""
    if shard.mesh.context.count == 1:
        return attend
    merge = Merger(shard.backend, shard.mesh.context, sinks)
    return lambda *arguments, **keywords: merge(attend(*arguments, **keywords))
