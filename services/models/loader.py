"""Builds a Decoder from a checkpoint's tensors."""

from collections.abc import Iterable
from typing import Generic

import torch

from transom.services.kernels.backend import Attention, Backend, Matrix, Norm
from transom.services.kernels.batch import Array, LayerSlot
from transom.services.models.decoder import Decoder, Layer, LayerTail
from transom.services.models.rope import rotation_table
from transom.services.models.spec import ModelSpec
from transom.services.models.weights import Weights


class Loader(Generic[Array]):
    def __init__(
        self, spec: ModelSpec, weights: Weights, backend: Backend[Array], dtype: torch.dtype, max_length: int
    ) -> None:
        self._spec, self._weights, self._backend = spec, weights, backend
        self._dtype, self._max_length = dtype, max_length
        self._rotations: dict[str, Array] = {}

    def load(self, slots: Iterable[LayerSlot], kv_only: bool) -> Decoder[Array]:
        """With `kv_only`, leave out the weights that no K or V depends on."""
        spec, hidden = self._spec, self._spec.hidden_size
        embedding = self._matrix({"embed_tokens": spec.vocab_size}, hidden)
        positions = None if spec.full_rope else self._matrix({"embed_positions": spec.max_positions}, hidden)
        last = len(spec.windows) - 1
        layers = [self._layer(i, slot, has_tail=not kv_only or i < last) for i, slot in enumerate(slots)]
        head = None
        if kv_only:
            self._weights.skip(f"layers.{last}.", "norm.", "lm_head.")
        else:
            head = self._norm("norm", hidden), self._unembedding(embedding)
        self._weights.refuse_unused()
        # Gemma was trained with this factor rounded to the weights' type.
        scale = torch.tensor(spec.embedding_scale, dtype=self._dtype).item()
        return Decoder(spec, self._backend, embedding, scale, positions, layers, head)

    def _unembedding(self, embedding: Matrix[Array]) -> Matrix[Array]:
        weights, shape = self._weights, (self._spec.vocab_size, self._spec.hidden_size)
        # As in transformers, a stored head that differs from the embedding overrides the config's tie.
        if self._spec.tied_embeddings and (
            "lm_head.weight" not in weights
            or weights.read("lm_head.weight", *shape).equal(weights.read("embed_tokens.weight", *shape))
        ):
            return embedding
        return self._matrix({"lm_head": shape[0]}, shape[1])

    def _layer(self, index: int, slot: LayerSlot, has_tail: bool) -> Layer[Array]:
        spec, prefix = self._spec, f"layers.{index}"
        heads = {"q": spec.query_heads, "k": spec.kv_heads, "v": spec.kv_heads}
        projections = {f"{prefix}.self_attn.{name}_proj": count * spec.head_size for name, count in heads.items()}
        attention = Attention(
            slot=slot,
            window=spec.windows[index],
            query_heads=spec.query_heads,
            scale=spec.attention_scale,
            soft_cap=spec.attention_soft_cap,
            rotation=self._rotation(index),
            query_norm=self._norm(f"{prefix}.self_attn.q_norm", spec.head_size) if spec.qk_norm else None,
            key_norm=self._norm(f"{prefix}.self_attn.k_norm", spec.head_size) if spec.qk_norm else None,
        )
        return Layer(
            norm=self._norm(f"{prefix}.input_layernorm", spec.hidden_size),
            qkv=self._matrix(projections, spec.hidden_size, spec.qkv_bias),
            attention=attention,
            tail=self._tail(prefix) if has_tail else None,
        )

    def _tail(self, prefix: str) -> LayerTail[Array]:
        spec, hidden = self._spec, self._spec.hidden_size
        up_names = ("gate_proj", "up_proj") if spec.gated_mlp else ("up_proj",)
        mixed_size = spec.query_heads * spec.head_size
        second_norm = self._norm(f"{prefix}.post_attention_layernorm", hidden)
        return LayerTail(
            output=self._matrix({f"{prefix}.self_attn.o_proj": hidden}, mixed_size, spec.output_bias),
            post_attention_norm=second_norm if spec.post_norms else None,
            mlp_norm=self._norm(f"{prefix}.pre_feedforward_layernorm", hidden) if spec.post_norms else second_norm,
            up=self._matrix({f"{prefix}.mlp.{name}": spec.mlp_size for name in up_names}, hidden, spec.mlp_bias),
            down=self._matrix({f"{prefix}.mlp.down_proj": hidden}, spec.mlp_size, spec.mlp_bias),
            post_mlp_norm=self._norm(f"{prefix}.post_feedforward_layernorm", hidden) if spec.post_norms else None,
        )

    def _matrix(self, outputs: dict[str, int], inputs: int, has_bias: bool = False) -> Matrix[Array]:
        parts = [self._weights.read(f"{name}.weight", count, inputs) for name, count in outputs.items()]
        biases = [self._vector(f"{name}.bias", count) for name, count in outputs.items() if has_bias]
        return self._backend.matrix(parts, torch.cat(biases) if biases else None)

    def _norm(self, name: str, size: int) -> Norm[Array]:
        weight = self._backend.array(self._vector(f"{name}.weight", size) + self._spec.norm_offset)
        bias = self._backend.array(self._vector(f"{name}.bias", size)) if self._spec.layer_norm else None
        return Norm(weight, bias, self._spec.norm_epsilon)

    def _vector(self, name: str, size: int) -> torch.Tensor:
        return self._weights.read(name, size).to(self._dtype, copy=True).float()

    def _rotation(self, layer: int) -> Array | None:
        spec = self._spec
        if (rope := spec.full_rope if spec.windows[layer] is None else spec.window_rope) is None:
            return None
        if str(rope) not in self._rotations:
            table = rotation_table(rope, spec.head_size, self._max_length, spec.max_positions)
            self._rotations[str(rope)] = self._backend.array(table)
        return self._rotations[str(rope)]
