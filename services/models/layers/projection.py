"""Norms, and the wrappers that put a norm or an all-reduce after a projection.

Layers are wrapped as they are loaded, so a step does not pay for what a model or a single rank does not need.
"""

from dataclasses import dataclass
from typing import Generic

import torch

from transom.services.kernels.backend import Backend, Norm
from transom.services.kernels.batch import Array
from transom.services.models.layers.specs import NormSpec
from transom.services.models.loading.projections import Projection
from transom.services.models.loading.shard import Shard
from transom.services.models.ranks import Ranks


def load_norm(shard: Shard[Array], spec: NormSpec, name: str, size: int) -> Norm[Array]:
    stored = shard.vector(f"{name}.weight", size) if spec.has_weight else torch.ones(size)
    weight = shard.backend.array(stored + spec.weight_offset)
    bias = shard.backend.array(shard.vector(f"{name}.bias", size)) if spec.is_layer_norm else None
    return Norm(weight, bias, spec.epsilon)


@dataclass(frozen=True)
class Normalized(Generic[Array]):
    backend: Backend[Array]
    projection: Projection[Array]
    norm: Norm[Array]

    def __call__(self, x: Array) -> Array:
        return self.backend.norm(self.projection(x), self.norm)


@dataclass(frozen=True)
class _AllReduced(Generic[Array]):
    backend: Backend[Array]
    ranks: Ranks
    projection: Projection[Array]

    def __call__(self, x: Array) -> Array:
        output = self.projection(x)
        self.ranks.all_reduce(self.backend.tensor(output))
        return output


def _all_reduced(shard: Shard[Array], projection: Projection[Array]) -> Projection[Array]:
    """Complete a row-parallel projection, of whose output each rank computes one term."""
    if shard.ranks.count == 1:
        return projection
    return _AllReduced(shard.backend, shard.ranks, projection)


def completed(
    shard: Shard[Array], row_parallel: Projection[Array], norm: NormSpec | None, norm_name: str
) -> Projection[Array]:
    """Add what comes between a projection and the residual: the all-reduce, and then the norm if there is one."""
    projection = _all_reduced(shard, row_parallel)
    if norm is None:
        return projection
    return Normalized(shard.backend, projection, load_norm(shard, norm, norm_name, shard.hidden_size))
