"""Multi-head latent attention, without ever making a head's K or V.

The matrix that would expand the latent into a head's keys is applied to its query instead, and the one for its values
to its output. That leaves attention with one KV head, whose row is the latent and then the rotary part.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from transom.services.kernels.backend import Backend, Matrix, Norm, Stack
from transom.services.kernels.batch import Array
from transom.services.models.spec import Latent


@dataclass(frozen=True)
class Normalized(Generic[Array]):
    backend: Backend[Array]
    matrix: Matrix[Array]
    norm: Norm[Array]

    def __call__(self, x: Array) -> Array:
        return self.backend.norm(self.matrix.multiply(x), self.norm)


@dataclass(frozen=True)
class LatentInput(Generic[Array]):
    backend: Backend[Array]
    shape: Latent
    compress_query: Callable[[Array], Array] | None
    query: Matrix[Array]
    latent: Callable[[Array], Array]
    rotary: Matrix[Array]
    keys: Stack[Array]

    def __call__(self, x: Array) -> Array:
        """Each query head, and then the row to cache."""
        tensor, key_size = self.backend.tensor, self.shape.key_size
        queries = tensor(self.query.multiply(self.compress_query(x) if self.compress_query else x))
        queries = queries.view(len(queries), -1, key_size + self.shape.rotary_size)
        heads = torch.cat([_by_head(self.backend, self.keys, queries[..., :key_size]), queries[..., key_size:]], dim=2)
        parts = [heads.flatten(1), tensor(self.latent(x)), tensor(self.rotary.multiply(x))]
        return self.backend.array(torch.cat(parts, dim=1))


@dataclass(frozen=True)
class LatentOutput(Generic[Array]):
    backend: Backend[Array]
    shape: Latent
    values: Stack[Array]
    output: Matrix[Array]

    def __call__(self, mixed: Array) -> Array:
        latents = self.backend.tensor(mixed)
        heads = _by_head(self.backend, self.values, latents.view(len(latents), -1, self.shape.size))
        return self.output.multiply(self.backend.array(heads.flatten(1).contiguous()))


def _by_head(backend: Backend[Array], stack: Stack[Array], x: Tensor) -> Tensor:
    """x has the axes (token, head, element), and so does the result."""
    return backend.tensor(stack.multiply_each(backend.array(x.transpose(0, 1)))).transpose(0, 1)
