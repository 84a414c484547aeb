"""A recurrent layer: the gated delta rule, or Mamba-2. Each rank has a share of the key heads."""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from transom.services.kernels.backend import Backend
from transom.services.kernels.batch import Array
from transom.services.kernels.recurrent import DraftUpdates, Recurrence, StateSlot
from transom.services.models.layers.specs.recurrent import Part, RecurrentSpec, role_of
from transom.services.models.layers.sublayers import Pass
from transom.services.models.loading.projections import Projection
from transom.services.models.loading.shard import Shard
from transom.services.models.ranks import Ranks

_KERNEL_ORDER: tuple[Part, ...] = ("q", "k", "v", "z", "a", "b")
_CONVOLVED = _KERNEL_ORDER[:3]


@dataclass(frozen=True)
class Recurrent(Generic[Array]):
    """The layer up to its output projection. It takes two calls, as `PagedAttention` does."""

    backend: Backend[Array]
    inputs: Projection[Array]
    settings: Recurrence[Array]

    def store(self, x: Array, step: Pass) -> Array:
        """Take each sequence's state through its tokens, and return what they read from it on the way."""
        pool = step.pools[self.settings.slot.group]
        return self.backend.recurrent.scan(self.inputs(x), self.settings, step.batch, pool)

    def attend(self, outputs: Array, step: Pass) -> Array:
        """Nothing is left to do, since a token can read the state only before the next one changes it."""
        return outputs


def load_recurrent(
    shard: Shard[Array], spec: RecurrentSpec, prefix: str, slot: StateSlot, drafts: DraftUpdates[Array] | None
) -> Recurrent[Array]:
    array = shard.backend.array
    own_heads = shard.ranks.share(spec.key_heads, spec.values_per_key)

    def per_value_head(name: str) -> Tensor:
        """These are not rounded to the model's dtype, since an error in a decay grows with every token."""
        return shard.weights.read(f"{prefix}.{name}", spec.value_heads)[own_heads].to(torch.float32, copy=True)

    convolution, convolution_bias = _read_convolution(shard, spec, f"{prefix}.conv1d")
    settings = Recurrence(
        rule=spec.rule,
        slot=slot,
        key_heads=spec.key_heads // shard.ranks.count,
        value_heads=spec.value_heads // shard.ranks.count,
        key_size=spec.key_size,
        value_size=spec.value_size,
        convolution=array(convolution),
        convolution_bias=None if convolution_bias is None else array(convolution_bias),
        decay_rate=array(-per_value_head("A_log").exp()),
        step_bias=array(per_value_head("dt_bias")),
        least_step=spec.least_step,
        skip=array(per_value_head("D")) if spec.rule == "mamba2" else None,
        norm_weight=array(_read_norm_weight(shard, spec, f"{prefix}.gated_norm.weight")),
        norm_epsilon=spec.norm_epsilon,
        drafts=drafts,
    )
    return Recurrent(shard.backend, _load_inputs(shard, spec, prefix), settings)


def load_recurrent_output(shard: Shard[Array], spec: RecurrentSpec, prefix: str) -> Projection[Array]:
    return shard.row_parallel(f"{prefix}.out_proj", spec.key_heads, spec.channels_per_head("v"), has_bias=False)


def _load_inputs(shard: Shard[Array], spec: RecurrentSpec, prefix: str) -> Projection[Array]:
    """Fuse the stored matrices into one, whose rows are in the order that the kernels read."""
    cuts = []
    for name, parts in spec.input_matrices.items():
        stored = shard.open(f"{prefix}.{name}", spec.channels(parts), shard.hidden_size)
        role = role_of(parts)
        if role == "wide":
            stored = stored.unpacked()
        rows = _own_channels(spec, parts, shard.ranks, is_by_key_head=spec.input_layout == "by_key_head")
        cuts.append(shard.rounded(stored.take_rows(rows), role))
    return shard.fuse(cuts, [])


def _read_convolution(shard: Shard[Array], spec: RecurrentSpec, name: str) -> tuple[Tensor, Tensor | None]:
    """Its channels are in the order of their parts in the input projection, and never grouped by key head."""
    parts = tuple(part for matrix in spec.input_matrices.values() for part in matrix if part in _CONVOLVED)
    channels = _own_channels(spec, parts, shard.ranks, is_by_key_head=False)
    weight = shard.vector(f"{name}.weight", spec.channels(parts), 1, spec.convolution_width)
    bias = shard.vector(f"{name}.bias", spec.channels(parts))[channels] if spec.has_convolution_bias else None
    return weight[channels, 0].T.contiguous(), bias


def _read_norm_weight(shard: Shard[Array], spec: RecurrentSpec, name: str) -> Tensor:
    if spec.rule == "delta":  # whose value heads all have the same weights
        return shard.vector(name, spec.value_size).repeat(spec.value_heads // shard.ranks.count)
    own = shard.ranks.share(spec.key_heads, spec.channels_per_head("v"))
    return shard.vector(name, spec.channels(("v",)))[own].clone()


def _own_channels(spec: RecurrentSpec, parts: tuple[Part, ...], ranks: Ranks, is_by_key_head: bool) -> Tensor:
    """Find this rank's share of each part among the rows of a stored tensor, and list them in the kernels' order."""
    widths = [spec.channels_per_head(part) for part in parts]
    channels = torch.arange(spec.channels(parts))
    if is_by_key_head:
        by_part = channels.view(spec.key_heads, -1).split_with_sizes(widths, dim=1)
    else:
        runs = channels.split_with_sizes([spec.key_heads * width for width in widths])
        by_part = tuple(run.view(spec.key_heads, -1) for run in runs)
    own_heads = ranks.share(spec.key_heads)
    own = {part: by_head[own_heads].flatten() for part, by_head in zip(parts, by_part, strict=True)}
    return torch.cat([own[part] for part in _KERNEL_ORDER if part in own])
