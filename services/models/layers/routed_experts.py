"""An MoE's routed experts. A rank has a share of the width of each, or with expert parallelism some whole ones."""

from dataclasses import dataclass, replace
from typing import Generic, Protocol

import torch
from torch import Tensor

from transom.services.kernels.backend import Backend
from transom.services.kernels.batch import Array
from transom.services.models.layers.exchanged_experts import ExchangedExperts
from transom.services.models.layers.mlp import share_mlp
from transom.services.models.layers.specs import MoeSpec
from transom.services.models.loading.experts import open_experts
from transom.services.models.loading.projections import ExpertProjection, load_experts
from transom.services.models.loading.shard import Shard
from transom.services.models.mesh import Mesh
from transom.services.models.ranks import Ranks


class RoutedExperts(Protocol[Array]):
    def __call__(self, x: Array, expert_ids: Array, weights: Array, shared: Array | None = None, /) -> Array:
        """Return this rank's term of the weighted sum of each token's experts, plus its row of `shared`."""


@dataclass(frozen=True)
class LocalExperts(Generic[Array]):
    """Runs each of the rank's experts once, on all the tokens that were routed to it, and leaves out any others."""

    backend: Backend[Array]
    spec: MoeSpec
    ids: range
    up: ExpertProjection[Array]
    down: ExpertProjection[Array]

    def __call__(self, x: Array, expert_ids: Array, weights: Array, shared: Array | None = None) -> Array:
        backend = self.backend
        spec = self.spec
        input_weights, output_weights = (weights, None) if spec.scoring == "input_sigmoid" else (None, weights)
        inputs, starts, places = backend.moe.dispatch(x, expert_ids, len(self.ids), input_weights, self.ids.start)
        hidden = backend.activate(self.up(inputs, starts), spec.activation, spec.is_gated, spec.activation_limit)
        return backend.moe.combine(self.down(hidden, starts), places, output_weights, shared)


def load_routed_experts(shard: Shard[Array], spec: MoeSpec, prefix: str) -> RoutedExperts[Array]:
    if not shard.has_whole_experts:
        return _load_local_experts(shard, spec, prefix, slice(None))
    replicas = shard.mesh.data
    shares = [_experts_of(shard.mesh, replica, spec.experts) for replica in range(replicas.count)]
    local = _load_local_experts(replace(shard, ranks=Ranks()), spec, prefix, shares[replicas.index])
    backend = shard.backend
    inputs = spec.latent_size or shard.hidden_size
    no_tokens = backend.tensor(backend.array(torch.empty(0, inputs, dtype=backend.activation_dtype)))
    _warm_up(local, no_tokens)
    if shard.exchange is None:
        return local

    holders = torch.zeros(spec.experts, replicas.count, dtype=torch.bool)
    for replica, share in enumerate(shares):
        holders[share, replica] = True
    return ExchangedExperts(backend, local, replicas, shard.exchange, holders, no_tokens, spec.top_k)


def _experts_of(mesh: Mesh, replica: int, experts: int) -> slice:
    """The whole experts of this rank's counterpart in a replica."""
    stage = mesh.stage
    holders = mesh.data.count * stage.count
    assert holders <= experts, "two ranks would have the same expert, and add it twice"
    return Ranks(replica * stage.count + stage.index, holders).share(experts)


def _warm_up(experts: LocalExperts[Array], no_tokens: Tensor) -> None:
    """Compile the kernels for few rows and for many. A trial step's tokens are all alike, and miss most ranks."""
    for tokens in (1, len(experts.ids) + 1):
        x = no_tokens.new_zeros(tokens, no_tokens.shape[1])
        expert_ids = x.new_full((tokens, experts.spec.top_k), experts.ids.start, dtype=torch.int32)
        weights = torch.ones_like(expert_ids, dtype=torch.float32)
        experts(*map(experts.backend.array, (x, expert_ids, weights)))


def _load_local_experts(shard: Shard[Array], spec: MoeSpec, prefix: str, own: slice) -> LocalExperts[Array]:
    """Load the experts `own`, whose width the shard's ranks split."""
    width = spec.expert_size
    inputs = spec.latent_size or shard.hidden_size
    stored = open_experts(shard.weights, prefix, spec.experts, spec.expert.up_names, width, inputs, own)
    shares = [share_mlp(shard, expert.up, expert.down, width) for expert in stored]

    up_biases = []
    down_biases = []
    if spec.has_bias:  # which only gated, stacked experts have
        both = shard.vector(f"{prefix}.gate_up_proj_bias", spec.experts, 2 * width)[own]
        gate_and_up_rows = shard.weights.names.stacked_experts.gate_and_up_rows(width)
        up_biases = [both[:, rows][:, shares[0].own] for rows in gate_and_up_rows]
        down_biases = [
            bias[own] for bias in shard.row_parallel_biases(f"{prefix}.down_proj_bias", spec.experts, inputs)
        ]
    up = load_experts(shard.backend, [share.up for share in shares], up_biases)
    down = load_experts(shard.backend, [[share.down] for share in shares], down_biases)
    return LocalExperts(shard.backend, spec, range(spec.experts)[own], up, down)
