"""Builds a Decoder from a checkpoint's tensors."""

from collections.abc import Callable, Iterable
from typing import Generic

import torch
from torch import Tensor

from transom.services.kernels.backend import Attention, Matrix
from transom.services.kernels.batch import Array, LayerSlot
from transom.services.models.decoder import Decoder, Layer, LayerTail
from transom.services.models.latent import LatentInput, LatentOutput, Normalized
from transom.services.models.loading.shard import Shard
from transom.services.models.mlp_loader import load_mlp
from transom.services.models.rope import rotation_table
from transom.services.models.spec import Latent

_LATENT_NORM_EPSILON = 1e-6  # whatever the config says of the other norms


class Loader(Generic[Array]):
    def __init__(self, shard: Shard[Array], max_length: int) -> None:
        self._shard, self._spec, self._weights, self._backend = shard, shard.spec, shard.weights, shard.backend
        self._max_length = max_length
        self._own_heads = shard.ranks.share(shard.spec.query_heads)
        self._rotations: dict[str, Array] = {}

    def load(self, slots: Iterable[LayerSlot], kv_only: bool) -> Decoder[Array]:
        """With `kv_only`, leave out the weights that no K or V depends on."""
        spec, shard, hidden = self._spec, self._shard, self._spec.hidden_size
        embedding = shard.by_outputs({"embed_tokens": spec.vocab_size}, 1, hidden)
        positions = None if spec.full_rope else shard.whole("embed_positions", spec.max_positions, hidden)
        last = len(spec.windows) - 1
        layers = [self._layer(i, slot, has_tail=not kv_only or i < last) for i, slot in enumerate(slots)]
        head = None
        if kv_only:
            self._weights.skip(f"layers.{last}.", "norm.", "lm_head.")
        else:
            head = shard.norm("norm", hidden), self._unembedding(embedding)
        self._weights.skip(*(f"layers.{last + 1 + extra}." for extra in range(spec.draft_layers)))
        self._weights.refuse_unused()
        # Gemma was trained with this factor rounded to the weights' type.
        scale = torch.tensor(spec.embedding_scale, dtype=shard.dtype).item()
        return Decoder(spec, self._backend, shard.ranks, embedding, scale, positions, layers, head)

    def _unembedding(self, embedding: Matrix[Array]) -> Matrix[Array]:
        weights, shape = self._weights, (self._spec.vocab_size, self._spec.hidden_size)
        # As in transformers, a stored head that differs from the embedding overrides the config's tie.
        if self._spec.tied_embeddings and (
            "lm_head.weight" not in weights
            or weights.read("lm_head.weight", *shape).equal(weights.read("embed_tokens.weight", *shape))
        ):
            return embedding
        return self._shard.by_outputs({"lm_head": shape[0]}, 1, shape[1])

    def _layer(self, index: int, slot: LayerSlot, has_tail: bool) -> Layer[Array]:
        spec, shard, prefix = self._spec, self._shard, f"layers.{index}.self_attn"
        sinks = shard.vector(f"{prefix}.sinks", spec.query_heads)[self._own_heads].clone() if spec.has_sinks else None
        attention = Attention(
            slot=slot,
            window=spec.windows[index],
            query_heads=spec.query_heads // shard.ranks.count,
            scale=spec.attention_scale,
            soft_cap=spec.attention_soft_cap,
            rotation=self._rotation(index),
            query_norm=shard.norm(f"{prefix}.q_norm", spec.head_size) if spec.qk_norm else None,
            key_norm=shard.norm(f"{prefix}.k_norm", spec.head_size) if spec.qk_norm else None,
            sinks=None if sinks is None else self._backend.array(sinks),
            latent_size=spec.latent.size if spec.latent else 0,
        )
        return Layer(
            norm=shard.norm(f"layers.{index}.input_layernorm", spec.hidden_size),
            qkv=self._latent_input(prefix, spec.latent) if spec.latent else self._qkv(prefix),
            attention=attention,
            tail=self._tail(index) if has_tail else None,
        )

    def _qkv(self, prefix: str) -> Callable[[Array], Array]:
        spec = self._spec
        heads = {"q": spec.query_heads, "k": spec.kv_heads, "v": spec.kv_heads}
        names = {f"{prefix}.{name}_proj": count for name, count in heads.items()}
        return self._shard.by_outputs(names, spec.head_size, spec.hidden_size, spec.qkv_bias).multiply

    def _latent_input(self, prefix: str, shape: Latent) -> LatentInput[Array]:
        spec, shard, backend, hidden = self._spec, self._shard, self._backend, self._spec.hidden_size
        compress_query, query_name = None, "q_proj"
        if shape.query_rank:
            matrix = shard.whole(f"{prefix}.q_a_proj", shape.query_rank, hidden, spec.qkv_bias)
            norm = shard.norm(f"{prefix}.q_a_layernorm", shape.query_rank, _LATENT_NORM_EPSILON)
            compress_query, query_name = Normalized(backend, matrix, norm), "q_b_proj"
        rotary = torch.arange(shape.rotary_size)
        if shape.is_interleaved:
            # The kernels pair each element with the one half a vector on. Dot products do not depend on the order.
            rotary = torch.cat([rotary[0::2], rotary[1::2]])
        head_rows = torch.cat([torch.arange(shape.key_size), shape.key_size + rotary])
        queries = self._by_head(f"{prefix}.{query_name}", len(head_rows), shape.query_rank or hidden)[:, head_rows]
        name = f"{prefix}.kv_a_proj_with_mqa"
        weight = self._weights.read(f"{name}.weight", spec.head_size, hidden)
        bias = shard.vector(f"{name}.bias", spec.head_size) if spec.qkv_bias else None
        latent_part, rotary_part = (
            backend.matrix([weight[rows]], None if bias is None else bias[rows])
            for rows in (torch.arange(shape.size), shape.size + rotary)
        )
        norm = shard.norm(f"{prefix}.kv_a_layernorm", shape.size, _LATENT_NORM_EPSILON)
        keys = self._expansion(prefix, shape)[:, : shape.key_size].mT
        return LatentInput(
            backend=backend,
            shape=shape,
            compress_query=compress_query,
            query=backend.matrix([queries.flatten(0, 1)], None),
            latent=Normalized(backend, latent_part, norm),
            rotary=rotary_part,
            keys=backend.stack(len(keys), lambda head: [keys[head]], None),
        )

    def _expansion(self, prefix: str, shape: Latent) -> Tensor:
        return self._by_head(f"{prefix}.kv_b_proj", shape.key_size + shape.value_size, shape.size)

    def _by_head(self, name: str, outputs: int, inputs: int) -> Tensor:
        weight = self._weights.read(f"{name}.weight", self._spec.query_heads * outputs, inputs)
        return weight.view(-1, outputs, inputs)[self._own_heads]

    def _output(self, prefix: str) -> Callable[[Array], Array]:
        spec, shape = self._spec, self._spec.latent
        value_size = shape.value_size if shape else spec.head_size
        output = self._shard.by_inputs(f"{prefix}.o_proj", spec.query_heads, value_size, spec.output_bias)
        if shape is None:
            return output.multiply
        values = self._expansion(prefix, shape)[:, shape.key_size :]
        return LatentOutput(self._backend, shape, self._backend.stack(len(values), lambda i: [values[i]], None), output)

    def _tail(self, index: int) -> LayerTail[Array]:
        spec, norm, hidden, prefix = self._spec, self._shard.norm, self._spec.hidden_size, f"layers.{index}"
        second_norm = norm(f"{prefix}.post_attention_layernorm", hidden)
        return LayerTail(
            output=self._output(f"{prefix}.self_attn"),
            post_attention_norm=second_norm if spec.post_norms else None,
            mlp_norm=norm(f"{prefix}.pre_feedforward_layernorm", hidden) if spec.post_norms else second_norm,
            mlp=load_mlp(self._shard, index),
            post_mlp_norm=norm(f"{prefix}.post_feedforward_layernorm", hidden) if spec.post_norms else None,
        )

    def _rotation(self, layer: int) -> Array | None:
        spec = self._spec
        if (rope := spec.full_rope if spec.windows[layer] is None else spec.window_rope) is None:
            return None
        if str(rope) not in self._rotations:
            size = spec.latent.rotary_size if spec.latent else spec.head_size
            table = rotation_table(rope, size, self._max_length, spec.max_positions)
            self._rotations[str(rope)] = self._backend.array(table)
        return self._rotations[str(rope)]
