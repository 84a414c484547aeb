"""The mixture of experts (MoE). Each rank has the whole router, and a share of the width of every expert."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from transom.services.kernels.backend import Backend, Matrix, Norm
from transom.services.kernels.batch import Array
from transom.services.kernels.moe import Routing
from transom.services.models.layers.mlp import load_mlp, share_mlp
from transom.services.models.layers.projection import load_norm
from transom.services.models.layers.specs import MoeSpec, SideMoeSpec
from transom.services.models.loading.experts import open_experts
from transom.services.models.loading.projections import ExpertProjection, Projection, load_experts
from transom.services.models.loading.shard import Shard

# It returns the ids of each token's `top_k` experts, and their weights.
Router = Callable[[Array], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class TopKRouter(Generic[Array]):
    backend: Backend[Array]
    routing: Routing
    matrix: Matrix[Array]
    selection_bias: Tensor | None
    expert_scales: Tensor | None

    def __call__(self, x: Array) -> tuple[Tensor, Tensor]:
        logits = self.backend.tensor(self.matrix.multiply(x))
        return self.backend.moe.choose(logits, self.selection_bias, self.routing, self.expert_scales)


@dataclass(frozen=True)
class LogitRouter(Generic[Array]):
    """Picks the largest logits, and weights by their sigmoids. It ranks by softmax, as large logits' sigmoids tie."""

    backend: Backend[Array]
    routing: Routing
    matrix: Matrix[Array]

    def __call__(self, x: Array) -> tuple[Tensor, Tensor]:
        backend = self.backend
        logits = backend.tensor(self.matrix.multiply(x))
        expert_ids, _ = backend.moe.choose(logits, None, self.routing)
        chosen = logits.gather(1, expert_ids.long())
        weights = backend.gate(backend.array(torch.ones_like(chosen)), backend.array(chosen))
        return expert_ids, backend.tensor(weights)


@dataclass(frozen=True)
class RoutedExperts(Generic[Array]):
    """Runs each expert once, on all the tokens that were routed to it, and sums each token's weighted results."""

    backend: Backend[Array]
    spec: MoeSpec
    up: ExpertProjection[Array]
    down: ExpertProjection[Array]

    def __call__(self, x: Array, expert_ids: Tensor, weights: Tensor, shared: Array | None = None) -> Array:
        backend = self.backend
        input_weights, output_weights = (weights, None) if self.spec.scoring == "input_sigmoid" else (None, weights)
        dispatch = backend.moe.dispatch(backend.tensor(x), expert_ids, self.spec.experts, input_weights)
        starts = backend.array(dispatch.starts)
        projected = self.up(backend.array(dispatch.inputs), starts)
        outputs = self.down(backend.activate(projected, self.spec.activation, self.spec.is_gated), starts)
        addend = None if shared is None else backend.tensor(shared)
        return backend.array(backend.moe.combine(backend.tensor(outputs), dispatch.places, output_weights, addend))


@dataclass(frozen=True)
class LatentExperts(Generic[Array]):
    """Routed experts that are narrower than the residual. A rank's term stays a term through `from_latent`."""

    backend: Backend[Array]
    to_latent: Projection[Array]
    experts: RoutedExperts[Array]
    from_latent: Projection[Array]

    def __call__(self, x: Array, expert_ids: Tensor, weights: Tensor, shared: Array | None) -> Array:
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
class Moe(Generic[Array]):
    router: Router[Array]
    experts: RoutedExperts[Array] | LatentExperts[Array]
    shared_expert: Projection[Array] | None

    def __call__(self, x: Array) -> Array:
        expert_ids, weights = self.router(x)
        shared = None if self.shared_expert is None else self.shared_expert(x)
        return self.experts(x, expert_ids, weights, shared)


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
    router = _load_router(shard, spec, f"{prefix}.gate")
    experts = _load_routed_experts(shard, spec, f"{prefix}.experts")
    shared_expert = _load_shared_expert(shard, spec, prefix)
    if spec.latent_size is None:
        return Moe(router, experts, shared_expert)
    to_latent = shard.project(shard.open(f"{prefix}.to_latent", spec.latent_size, shard.hidden_size))
    from_latent = shard.project(shard.open(f"{prefix}.from_latent", shard.hidden_size, spec.latent_size))
    return Moe(router, LatentExperts(shard.backend, to_latent, experts, from_latent), shared_expert)


