"""The mixture of experts (MoE). Each rank has the whole router, and a share of the routed and the shared experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import torch

from transom import TransomError
from transom.services.kernels.backend import Backend, Norm
from transom.services.kernels.batch import Array
from transom.services.kernels.moe import Routing, Scoring
from transom.services.models.layers.mlp import load_mlp
from transom.services.models.layers.projection import load_norm
from transom.services.models.layers.routed_experts import RoutedExperts, load_routed_experts
from transom.services.models.layers.specs import MoeSpec, SideMoeSpec
from transom.services.models.loading.projections import Projection
from transom.services.models.loading.shard import Shard

_SCORINGS = {
    "softmax": Scoring.SOFTMAX,
    "sigmoid": Scoring.SIGMOID,
    "sqrt_softplus": Scoring.SQRT_SOFTPLUS,
    "input_sigmoid": Scoring.SOFTMAX,
}

# It returns the ids of each token's `top_k` experts, and their weights.
Router = Callable[[Array], tuple[Array, Array]]


@dataclass(frozen=True)
class TopKRouter(Generic[Array]):
    backend: Backend[Array]
    routing: Routing
    matrix: Projection[Array]
    selection_bias: Array | None
    expert_scales: Array | None

    def __call__(self, x: Array) -> tuple[Array, Array]:
        logits = self.matrix(x)
        return self.backend.moe.choose(logits, self.selection_bias, self.routing, self.expert_scales)


@dataclass(frozen=True)
class LogitRouter(Generic[Array]):
    """Picks the largest logits, and weights by their sigmoids. It ranks by softmax, as large logits' sigmoids tie."""

    backend: Backend[Array]
    routing: Routing
    matrix: Projection[Array]

    def __call__(self, x: Array) -> tuple[Array, Array]:
        backend = self.backend
        logits = self.matrix(x)
        expert_ids, _ = backend.moe.choose(logits, None, self.routing)
        chosen = backend.tensor(logits).gather(1, backend.tensor(expert_ids).long())
        weights = backend.gate(backend.array(torch.ones_like(chosen)), backend.array(chosen))
        return expert_ids, weights


@dataclass(frozen=True)
class HashRouter(Generic[Array]):
    """Looks a token's experts up by its id, and weights them by their scores."""

    backend: Backend[Array]
    routing: Routing
    matrix: Projection[Array]
    table: Array

    def __call__(self, x: Array, tokens: Array) -> tuple[Array, Array]:
        return self.backend.moe.look_up(self.matrix(x), self.table, tokens, self.routing)


@dataclass(frozen=True)
class LatentExperts(Generic[Array]):
    """Routed experts that are narrower than the residual. A rank's term stays a term through `from_latent`."""

    backend: Backend[Array]
    to_latent: Projection[Array]
    experts: RoutedExperts[Array]
    from_latent: Projection[Array]

    def __call__(self, x: Array, expert_ids: Array, weights: Array, shared: Array | None = None) -> Array:
        output = self.from_latent(self.experts(self.to_latent(x), expert_ids, weights))
        if shared is not None:
            self.backend.add(output, shared, 1.0)
        return output


@dataclass(frozen=True)
class GatedSharedExpert(Generic[Array]):
    backend: Backend[Array]
    mlp: Projection[Array]
    gate: Projection[Array]

    def __call__(self, x: Array) -> Array:
        return self.backend.gate(self.mlp(x), self.gate(x))


@dataclass(frozen=True)
class AllExperts(Generic[Array]):
    routed: RoutedExperts[Array]
    shared: Projection[Array] | None

    def __call__(self, x: Array, expert_ids: Array, weights: Array) -> Array:
        return self.routed(x, expert_ids, weights, None if self.shared is None else self.shared(x))


@dataclass(frozen=True)
class Moe(Generic[Array]):
    router: Router[Array]
    experts: AllExperts[Array]

    def __call__(self, x: Array) -> Array:
        return self.experts(x, *self.router(x))


@dataclass(frozen=True)
class HashedMoe(Generic[Array]):
    router: HashRouter[Array]
    experts: AllExperts[Array]

    def __call__(self, x: Array, tokens: Array) -> Array:
        return self.experts(x, *self.router(x, tokens))


@dataclass(frozen=True)
class SideMoe(Generic[Array]):
    """It takes the residual itself, since its router and its experts normalize that in different ways."""

    backend: Backend[Array]
    router_norm: Norm[Array]
    router: Router[Array]
    experts_norm: Norm[Array]
    experts: RoutedExperts[Array]

    def __call__(self, residual: Array) -> Array:
        expert_ids, weights = self.router(self.backend.norm(residual, self.router_norm))
        return self.experts(self.backend.norm(residual, self.experts_norm), expert_ids, weights)


