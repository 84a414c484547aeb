"""MXFP4: each 32 weights of a row are 4-bit floats, two to a byte, with one power of two to scale them."""

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BIAS = 127


def groups_for(columns: int) -> int:
    return (columns + GROUP - 1) // GROUP


def dequantize(blocks: Tensor, scales: Tensor, columns: slice) -> Tensor:
    """Return some columns, exactly. `blocks` has the axes (row, group, byte), and `scales` the first two."""
    value_of_nibble = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)])
    byte = torch.arange(256)
    values_of_byte = torch.stack([value_of_nibble[byte % 16], value_of_nibble[byte // 16]], dim=1)

    groups = slice(columns.start // GROUP, groups_for(columns.stop))
    weights = functional.embedding(blocks[:, groups].int(), values_of_byte).flatten(2)
    weights *= torch.exp2(scales[:, groups, None].float() - _EXPONENT_BIAS)
    return weights.flatten(1).narrow(1, columns.start % GROUP, columns.stop - columns.start)
