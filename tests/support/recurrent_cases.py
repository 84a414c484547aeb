"""Inputs on which a backend's recurrent kernels are compared with the torch backend's, on any device."""

from dataclasses import dataclass

import numpy as np
import torch

from transom.services.kernels.batch import flat_batch
from transom.services.kernels.recurrent import Recurrence, StateSlot
from transom.services.kernels.torch.recurrent import matrices_in, tails_in


@dataclass(frozen=True)
class Shape:
    rule: str
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    width: int = 4

    @property
    def channels(self):
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def projected_width(self):
        return self.channels + self.value_heads * (self.value_size + (2 if self.rule == "delta" else 1))


def random_layer(shape, device="cpu"):
    """Its matrices and tails start in the middle of a page. Its heads decay at rates from slow to very fast."""
    heads = shape.value_heads
    is_mamba = shape.rule == "mamba2"
    last_matrix_column = (4 + heads - 1) // 3
    return Recurrence(
        rule=shape.rule,
        slot=StateSlot(1, 4, 3, last_matrix_column + 1, 3, 2),
        key_heads=shape.key_heads,
        value_heads=heads,
        key_size=shape.key_size,
        value_size=shape.value_size,
        convolution=torch.randn(shape.width, shape.channels, device=device) / shape.width**0.5,
        convolution_bias=0.3 * torch.randn(shape.channels, device=device) if is_mamba else None,
        decay_rate=-torch.logspace(-2, 1.5, heads, device=device),
        step_bias=torch.randn(heads, device=device),
        least_step=0.2 if is_mamba else 0.0,
        skip=torch.randn(heads, device=device) if is_mamba else None,
        norm_weight=1 + 0.3 * torch.randn(heads * shape.value_size, device=device),
        norm_epsilon=1e-3,
    )


def blank_blocks(layer, sequences):
    """A pool that is NaN in every dtype, and a row of scattered pages for each sequence."""
    slot = layer.slot
    columns = slot.tail_column + (slot.first_tail + layer.key_heads - 1) // slot.tails_per_page + 1
    matrices = slot.matrices_per_page * layer.key_size * layer.value_size
    tails = slot.tails_per_page * (len(layer.convolution) - 1) * layer.tail_channels
    page_bytes = (4 * max(matrices, tails) // 16 + 1) * 16
    pool = torch.full((sequences * columns, page_bytes), 0xFF, dtype=torch.uint8, device=layer.convolution.device)
    return pool, np.random.default_rng(0).permutation(len(pool)).astype(np.int32).reshape(sequences, columns)


def batch_of(spans, tables, device="cpu"):
    starts, ends = np.array(list(spans), np.int32).T
    offsets = np.zeros((2, len(tables)), np.int32)
    offsets[1] = np.arange(len(tables)) * tables.shape[1]
    tokens = np.zeros((ends - starts).sum(), np.int32)
    batch = flat_batch(tokens, starts, ends - starts, np.empty(0, np.int32), offsets, tables.flatten())
    return batch.converted(lambda array: torch.from_numpy(array).to(device))


def state_of(pool, table, layer, dtype):
    """Views of one sequence's matrices, and of its tails."""
    table = torch.from_numpy(table)
    return matrices_in(pool, table, layer), tails_in(pool, table, layer, dtype)
