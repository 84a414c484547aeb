"""Multi-head latent attention (MLA), without ever making a head's K or V.

The matrix that would expand the latent into a head's keys is absorbed into its query instead, and the one for its
values into its output. That leaves attention with one KV head, whose row is the latent and then the rotary part.
"""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from transom.services.kernels.backend import Attention, Backend, Matrix, Stack
from transom.services.kernels.batch import Array, LayerSlot
from transom.services.models.layers.attention import PagedAttention
from transom.services.models.layers.projection import Normalized, Projection, load_norm
from transom.services.models.layers.rope import RopeTables
from transom.services.models.layers.specs import MlaSpec, NormSpec
from transom.services.models.loading.shard import Shard


@dataclass(frozen=True)
class MlaInput(Generic[Array]):
    """Takes the place of the QKV projection. A row of its result has each query head, and then the row to cache."""

    backend: Backend[Array]
    spec: MlaSpec
    compress_query: Projection[Array] | None
    query: Matrix[Array]
    absorbed_keys: Stack[Array]
    """For each head, the matrix from the unrotated part of its query into the space of the latent."""
    latent: Projection[Array]
    rotary_key: Matrix[Array]

    def __call__(self, x: Array) -> Array:
        backend = self.backend
        nope_size = self.spec.nope_size
        query_input = x if self.compress_query is None else self.compress_query(x)
        queries = backend.tensor(self.query.multiply(query_input))
        queries = queries.view(len(queries), -1, nope_size + self.spec.rope_size)
        absorbed = _multiply_by_head(backend, self.absorbed_keys, queries[..., :nope_size])
        heads = torch.cat([absorbed, queries[..., nope_size:]], dim=2)

        latent = backend.tensor(self.latent(x))
        rotary_key = backend.tensor(self.rotary_key.multiply(x))
        return backend.array(torch.cat([heads.flatten(1), latent, rotary_key], dim=1))


@dataclass(frozen=True)
class MlaOutput(Generic[Array]):
    """Expands each head's mix of latents into its values, and applies the output projection."""

    backend: Backend[Array]
    latent_size: int
    absorbed_values: Stack[Array]
    output: Matrix[Array]

    def __call__(self, attended: Array) -> Array:
        latents = self.backend.tensor(attended)
        latents = latents.view(len(latents), -1, self.latent_size)
        values = _multiply_by_head(self.backend, self.absorbed_values, latents)
        return self.output.multiply(self.backend.array(values.flatten(1).contiguous()))


def _multiply_by_head(backend: Backend[Array], matrices: Stack[Array], x: Tensor) -> Tensor:
    """x has the axes (token, head, element), and so does the result."""
    by_head = backend.array(x.transpose(0, 1))
    return backend.tensor(matrices.multiply_each(by_head)).transpose(0, 1)


def load_mla(
    shard: Shard[Array], spec: MlaSpec, prefix: str, slot: LayerSlot, ropes: RopeTables[Array]
) -> PagedAttention[Array]:
    compress_query, query = _load_query(shard, spec, prefix)
    latent, rotary_key = _load_cached_row(shard, spec, prefix)
    keys = _read_expansion(shard, spec, prefix)[:, : spec.nope_size].mT
    qkv = MlaInput(shard.backend, spec, compress_query, query, _stack(shard, keys), latent, rotary_key)
    settings = Attention(
        slot=slot,
        latent_size=spec.latent_size,
        window=spec.window,
        query_heads=spec.query_heads // shard.ranks.count,
        scale=spec.scale,
        rotation=ropes.table(spec.rope, spec.rope_size),
        soft_cap=None,
        query_norm=None,
        key_norm=None,
    )
    return PagedAttention(shard.backend, qkv, settings)


def load_mla_output(shard: Shard[Array], spec: MlaSpec, prefix: str) -> Projection[Array]:
    output = shard.row_parallel(f"{prefix}.o_proj", spec.query_heads, spec.value_size, spec.has_bias)
    values = _read_expansion(shard, spec, prefix)[:, spec.nope_size :]
    return MlaOutput(shard.backend, spec.latent_size, _stack(shard, values), output)


def _load_query(shard: Shard[Array], spec: MlaSpec, prefix: str) -> tuple[Projection[Array] | None, Matrix[Array]]:
    """Load the projection to the compressed query, if there is one, and the matrix that makes the heads' queries."""
    compress: Projection[Array] | None = None
    name = f"{prefix}.q_proj"
    if spec.query_rank:
        matrix = shard.replicated(f"{prefix}.q_a_proj", spec.query_rank, spec.has_bias)
        norm = load_norm(shard, NormSpec(spec.norm_epsilon), f"{prefix}.q_a_layernorm", spec.query_rank)
        compress = Normalized(shard.backend, matrix.multiply, norm)
        name = f"{prefix}.q_b_proj"

    rows = torch.cat([torch.arange(spec.nope_size), spec.nope_size + _rotary_order(spec)])
    heads = _read_own_heads(shard, spec, name, outputs=len(rows), inputs=spec.query_rank or shard.hidden_size)
    return compress, shard.backend.matrix([heads[:, rows].flatten(0, 1)], None)


def _load_cached_row(shard: Shard[Array], spec: MlaSpec, prefix: str) -> tuple[Projection[Array], Matrix[Array]]:
    """Load the projections to the latent and the rotary key. One tensor holds both; only the first has a norm."""
    name = f"{prefix}.kv_a_proj_with_mqa"
    weight = shard.weights.read(f"{name}.weight", spec.head_size, shard.hidden_size)
    bias = shard.vector(f"{name}.bias", spec.head_size) if spec.has_bias else None

    def matrix_of(rows: Tensor) -> Matrix[Array]:
        return shard.backend.matrix([weight[rows]], None if bias is None else bias[rows])

    latent = matrix_of(torch.arange(spec.latent_size))
    rotary_key = matrix_of(spec.latent_size + _rotary_order(spec))
    norm = load_norm(shard, NormSpec(spec.norm_epsilon), f"{prefix}.kv_a_layernorm", spec.latent_size)
    return Normalized(shard.backend, latent.multiply, norm), rotary_key


def _rotary_order(spec: MlaSpec) -> Tensor:
    """The order in which to load the rotary elements, since the kernels pair each with the one half a vector on.

    Queries and keys are reordered alike, which leaves their dot products as they were.
    """
    order = torch.arange(spec.rope_size)
    if spec.is_rope_interleaved:
        return torch.cat([order[0::2], order[1::2]])
    return order


def _read_expansion(shard: Shard[Array], spec: MlaSpec, prefix: str) -> Tensor:
    """For each of this rank's heads, the matrix from the latent to its key and then its value."""
    return _read_own_heads(shard, spec, f"{prefix}.kv_b_proj", spec.nope_size + spec.value_size, spec.latent_size)


def _read_own_heads(shard: Shard[Array], spec: MlaSpec, name: str, outputs: int, inputs: int) -> Tensor:
    weight = shard.weights.read(f"{name}.weight", spec.query_heads * outputs, inputs)
    return weight.view(-1, outputs, inputs)[shard.ranks.share(spec.query_heads)]


def _stack(shard: Shard[Array], matrices: Tensor) -> Stack[Array]:
    return shard.backend.stack(len(matrices), lambda head: [matrices[head]], None)
