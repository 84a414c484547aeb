"""Loads an MTP head: a projection of the embedding and the state, and then a layer like the target's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from transom.services.kernels.backend import Backend, Norm
from transom.services.kernels.batch import Array
from transom.services.models.drafters.head import Head, Vocabulary
from transom.services.models.drafters.spec import MtpSpec
from transom.services.models.drafters.stack import HeadLoader
from transom.services.models.layers.decoder_layer import LayerLoader, Slot
from transom.services.models.layers.embedding import OutputHead, TokenTable
from transom.services.models.loading.projections import Projection, load_projection


@dataclass(frozen=True)
class _Merge(Generic[Array]):
    backend: Backend[Array]
    embedding_norm: Norm[Array]
    state_norm: Norm[Array]
    projection: Projection[Array]

    def __call__(self, embeddings: Array, states: Array) -> tuple[Array, None]:
        backend = self.backend
        halves = [backend.norm(embeddings, self.embedding_norm), backend.norm(states, self.state_norm)]
        return self.projection(backend.concatenate(halves)), None


def load_mtp(
    loader: HeadLoader[Array],
    spec: MtpSpec,
    slots: Sequence[Slot],
    embedding: TokenTable[Array],
    output_head: OutputHead[Array] | None,
) -> Head[Array]:
    """The embedding and the output head are the target's."""
    shard = loader.shard
    width = shard.hidden_size
    # Quantized checkpoints have this matrix wide, and so --quantization leaves it alone too.
    projection = load_projection(shard.backend, [shard.open("eh_proj", width, 2 * width)], [])
    merge = _Merge(shard.backend, loader.norm("enorm"), loader.norm("hnorm"), projection)
    layer = loader.layer(LayerLoader, 0, spec.layer, slots)
    layers = loader.stack([layer], loader.residual.head_reader(loader.norm("final_norm")))
    vocabulary = None if output_head is None else Vocabulary(lambda states: states, output_head)
    return Head(shard.backend, lambda features: features, embedding, merge, layers, vocabulary)
