"""MXFP4: each 32 weights of a row are 4-bit floats, two to a byte, with one power of two to scale them."""

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BIAS = 127


def dequantize(blocks: Tensor, scales: Tensor, columns: slice) -> Tensor:
    """`blocks` has the axes (row, group, byte), and `scales` the first two. The result is exact."""
    values = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)])
    byte = torch.arange(256)
    pairs = torch.stack([values[byte % 16], values[byte // 16]], dim=1)
    groups = slice(columns.start // GROUP, -(-columns.stop // GROUP))
    weights = functional.embedding(blocks[:, groups].int(), pairs).flatten(2)
    weights *= torch.exp2(scales[:, groups, None].float() - _EXPONENT_BIAS)
    return weights.flatten(1).narrow(1, columns.start % GROUP, columns.stop - columns.start)
