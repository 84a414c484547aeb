"""The `HyperConnectionKernels` in plain torch. Arithmetic is float32, and results are rounded once."""

import torch
from torch import Tensor
from torch.nn import functional

from transom.services.kernels.hyper_connections import HyperConnection, ResidualRow


class TorchReader:
    def __init__(self, connection: HyperConnection, norm_weight: Tensor, norm_epsilon: float) -> None:
        device = norm_weight.device
        self._row = connection.row(len(norm_weight))
        self._projection = connection.projection.to(device, copy=True, memory_format=torch.contiguous_format)
        self._scales = connection.scale_of_each_logit(self._row.streams).to(device)
        self._bias = connection.bias.to(device, copy=True)
        self._epsilon = connection.epsilon
        self._input_epsilon = connection.input_epsilon
        self._sinkhorn_rounds = connection.sinkhorn_rounds
        self._is_head = connection.is_head
        self._norm_weight = norm_weight
        self._norm_epsilon = norm_epsilon

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        count, width = self._row
        streams = streams_of(residual, self._row)
        post, mixing = gates_of(residual, self._row).tensor_split([count], dim=1)
        mixing = torch.unflatten(mixing, 1, (count, count))
        if update is not None:
            streams.copy_(post[:, :, None] * update[:, None] + mixing.mT @ streams.float())

        normed = functional.rms_norm(streams.float().flatten(1), [count * width], eps=self._input_epsilon)
        logits = functional.linear(normed, self._projection) * self._scales + self._bias
        pre_logits, post_logits, mixing_logits = logits.tensor_split([count, 2 * count], dim=1)
        if not self._is_head:
            post.copy_(2 * post_logits.sigmoid())
            mixing.copy_(self._sinkhorn(mixing_logits.reshape(mixing.shape)))
        pre = pre_logits.sigmoid() + self._epsilon
        collapsed = (pre[:, :, None] * streams).sum(dim=1)
        return functional.rms_norm(collapsed, [width], self._norm_weight, self._norm_epsilon).to(residual.dtype)

    def _sinkhorn(self, logits: Tensor) -> Tensor:
        mixing = logits.softmax(dim=2) + self._epsilon
        mixing /= mixing.sum(dim=1, keepdim=True) + self._epsilon
        for _ in range(self._sinkhorn_rounds - 1):
            mixing /= mixing.sum(dim=2, keepdim=True) + self._epsilon
            mixing /= mixing.sum(dim=1, keepdim=True) + self._epsilon
        return mixing


def spread(embeddings: Tensor, streams: int) -> Tensor:
    row = ResidualRow(streams, embeddings.shape[1])
    residual = embeddings.new_empty(len(embeddings), row.size(embeddings.itemsize))
    streams_of(residual, row).copy_(embeddings[:, None])
    return residual


def reader(connection: HyperConnection, norm_weight: Tensor, norm_epsilon: float) -> TorchReader:
    return TorchReader(connection, norm_weight, norm_epsilon)


def streams_of(residual: Tensor, row: ResidualRow) -> Tensor:
    """View the streams as (tokens, streams, width)."""
    return torch.unflatten(residual[:, : row.streams * row.width], 1, row)


def gates_of(residual: Tensor, row: ResidualRow) -> Tensor:
    """View `post` and `mixing` as float32, (tokens, gates)."""
    return residual[:, row.first_gate :].view(torch.float32)[:, : row.gates]
