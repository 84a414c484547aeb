"""Loads what both kinds of head have: norms, and a stack of layers that is cut as a decoder's is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from transom.services.kernels.backend import Layers, Norm, ReplayingBackend
from transom.services.kernels.batch import Array
from transom.services.kernels.hyper_connections import Reader
from transom.services.models.layers.decoder_layer import LayerLoader, Slot
from transom.services.models.layers.mixers.rope import RopeTables
from transom.services.models.layers.projection import load_norm
from transom.services.models.layers.residual import PlainResidual
from transom.services.models.layers.specs import DecoderSpec
from transom.services.models.layers.stacks import Ending, LayerStack
from transom.services.models.loading.shard import Shard


@dataclass(frozen=True)
class HeadLoader(Generic[Array]):
    shard: Shard[Array]
    """With the head's weights and its hidden size."""
    spec: DecoderSpec
    ropes: RopeTables[Array]
    kv_only: bool

    @property
    def residual(self) -> PlainResidual[Array]:
        return PlainResidual(self.shard)

    def norm(self, name: str, size: int | None = None) -> Norm[Array]:
        """All of a head's norms are of one kind."""
        return load_norm(self.shard, self.spec.final_norm, name, size or self.spec.hidden_size)

    def layer(
        self, kind: type[LayerLoader[Array]], index: int, stored_index: int, slots: Sequence[Slot]
    ) -> LayerLoader[Array]:
        layer = self.spec.layers[index]
        return kind(
            self.shard, layer, stored_index, index, tuple(slots), self.ropes, self.residual, self.spec.vocab_size
        )

    def stack(self, layers: Sequence[LayerLoader[Array]], read_state: Reader[Array]) -> Layers[Array]:
        *earlier, last = layers
        sublayers = [sublayer for layer in earlier for sublayer in layer.whole()]
        front = last.front()
        if self.kv_only:
            self.shard.weights.skip(f"layers.{last.index}")
            return LayerStack(sublayers, front, None)
        backend = self.shard.backend
        ending = Ending(backend, last.mixer_output(), list(last.after_mixer()), read_state, reads_pass=False)
        stack = LayerStack(sublayers, front, ending)
        return backend.replaying(stack) if isinstance(backend, ReplayingBackend) else stack
