"""The parts of a decoder layer, each of which reads the residual and has something to add to it.

The residual is added to in place, and late: a sublayer returns its `update`, and the next one adds that in the same
kernel that normalizes. That is its `read`, which residual.py makes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol

from transom.services.kernels.backend import Backend, Norm
from transom.services.kernels.batch import Array, Batch
from transom.services.kernels.hyper_connections import Reader
from transom.services.models.loading.projections import Projection


@dataclass(slots=True)
class Pass:
    """What a forward pass gives its sublayers besides the residual."""

    batch: Batch[Any]
    pools: Sequence[Any]
    extra: Any
    """What the embedding made besides the residual, if anything, with a row for each token."""
    chosen: Any = None
    """The entries that the latest indexer has chosen for each token, which later layers may attend to as well."""


# It takes the residual, the update that is yet to be added to it, and the pass. It returns the next update.
Sublayer = Callable[[Array, Array | None, Pass], Array | None]


class Mixer(Protocol[Array]):
    """Attention or a recurrence, up to its output projection. A layer may be run for its cache alone."""

    def store(self, x: Array, step: Pass, /) -> Any:
        """Write the batch to the cache, and return what `attend` needs."""

    def attend(self, stored: Any, step: Pass, /) -> Array:
        """Return what each token reads from the cache."""


@dataclass(frozen=True)
class MixerFront(Generic[Array]):
    """All of a layer that its own cache depends on."""

    read: Reader[Array]
    mixer: Mixer[Array]

    def store(self, residual: Array, update: Array | None, step: Pass) -> Any:
        return self.mixer.store(self.read(residual, update), step)


@dataclass(frozen=True)
class Mixing(Generic[Array]):
    front: MixerFront[Array]
    output: Projection[Array]

    def __call__(self, residual: Array, update: Array | None, step: Pass) -> Array:
        front = self.front
        return self.output(front.mixer.attend(front.store(residual, update, step), step))


@dataclass(frozen=True)
class FeedForward(Generic[Array]):
    read: Reader[Array]
    mlp: Projection[Array]

    def __call__(self, residual: Array, update: Array | None, step: Pass) -> Array:
        return self.mlp(self.read(residual, update))


@dataclass(frozen=True)
class HashedFeedForward(Generic[Array]):
    """An MoE that looks each token's experts up by its id."""

    read: Reader[Array]
    moe: Callable[[Array, Array], Array]
    complete: Projection[Array]
    """What comes between a rank's term and the residual."""

    def __call__(self, residual: Array, update: Array | None, step: Pass) -> Array:
        return self.complete(self.moe(self.read(residual, update), step.batch.tokens))


@dataclass(frozen=True)
class WithSideMoe(Generic[Array]):
    """An MLP and an MoE side by side, as `SideMoeSpec` describes."""

    backend: Backend[Array]
    dense: FeedForward[Array]
    experts: Projection[Array]
    """It takes the residual itself."""
    output_norm: Norm[Array]

    def __call__(self, residual: Array, update: Array | None, step: Pass) -> Array:
        dense = self.dense(residual, update, step)
        return self.backend.norm(dense, self.output_norm, self.experts(residual))


@dataclass(frozen=True)
class Scaling(Generic[Array]):
    """Multiplies the whole residual."""

    backend: Backend[Array]
    scale: float

    def __call__(self, residual: Array, update: Any, step: Pass) -> None:
        self.backend.add(residual, update, self.scale)
