"""The two kinds of residual: the usual one, and several streams with hyper-connections.

A sublayer knows neither. It has a reader, which takes in the last sublayer's update and returns the normalized input.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from transom.services.kernels.backend import Layers, Norm
from transom.services.kernels.batch import Array
from transom.services.kernels.hyper_connections import HyperConnection, Reader
from transom.services.models.layers.specs import DecoderSpec, HyperConnectionSpec
from transom.services.models.loading.shard import Shard

_HEAD = "hc_head"
_PARTS = ("fn", "base", "scale")


@dataclass(frozen=True)
class PlainResidual(Generic[Array]):
    shard: Shard[Array]

    def reader(self, connection: str, norm: Norm[Array]) -> Reader[Array]:
        return self.head_reader(norm)

    def head_reader(self, norm: Norm[Array]) -> Reader[Array]:
        add_and_normalize = self.shard.backend.norm
        return lambda residual, update: add_and_normalize(residual, norm, update)

    def update_adder(self) -> Callable[[Array, Array], object]:
        """What adds a stage's last update in place, just as the next reader would, so that it need not be sent."""
        add = self.shard.backend.add
        return lambda residual, update: add(residual, update, 1.0)

    def skip_head(self) -> None:
        """It has no weights."""

    def around(self, layers: Layers[Array]) -> Layers[Array]:
        return layers


@dataclass(frozen=True)
class StreamResidual(Generic[Array]):
    shard: Shard[Array]
    spec: HyperConnectionSpec

    def reader(self, connection: str, norm: Norm[Array]) -> Reader[Array]:
        """A sublayer has a scale for each of its three kinds of gate."""
        return self._load(connection, self.spec.sublayer_gates, 3, norm)

    def head_reader(self, norm: Norm[Array]) -> Reader[Array]:
        """The head only reads."""
        return self._load(_HEAD, self.spec.streams, 1, norm)

    def update_adder(self) -> Callable[[Array, Array], object]:
        """Any reader does that. A head's costs least, and since what it reads is dropped, it needs no real weights."""
        streams, width = self.spec.streams, self.shard.hidden_size
        blank = self._connection(torch.zeros(streams, streams * width), torch.zeros(streams), torch.zeros(1))
        backend = self.shard.backend
        return backend.hyper_connections.reader(blank, backend.array(torch.ones(width)), self.spec.input_epsilon)

    def skip_head(self) -> None:
        self.shard.weights.skip_tensors(*(f"{_HEAD}_{part}" for part in _PARTS))

    def around(self, layers: Layers[Array]) -> Layers[Array]:
        """Every stream starts as a copy of the embedding."""
        spread = self.shard.backend.hyper_connections.spread
        streams = self.spec.streams
        return lambda embeddings, extra, batch, pools: layers(spread(embeddings, streams), extra, batch, pools)

    def _load(self, name: str, gates: int, scales: int, norm: Norm[Array]) -> Reader[Array]:
        def read(part: str, *shape: int) -> Tensor:
            """These stay in float32 whatever the model's dtype."""
            return self.shard.weights.read(f"{name}_{part}", *shape).to(torch.float32)

        projection = read("fn", gates, self.spec.streams * self.shard.hidden_size)
        connection = self._connection(projection, read("base", gates), read("scale", scales))
        return self.shard.backend.hyper_connections.reader(connection, norm.weight, norm.epsilon)

    def _connection(self, projection: Tensor, bias: Tensor, scales: Tensor) -> HyperConnection:
        spec = self.spec
        return HyperConnection(projection, bias, scales, spec.epsilon, spec.input_epsilon, spec.sinkhorn_rounds)


Residual = PlainResidual[Array] | StreamResidual[Array]


def residual_of(shard: Shard[Array], spec: DecoderSpec) -> Residual[Array]:
    if spec.hyper_connections is None:
        return PlainResidual(shard)
    return StreamResidual(shard, spec.hyper_connections)
