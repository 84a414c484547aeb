"""Per-layer embeddings: a small vector for each token and layer, and the sublayer that takes it in.

Every rank has the whole of each projection, since they are small, and a share of the table's vocabulary. A stage has
only its own layers' parts of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, cast

from transom.services.kernels.backend import Backend, Layers, Norm
from transom.services.kernels.batch import Array, Batch
from transom.services.models.layers.embedding import TokenTable, load_token_table
from transom.services.models.layers.projection import Normalized, load_norm
from transom.services.models.layers.specs import LayerInputSpec
from transom.services.models.layers.sublayers import Pass
from transom.services.models.loading.projections import Projection
from transom.services.models.loading.shard import Shard


@dataclass(frozen=True)
class LayerInputEmbedding(Generic[Array]):
    """Makes the inputs of a stage's layers, from a table of their own and from the token's usual embedding."""

    backend: Backend[Array]
    size: int
    table: TokenTable[Array]
    projection: Projection[Array]
    norm: Norm[Array]

    def __call__(self, batch: Batch[Array], embeddings: Any) -> Array:
        """Return (tokens, layers * size)."""
        projected: Any = self.projection(embeddings)
        projected *= embeddings.shape[1] ** -0.5
        looked_up: Any = self.table(batch.tokens)
        inputs: Any = self.backend.norm(projected.reshape(-1, self.size), self.norm)
        self.backend.add(inputs, looked_up.reshape(-1, self.size), 0.5**0.5)
        return cast(Array, inputs.reshape(len(embeddings), -1))


@dataclass(frozen=True)
class WithLayerInputs(Generic[Array]):
    """Runs a stage's layers with their inputs.

    The embedding travels on beside the residual, since it is far narrower than the inputs of the layers that are left.
    """

    backend: Backend[Array]
    embedding: LayerInputEmbedding[Array]
    layers: Layers[Array]
    is_first_stage: bool
    is_last_stage: bool

    def __call__(self, rows: Array, batch: Batch[Array], pools: Sequence[Array]) -> Array | None:
        residual, embeddings = (rows, rows) if self.is_first_stage else self.backend.split(rows, 2)
        inputs = self.embedding(batch, embeddings)
        if self.is_last_stage:
            return self.layers(residual, inputs, batch, pools)
        # The layers overwrite the residual, which in the first stage is the embeddings.
        kept_embeddings = self.backend.concatenate([embeddings])
        handed_residual: Any = self.layers(residual, inputs, batch, pools)
        return self.backend.concatenate([handed_residual, kept_embeddings])


@dataclass(frozen=True)
class LayerInput(Generic[Array]):
    backend: Backend[Array]
    spec: LayerInputSpec
    layer: int
    """Counted within its stage."""
    gate: Projection[Array]
    output: Projection[Array]

    def __call__(self, residual: Array, update: Any, step: Pass) -> Array:
        self.backend.add(residual, update, 1.0)
        first_column = self.layer * self.spec.size
        gated = self.backend.activate_times(self.gate(residual), self.spec.activation, step.extra, first_column)
        return self.output(gated)


def load_layer_input_embedding(
    shard: Shard[Array], spec: LayerInputSpec, layers: int, used_layers: range
) -> LayerInputEmbedding[Array]:
    """Load the parts for the `used_layers` of the model's `layers`."""
    used = slice(used_layers.start * spec.size, used_layers.stop * spec.size)
    stored = shard.open("embed_tokens_per_layer", spec.vocab_size, layers * spec.size)
    own_rows = shard.rounded(stored.take_rows(shard.ranks.share(spec.vocab_size)), "embedding").take_columns(used)
    projection = shard.open("per_layer_model_projection", layers * spec.size, shard.hidden_size)
    return LayerInputEmbedding(
        backend=shard.backend,
        size=spec.size,
        table=load_token_table(shard, own_rows, spec.vocab_size, spec.size**0.5),
        projection=shard.project(projection.take_rows(used)),
        norm=load_norm(shard, spec.norm, "per_layer_projection_norm", spec.size),
    )


def load_layer_input(shard: Shard[Array], spec: LayerInputSpec, prefix: str, layer: int) -> LayerInput[Array]:
    gate = shard.project(shard.open(f"{prefix}.per_layer_input_gate", spec.size, shard.hidden_size))
    output = shard.project(shard.open(f"{prefix}.per_layer_projection", shard.hidden_size, spec.size))
    norm = load_norm(shard, spec.norm, f"{prefix}.post_per_layer_input_norm", shard.hidden_size)
    return LayerInput(shard.backend, spec, layer, gate, Normalized(shard.backend, output, norm))
