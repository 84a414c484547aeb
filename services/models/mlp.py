"""A layer's MLP: a plain one, or a mixture of experts.

Nothing here reads a value back from the device, and each token's arithmetic is the same in any batch.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Generic

import torch
from torch import Tensor

from transom.services.kernels.activations import Activation
from transom.services.kernels.backend import Backend, Matrix, Stack
from transom.services.kernels.batch import Array
from transom.services.models.spec import Experts


@dataclass(frozen=True)
class Mlp(Generic[Array]):
    backend: Backend[Array]
    activation: Activation
    is_gated: bool
    up: Matrix[Array]
    down: Matrix[Array]

    def __call__(self, x: Array) -> Array:
        return self.down.multiply(self.backend.activate(self.up.multiply(x), self.activation, self.is_gated))


@dataclass(frozen=True)
class Mixture(Generic[Array]):
    backend: Backend[Array]
    activation: Activation
    shape: Experts
    router: Matrix[Array]
    preference: Tensor | None
    """Added to the scores for choosing, and not for weighing."""
    up: Stack[Array]
    down: Stack[Array]
    shared: Mlp[Array] | None

    def __call__(self, x: Array) -> Array:
        backend, rows = self.backend, self.backend.tensor(x)
        chosen, weights = self._choose(backend.tensor(self.router.multiply(x)))
        experts, order = chosen.flatten().sort()
        numbers = torch.arange(self.shape.count + 1, device=rows.device)
        starts = backend.array(torch.searchsorted(experts, numbers, out_int32=True))
        hidden = self.up.multiply_runs(backend.array(rows[order // self.shape.chosen]), starts)
        outputs = backend.tensor(self.down.multiply_runs(backend.activate(hidden, self.activation, True), starts))
        by_token = torch.empty_like(outputs).index_copy_(0, order, outputs).view(len(rows), self.shape.chosen, -1)
        terms = list((by_token * weights[..., None]).unbind(1))
        if self.shared is not None:
            terms.append(backend.tensor(self.shared(x)))
        return backend.array(reduce(torch.add, terms).to(rows.dtype))

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights."""
        shape = self.shape
        if shape.scoring == "softmax":
            scores = logits.softmax(dim=1)
        else:
            # torch.sigmoid rounds the last few elements of a tensor in another way than the rest.
            scores = torch.stack([logits, torch.zeros_like(logits)], dim=2).softmax(dim=2)[..., 0]
        merits = scores if self.preference is None else scores + self.preference
        if shape.chosen_groups < shape.groups:
            grouped = merits.reshape(len(merits), shape.groups, -1)
            group_merits = grouped.topk(1 if shape.scoring == "softmax" else 2).values.sum(dim=2)
            losers = group_merits.topk(shape.groups - shape.chosen_groups, largest=False).indices
            merits = grouped.scatter(1, losers[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
        chosen = merits.topk(shape.chosen).indices
        weights = scores.gather(1, chosen)
        if shape.is_normalized:
            weights = weights / (weights.cumsum(dim=1)[:, -1:] + torch.finfo(weights.dtype).tiny)
        return chosen, weights * shape.scale