def load_moe(shard: Shard[Array], spec: MoeSpec, prefix: str) -> Moe[Array]:
    assert not spec.is_hashed
    return Moe(_load_router(shard, spec, f"{prefix}.gate"), _load_all_experts(shard, spec, prefix))


def load_hashed_moe(shard: Shard[Array], spec: MoeSpec, prefix: str, vocab_size: int) -> HashedMoe[Array]:
    name = f"{prefix}.gate"
    table = _load_expert_table(shard, spec, f"{name}.token_experts", vocab_size)
    router = HashRouter(shard.backend, _routing(spec), _load_router_matrix(shard, spec, name), table)
    return HashedMoe(router, _load_all_experts(shard, spec, prefix))


def load_side_moe(shard: Shard[Array], spec: SideMoeSpec, prefix: str) -> SideMoe[Array]:
    hidden_size = shard.hidden_size
    router_weight = shard.vector(f"{prefix}.router_scale", hidden_size) * hidden_size**-0.5
    expert_scales = shard.backend.array(shard.vector(f"{prefix}.expert_scales", spec.moe.experts))
    return SideMoe(
        backend=shard.backend,
        router_norm=Norm(shard.backend.array(router_weight), None, spec.norm.epsilon),
        router=_load_router(shard, spec.moe, f"{prefix}.gate", expert_scales),
        experts_norm=load_norm(shard, spec.norm, f"{prefix}.experts_norm", hidden_size),
        experts=load_routed_experts(shard, spec.moe, f"{prefix}.experts"),
    )


def _routing(spec: MoeSpec) -> Routing:
    scoring = _SCORINGS[spec.scoring]
    return Routing(spec.top_k, scoring, spec.groups, spec.top_groups, spec.renormalize, spec.routed_scale)


def _load_router(shard: Shard[Array], spec: MoeSpec, name: str, expert_scales: Array | None = None) -> Router[Array]:
    matrix = _load_router_matrix(shard, spec, name)
    if spec.scoring == "input_sigmoid":
        return LogitRouter(shard.backend, _routing(spec), matrix)
    selection_bias = None
    if spec.scoring != "softmax":
        stored = shard.weights.read(f"{name}.selection_bias", spec.experts)
        selection_bias = shard.backend.array(stored.to(torch.float32, copy=True))
    return TopKRouter(shard.backend, _routing(spec), matrix, selection_bias, expert_scales)


def _load_router_matrix(shard: Shard[Array], spec: MoeSpec, name: str) -> Projection[Array]:
    """The router stays in float32, since rounded scores would choose other experts."""
    weight = shard.open(name, spec.experts, shard.hidden_size)
    bias = shard.vector(f"{name}.bias", spec.experts) if spec.has_bias else None
    return shard.wide([weight], bias, torch.float32)


def _load_expert_table(shard: Shard[Array], spec: MoeSpec, name: str, vocab_size: int) -> Array:
    """Kernels do not check the table's ids, and would read and write outside their arrays for a wrong one."""
    table = shard.weights.read(name, vocab_size, spec.top_k, dtypes=("I64", "I32"))
    wrong = ((table < 0) | (table >= spec.experts)).nonzero()
    if len(wrong):
        token, rank = wrong[0].tolist()
        raise TransomError(
            f"{shard.weights.names.translate(name)} sends token {token} to expert {int(table[token, rank])}, "
            f"but the config has {spec.experts} experts"
        )
    return shard.backend.array(table.to(torch.int32, copy=True))


def _load_all_experts(shard: Shard[Array], spec: MoeSpec, prefix: str) -> AllExperts[Array]:
    routed = load_routed_experts(shard, spec, f"{prefix}.experts")
    shared = _load_shared_expert(shard, spec, prefix)
    if spec.latent_size is None:
        return AllExperts(routed, shared)
    to_latent = shard.project(shard.open(f"{prefix}.to_latent", spec.latent_size, shard.hidden_size))
    from_latent = shard.project(shard.open(f"{prefix}.from_latent", shard.hidden_size, spec.latent_size))
    return AllExperts(LatentExperts(shard.backend, to_latent, routed, from_latent), shared)


def _load_shared_expert(shard: Shard[Array], spec: MoeSpec, prefix: str) -> Projection[Array] | None:
    if spec.shared_expert is None:
        return None
    mlp = load_mlp(shard, spec.shared_expert, f"{prefix}.shared_expert")
    if not spec.has_shared_gate:
        return mlp
    gate = shard.open(f"{prefix}.shared_expert_gate", 1, shard.hidden_size)
    return GatedSharedExpert(shard.backend, mlp, shard.wide([gate]))
