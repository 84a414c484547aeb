"""The vision tower: it turns a tile's pixels into the embeddings of the tile's tokens. Every rank has all of it.

    pixels --> patches --> SigLIP's layers --> merge each square of patches --> project --> (tokens, hidden size)

A tile is always encoded by itself, so its embeddings do not depend on what else is in the step.
"""

from dataclasses import dataclass
from typing import Generic

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from transom.services.kernels.backend import Backend, Norm
from transom.services.kernels.batch import Array
from transom.services.models.layers.mlp import Mlp
from transom.services.models.layers.projection import load_norm
from transom.services.models.layers.specs import MlpSpec, NormSpec
from transom.services.models.loading.projections import Projection, load_projection
from transom.services.models.loading.shard import Shard
from transom.services.models.vision import CHANNELS, VisionSpec

# SmolVLM's name for the encoder, and Gemma 3's as published and as transformers now saves it.
_ENCODER_NAMES = ("vision_model", "vision_tower.vision_model", "vision_tower")


@dataclass(frozen=True)
class _EncoderLayer(Generic[Array]):
    backend: Backend[Array]
    heads: int
    attention_norm: Norm[Array]
    qkv: Projection[Array]
    attention_output: Projection[Array]
    mlp_norm: Norm[Array]
    mlp: Projection[Array]

    def __call__(self, residual: Array, update: Array) -> Array:
        """As in the decoder, each norm first adds the last update to the residual."""
        qkv = self.qkv(self.backend.norm(residual, self.attention_norm, update))
        update = self.attention_output(self._attend(qkv))
        return self.mlp(self.backend.norm(residual, self.mlp_norm, update))

    def _attend(self, qkv: Array) -> Array:
        # Each is (a batch of one, head, patch, head size).
        queries, keys, values = torch.unflatten(self.backend.tensor(qkv), 1, (3, 1, self.heads, -1)).movedim(0, 3)
        attended = functional.scaled_dot_product_attention(queries, keys, values)
        return self.backend.array(attended[0].transpose(0, 1).flatten(1).contiguous())


@dataclass(frozen=True)
class VisionTower(Generic[Array]):
    backend: Backend[Array]
    spec: VisionSpec
    patch_embedding: Projection[Array]
    positions: Array
    layers: list[_EncoderLayer[Array]]
    final_norm: Norm[Array]
    connector: Projection[Array]

    def __call__(self, pixels: bytes) -> Tensor:
        """Return (tokens of a tile, the decoder's hidden size)."""
        residual = self.patch_embedding(self._patches(pixels))
        update = self.positions
        for layer in self.layers:
            update = layer(residual, update)
        encoded = self.backend.norm(residual, self.final_norm, update)
        return self.backend.tensor(self.connector(self._merged(encoded)))

    def _patches(self, pixels: bytes) -> Array:
        """A row for each patch, with its normalized pixels by (channel, row, column)."""
        spec = self.spec
        like = self.backend.tensor(self.positions)
        image = torch.tensor(np.frombuffer(pixels, np.uint8), device=like.device).view(CHANNELS, spec.tile_size, -1)
        rescale_factor, mean, std = spec.normalization
        mean_and_std = torch.tensor([mean, std], device=like.device)[:, :, None, None]
        normalized = (image * rescale_factor - mean_and_std[0]) / mean_and_std[1]
        patches = functional.unfold(normalized, spec.patch_size, stride=spec.patch_size).T
        return self.backend.array(patches.to(like.dtype).contiguous())

    def _merged(self, encoded: Array) -> Array:
        """Make one row of each square of patches: by their mean, or by laying them end to end."""
        merged_patches = self.spec.merged_patches
        side = self.spec.patches_per_side // merged_patches
        grid = self.backend.tensor(encoded).view(side, merged_patches, side, merged_patches, -1)
        squares = grid.transpose(1, 2).reshape(side**2, merged_patches**2, -1)
        rows = squares.mean(1) if self.spec.connector == "average_pool" else squares.flatten(1)
        return self.backend.array(rows.contiguous())


def load_vision_tower(shard: Shard[Array], spec: VisionSpec) -> VisionTower[Array]:
    """--quantization leaves the tower as it is."""
    weights = shard.weights
    prefix = next((name for name in _ENCODER_NAMES if f"{name}.post_layernorm.weight" in weights), _ENCODER_NAMES[0])
    size = spec.hidden_size
    patch = f"{prefix}.embeddings.patch_embedding"
    kernel = weights.read(f"{patch}.weight", size, CHANNELS, spec.patch_size, spec.patch_size)
    table = weights.read(f"{prefix}.embeddings.position_embedding.weight", spec.patches_per_side**2, size)
    every_position = shard.backend.array(torch.arange(len(table), dtype=torch.int32))
    return VisionTower(
        backend=shard.backend,
        spec=spec,
        patch_embedding=shard.backend.matrix([kernel.flatten(1)], shard.vector(f"{patch}.bias", size)).multiply,
        positions=shard.backend.matrix([table], None).rows(every_position),
        layers=[_load_layer(shard, spec, f"{prefix}.encoder.layers.{index}") for index in range(spec.layers)],
        final_norm=_load_layer_norm(shard, spec, f"{prefix}.post_layernorm"),
        connector=_load_connector(shard, spec),
    )


def _load_layer(shard: Shard[Array], spec: VisionSpec, prefix: str) -> _EncoderLayer[Array]:
    size = spec.hidden_size
    up = _load_linear(shard, [f"{prefix}.mlp.fc1"], spec.mlp_size, size)
    down = _load_linear(shard, [f"{prefix}.mlp.fc2"], size, spec.mlp_size)
    return _EncoderLayer(
        backend=shard.backend,
        heads=spec.heads,
        attention_norm=_load_layer_norm(shard, spec, f"{prefix}.layer_norm1"),
        qkv=_load_linear(shard, [f"{prefix}.self_attn.{part}_proj" for part in "qkv"], size, size),
        attention_output=_load_linear(shard, [f"{prefix}.self_attn.out_proj"], size, size),
        mlp_norm=_load_layer_norm(shard, spec, f"{prefix}.layer_norm2"),
        mlp=Mlp(shard.backend, MlpSpec(spec.mlp_size, spec.activation, is_gated=False), up, down),
    )


def _load_layer_norm(shard: Shard[Array], spec: VisionSpec, name: str) -> Norm[Array]:
    return load_norm(shard, NormSpec(spec.norm_epsilon, is_layer_norm=True), name, spec.hidden_size)


def _load_linear(shard: Shard[Array], names: list[str], outputs: int, inputs: int) -> Projection[Array]:
    parts = [shard.open(name, outputs, inputs) for name in names]
    return load_projection(shard.backend, parts, [shard.vector(f"{name}.bias", outputs) for name in names])


def _load_connector(shard: Shard[Array], spec: VisionSpec) -> Projection[Array]:
    inputs = spec.connector_inputs
    if spec.connector == "pixel_shuffle":
        stored = shard.open("connector.modality_projection.proj", shard.hidden_size, inputs)
        return load_projection(shard.backend, [stored], [])

    norm_spec = NormSpec(spec.norm_epsilon, weight_offset=1.0)
    norm = load_norm(shard, norm_spec, "multi_modal_projector.mm_soft_emb_norm", inputs)
    transposed = shard.weights.read("multi_modal_projector.mm_input_projection_weight", inputs, shard.hidden_size)
    backend = shard.backend
    matrix = backend.matrix([transposed.T.contiguous()], None)
    return lambda x: matrix.multiply(backend.norm(x, norm))
