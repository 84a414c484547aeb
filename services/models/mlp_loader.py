"""Loads a layer's MLP or its experts. Each rank has a share of the width of every one."""

from collections.abc import Callable

import torch
from torch import Tensor

from transom.services.kernels.backend import Stack
from transom.services.kernels.batch import Array
from transom.services.models.loading.shard import Shard
from transom.services.models.mlp import Mixture, Mlp
from transom.services.models.spec import Experts


def load_mlp(shard: Shard[Array], layer: int) -> Callable[[Array], Array]:
    spec, experts, prefix = shard.spec, shard.spec.experts, f"layers.{layer}.mlp"
    if experts is None or layer < experts.first_layer:
        return _plain(shard, prefix, spec.mlp_size)
    is_gpt_oss, read, backend = spec.model_type == "gpt_oss", shard.weights.read, shard.backend
    router = f"{prefix}.{'router' if is_gpt_oss else 'gate'}"
    router_bias = shard.vector(f"{router}.bias", experts.count) if is_gpt_oss else None
    preference = None
    if experts.scoring == "sigmoid":
        stored = read(f"{router}.e_score_correction_bias", experts.count).to(torch.float32, copy=True)
        preference = backend.tensor(backend.array(stored))
    up, down = (_fused_experts if is_gpt_oss else _separate_experts)(shard, f"{prefix}.experts", experts)
    return Mixture(
        backend=backend,
        activation=spec.activation,
        shape=experts,
        # Rounded scores would choose other experts.
        router=backend.matrix([read(f"{router}.weight", experts.count, spec.hidden_size)], router_bias, torch.float32),
        preference=preference,
        up=up,
        down=down,
        shared=_plain(shard, f"{prefix}.shared_experts", experts.shared_size) if experts.shared_size else None,
    )


def _plain(shard: Shard[Array], prefix: str, size: int) -> Mlp[Array]:
    spec = shard.spec
    names = ("gate_proj", "up_proj") if spec.gated_mlp else ("up_proj",)
    up = shard.by_outputs({f"{prefix}.{name}": size for name in names}, 1, spec.hidden_size, spec.mlp_bias)
    down = shard.by_inputs(f"{prefix}.down_proj", size, 1, spec.mlp_bias)
    return Mlp(shard.backend, spec.activation, spec.gated_mlp, up, down)


def _separate_experts(shard: Shard[Array], prefix: str, experts: Experts) -> tuple[Stack[Array], Stack[Array]]:
    read, hidden, own = shard.weights.read, shard.spec.hidden_size, shard.ranks.share(experts.size)

    def up(expert: int) -> list[Tensor]:
        return [read(f"{prefix}.{expert}.{name}_proj.weight", experts.size, hidden)[own] for name in ("gate", "up")]

    def down(expert: int) -> list[Tensor]:
        return [read(f"{prefix}.{expert}.down_proj.weight", hidden, experts.size)[:, own]]

    return shard.backend.stack(experts.count, up, None), shard.backend.stack(experts.count, down, None)


def _fused_experts(shard: Shard[Array], prefix: str, experts: Experts) -> tuple[Stack[Array], Stack[Array]]:
    """All experts are in one tensor, where the outputs of gate and up alternate."""
    hidden, count, own = shard.spec.hidden_size, experts.count, shard.ranks.share(experts.size)
    gate_and_up = [slice(2 * own.start + parity, 2 * own.stop, 2) for parity in (0, 1)]
    up = shard.weights.experts(f"{prefix}.gate_up_proj", count, 2 * experts.size, hidden)
    down = shard.weights.experts(f"{prefix}.down_proj", count, hidden, experts.size)
    up_bias = shard.vector(f"{prefix}.gate_up_proj_bias", count, 2 * experts.size)
    up_bias = torch.cat([up_bias[:, rows] for rows in gate_and_up], dim=1)
    down_bias = shard.once(shard.vector(f"{prefix}.down_proj_bias", count, hidden))
    return (
        shard.backend.stack(
            count, lambda expert: [up(expert, rows, slice(0, hidden)) for rows in gate_and_up], up_bias
        ),
        shard.backend.stack(count, lambda expert: [down(expert, slice(None), own)], down_bias),
    )
