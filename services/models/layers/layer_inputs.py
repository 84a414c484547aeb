"""Per-layer embeddings: a small vector for each token and layer, and the sublayer that takes it in.

Every rank has the whole of each projection, since they are small, and a share of the table's vocabulary.
"""

from dataclasses import dataclass
from typing import Any, Generic, cast

from transom.services.kernels.backend import Backend, Norm
from transom.services.kernels.batch import Array, Batch
from transom.services.models.layers.embedding import TokenTable, load_token_table
from transom.services.models.layers.projection import Normalized, load_norm
from transom.services.models.layers.specs import LayerInputSpec
from transom.services.models.layers.sublayers import Pass
from transom.services.models.loading.projections import Projection
from transom.services.models.loading.shard import Shard


@dataclass(frozen=True)
class LayerInputEmbedding(Generic[Array]):
    """Makes the inputs of all layers, from a table of their own and from the token's usual embedding."""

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
class LayerInput(Generic[Array]):
    backend: Backend[Array]
    spec: LayerInputSpec
    layer: int
    gate: Projection[Array]
    output: Projection[Array]

    def __call__(self, residual: Array, update: Any, step: Pass) -> Array:
        self.backend.add(residual, update, 1.0)
        first_column = self.layer * self.spec.size
        gated = self.backend.activate_times(self.gate(residual), self.spec.activation, step.extra, first_column)
        return self.output(gated)


def load_layer_input_embedding(
    shard: Shard[Array], spec: LayerInputSpec, layers: int, used_layers: int
) -> LayerInputEmbedding[Array]:
    """Load the parts for the first `used_layers` of the model's `layers`."""
    used = slice(0, used_layers * spec.size)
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