def load_side_moe(shard: Shard[Array], spec: SideMoeSpec, prefix: str) -> SideMoe[Array]:
    hidden_size = shard.hidden_size
    router_weight = shard.vector(f"{prefix}.router_scale", hidden_size) * hidden_size**-0.5
    expert_scales = _on_device(shard, shard.vector(f"{prefix}.expert_scales", spec.moe.experts))
    return SideMoe(
        backend=shard.backend,
        router_norm=Norm(shard.backend.array(router_weight), None, spec.norm.epsilon),
        router=_load_router(shard, spec.moe, f"{prefix}.gate", expert_scales),
        experts_norm=load_norm(shard, spec.norm, f"{prefix}.experts_norm", hidden_size),
        experts=_load_routed_experts(shard, spec.moe, f"{prefix}.experts"),
    )


def _load_router(shard: Shard[Array], spec: MoeSpec, name: str, expert_scales: Tensor | None = None) -> Router[Array]:
    """The router stays in float32, since rounded scores would choose other experts."""
    weight = shard.open(name, spec.experts, shard.hidden_size).plain()
    bias = shard.vector(f"{name}.bias", spec.experts) if spec.has_bias else None
    matrix = shard.backend.matrix([weight], bias, torch.float32)
    is_softmax = spec.scoring != "sigmoid"
    routing = Routing(spec.top_k, is_softmax, spec.groups, spec.top_groups, spec.renormalize, spec.routed_scale)
    if spec.scoring == "input_sigmoid":
        return LogitRouter(shard.backend, routing, matrix)
    selection_bias = None
    if spec.scoring == "sigmoid":
        stored = shard.weights.read(f"{name}.selection_bias", spec.experts)
        selection_bias = _on_device(shard, stored.to(torch.float32, copy=True))
    return TopKRouter(shard.backend, routing, matrix, selection_bias, expert_scales)


def _on_device(shard: Shard[Array], vector: Tensor) -> Tensor:
    return shard.backend.tensor(shard.backend.array(vector))


def _load_routed_experts(shard: Shard[Array], spec: MoeSpec, prefix: str) -> RoutedExperts[Array]:
    width = spec.expert_size
    inputs = spec.latent_size or shard.hidden_size
    stored = open_experts(shard.weights, prefix, spec.experts, spec.expert.up_names, width, inputs)
    shares = [share_mlp(shard, expert.up, expert.down, width) for expert in stored]

    up_biases = []
    down_biases = []
    if spec.has_bias:  # which only gated, stacked experts have
        both = shard.vector(f"{prefix}.gate_up_proj_bias", spec.experts, 2 * width)
        gate_and_up_rows = shard.weights.names.stacked_experts.gate_and_up_rows(width)
        up_biases = [both[:, rows][:, shares[0].own] for rows in gate_and_up_rows]
        down_biases = shard.row_parallel_biases(f"{prefix}.down_proj_bias", spec.experts, inputs)
    up = load_experts(shard.backend, [share.up for share in shares], up_biases)
    down = load_experts(shard.backend, [[share.down] for share in shares], down_biases)
    return RoutedExperts(shard.backend, spec, up, down)


def _load_shared_expert(shard: Shard[Array], spec: MoeSpec, prefix: str) -> Projection[Array] | None:
    if spec.shared_expert is None:
        return None
    mlp = load_mlp(shard, spec.shared_expert, f"{prefix}.shared_expert")
    if not spec.has_shared_gate:
        return mlp
    gate = shard.open(f"{prefix}.shared_expert_gate", 1, shard.hidden_size).plain()
    return GatedSharedExpert(shard.backend, mlp, shard.backend.matrix([gate], None).multiply)
