"""The mixture of experts (MoE). Each rank has the whole router, and a share of the width of every expert."""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from transom.services.kernels.backend import Backend, Matrix
from transom.services.kernels.batch import Array
from transom.services.kernels.moe import Routing
from transom.services.models.layers.mlp import Mlp, load_mlp, open_mlp, share_mlp
from transom.services.models.layers.specs import MoeSpec
from transom.services.models.loading.projections import ExpertProjection, load_experts
from transom.services.models.loading.quantized import open_stacked_experts
from transom.services.models.loading.shard import Shard


@dataclass(frozen=True)
class TopKRouter(Generic[Array]):
    """Picks each token's experts."""

    backend: Backend[Array]
    routing: Routing
    matrix: Matrix[Array]
    selection_bias: Tensor | None

    def __call__(self, x: Array) -> tuple[Tensor, Tensor]:
        """Return the ids of each token's `top_k` experts, and their weights."""
        logits = self.backend.tensor(self.matrix.multiply(x))
        return self.backend.moe.choose(logits, self.selection_bias, self.routing)


@dataclass(frozen=True)
class Moe(Generic[Array]):
    """Runs each expert once, on all the tokens that were routed to it, and sums each token's weighted results."""

    backend: Backend[Array]
    spec: MoeSpec
    router: TopKRouter[Array]
    gate_up: ExpertProjection[Array]
    down: ExpertProjection[Array]
    shared_expert: Mlp[Array] | None

    def __call__(self, x: Array) -> Array:
        backend = self.backend
        expert_ids, weights = self.router(x)
        dispatch = backend.moe.dispatch(backend.tensor(x), expert_ids, self.spec.experts)
        outputs = self._run_experts(backend.array(dispatch.inputs), backend.array(dispatch.starts))
        shared = None if self.shared_expert is None else backend.tensor(self.shared_expert(x))
        return backend.array(backend.moe.combine(backend.tensor(outputs), dispatch.places, weights, shared))

    def _run_experts(self, inputs: Array, run_starts: Array) -> Array:
        hidden = self.backend.activate(self.gate_up(inputs, run_starts), self.spec.activation, True)
        return self.down(hidden, run_starts)


def load_moe(shard: Shard[Array], spec: MoeSpec, prefix: str) -> Moe[Array]:
    router = _load_router(shard, spec, f"{prefix}.gate")
    load = _load_stacked_experts if shard.weights.names.has_stacked_experts else _load_separate_experts
    gate_up, down = load(shard, spec, f"{prefix}.experts")
    shared_expert = None
    if spec.shared_expert is not None:
        shared_expert = load_mlp(shard, spec.shared_expert, f"{prefix}.shared_expert")
    return Moe(shard.backend, spec, router, gate_up, down, shared_expert)


def _load_router(shard: Shard[Array], spec: MoeSpec, name: str) -> TopKRouter[Array]:
    """The router stays in float32, since rounded scores would choose other experts."""
    backend = shard.backend
    weight = shard.open(name, spec.experts, shard.hidden_size).plain()
    bias = shard.vector(f"{name}.bias", spec.experts) if spec.has_bias else None
    selection_bias = None
    if spec.scoring == "sigmoid":
        stored = shard.weights.read(f"{name}.selection_bias", spec.experts).to(torch.float32, copy=True)
        selection_bias = backend.tensor(backend.array(stored))  # which moves it to the device
    is_softmax = spec.scoring == "softmax"
    routing = Routing(spec.top_k, is_softmax, spec.groups, spec.top_groups, spec.renormalize, spec.routed_scale)
    return TopKRouter(backend, routing, backend.matrix([weight], bias, torch.float32), selection_bias)


def _load_separate_experts(
    shard: Shard[Array], spec: MoeSpec, prefix: str
) -> tuple[ExpertProjection[Array], ExpertProjection[Array]]:
    """Load experts that are each stored as a dense MLP is."""
    assert not spec.has_bias, "only stacked experts can have biases"
    shares = [open_mlp(shard, spec.expert, f"{prefix}.{expert}") for expert in range(spec.experts)]
    gate_up = load_experts(shard.backend, [share.up for share in shares], [])
    return gate_up, load_experts(shard.backend, [[share.down] for share in shares], [])


def _load_stacked_experts(
    shard: Shard[Array], spec: MoeSpec, prefix: str
) -> tuple[ExpertProjection[Array], ExpertProjection[Array]]:
    """Load experts that are all in one tensor, where the outputs of gate and up alternate."""
    hidden_size = shard.hidden_size
    width = spec.expert_size
    gate_and_up_rows = (slice(0, None, 2), slice(1, None, 2))
    gate_ups = open_stacked_experts(shard.weights, f"{prefix}.gate_up_proj", spec.experts, 2 * width, hidden_size)
    downs = open_stacked_experts(shard.weights, f"{prefix}.down_proj", spec.experts, hidden_size, width)
    shares = [
        share_mlp(shard, [gate_up.take_rows(rows) for rows in gate_and_up_rows], down, width)
        for gate_up, down in zip(gate_ups, downs, strict=True)
    ]

    up_biases = []
    down_biases = []
    if spec.has_bias:
        stored = shard.vector(f"{prefix}.gate_up_proj_bias", spec.experts, 2 * width)
        up_biases = [stored[:, rows][:, shares[0].own] for rows in gate_and_up_rows]
        down_biases = shard.row_parallel_biases(f"{prefix}.down_proj_bias", spec.experts, hidden_size)
    gate_up = load_experts(shard.backend, [share.up for share in shares], up_biases)
    return gate_up, load_experts(shard.backend, [[share.down] for share in shares], down_biases)
