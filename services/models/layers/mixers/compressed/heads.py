"""Loads what makes a head's elements, in the order that the kernels rotate them in.

A checkpoint pairs neighbours among the last elements of a head, and the kernels pair their two halves. Queries, rows
and entries are reordered alike, and undoing RoPE on the output puts it back in the checkpoint's order.
"""

import torch
from torch import Tensor

from transom.services.kernels.batch import Array
from transom.services.models.layers.mixers.rope import paired_as_halves
from transom.services.models.loading.shard import Shard


def element_order(head_size: int, rope_size: int, heads: slice = slice(0, 1)) -> Tensor:
    """The order in which to load the elements of some heads, out of those of all."""
    unrotated = head_size - rope_size
    within_head = torch.cat([torch.arange(unrotated), unrotated + paired_as_halves(rope_size)])
    head_starts = torch.arange(heads.start, heads.stop) * head_size
    return (head_starts[:, None] + within_head).flatten()


def load_head_norm_weight(shard: Shard[Array], name: str, head_size: int, rope_size: int) -> Array:
    stored = shard.vector(f"{name}.weight", head_size)
    return shard.backend.array(stored[element_order(head_size, rope_size)])
