"""The kernels of hyper-connections, with which the residual is several streams in place of one.

A sublayer reads a weighted sum of the streams. Its update is added to each stream with a weight of its own, while a
matrix mixes the streams. All these weights, the gates, are projected from the token's streams:

    input       = norm(sum over i of pre[i] * stream[i])
    stream[j]  <- post[j] * update + sum over i of mixing[i, j] * stream[i]

As with a plain residual, an update is added late, by whoever reads next. Until then its gates wait in the residual's
own row, so any of the rows can be taken out and go on alone:

    | stream 0 | stream 1 | ... | padding | post | mixing | padding |

The gates are float32, whatever the type of the streams. No operation reads a value back from the device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from transom.services.kernels.batch import Array

_ALIGNMENT = 16  # elements, so that a GPU reads the streams of every row in whole vectors
_GATE_BYTES = 4

# It takes the residual, and the update that is yet to be added to it, which only the first sublayer lacks. It adds
# that in place, leaves the gates for the next one, and returns the sublayer's input. Update and input are one stream
# wide.
Reader = Callable[[Array, Array | None], Array]


@dataclass(frozen=True)
class HyperConnection:
    """The parameters of one sublayer's gates, as float32 tensors on the host.

    There is a logit for each of `pre`, `post` and `mixing`, in that order. The head has no update, and so only `pre`.
    """

    projection: Tensor
    """(logits, streams * width). Its input is all streams of a token, after one RMS norm without a weight."""
    bias: Tensor
    """(logits,), added after the scales."""
    scales: Tensor
    """What the products for `pre`, `post` and `mixing` are multiplied by: (3,), or for the head (1,)."""
    epsilon: float
    """It is added to the sigmoids that make `pre`, to the softmax of `mixing`, and to each of Sinkhorn's divisors."""
    input_epsilon: float
    """Of the norm before the projection."""
    sinkhorn_rounds: int
    """How often the rows and then the columns of `mixing` are divided by their sums. A softmax does the first rows."""

    @property
    def is_head(self) -> bool:
        return len(self.scales) == 1

    def row(self, width: int) -> "ResidualRow":
        return ResidualRow(self.projection.shape[1] // width, width)

    def scale_of_each_logit(self, streams: int) -> Tensor:
        counts = self.scales.new_tensor([streams, streams, streams * streams]).long()
        return self.scales.repeat_interleave(counts[: len(self.scales)])


class ResidualRow(NamedTuple):
    """Where things are in a token's row of the residual."""

    streams: int
    width: int

    @property
    def gates(self) -> int:
        return self.streams * (1 + self.streams)

    @property
    def first_gate(self) -> int:
        return _aligned(self.streams * self.width)

    def size(self, element_bytes: int) -> int:
        return self.first_gate + _aligned(self.gates * _GATE_BYTES // element_bytes)


class HyperConnectionKernels(Protocol[Array]):
    def spread(self, embeddings: Array, streams: int, /) -> Array:
        """Make a residual in which every stream is a copy of the embedding."""

    def reader(self, connection: HyperConnection, norm_weight: Array, norm_epsilon: float, /) -> Reader[Array]:
        """Copy a connection to the device. The RMS norm is that of the sublayer's input, and its weight is float32."""


def _aligned(elements: int) -> int:
    return -(-elements // _ALIGNMENT) * _ALIGNMENT
