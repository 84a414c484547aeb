"""What the loader and `transom plan` must agree on about a matrix: what it is rounded to, and where it is cut."""

from math import ceil
from typing import Literal, NamedTuple

from transom.services.kernels.quantization.formats import LAYER_FORMATS, VOCABULARY_FORMATS, WeightFormat

# Ranks share a quantized MLP in runs of this many columns, so that a cut leaves groups that kernels can take.
_MLP_UNIT = 32
# A matrix with the role "wide" is never quantized in memory.
MatrixRole = Literal["embedding", "head", "attention", "mlp", "wide"]


class MatrixSpec(NamedTuple):
    name: str
    role: MatrixRole
    outputs: int
    inputs: int
    split: Literal["outputs", "inputs"] | None = None
    """What the ranks share out. With None, each holds all of this shape."""
    copies: int = 1
    is_routed: bool = False
    """Its copies are the routed experts, which ranks may have whole."""


def packed_mlp_share(width: int, rank: int, ranks: int) -> slice | None:
    """A rank's part of the width of a quantized MLP. None if the MLP is too narrow to be shared in whole runs."""
    units = ceil(width / _MLP_UNIT)
    if units < ranks:
        return None
    return slice(units * rank // ranks * _MLP_UNIT, min(width, units * (rank + 1) // ranks * _MLP_UNIT))


def rounded_format(quantization: str | None, role: MatrixRole) -> WeightFormat | None:
    """What --quantization makes of a matrix."""
    if quantization is None or role == "wide":
        return None
    return VOCABULARY_FORMATS.get(quantization) if role in ("embedding", "head") else LAYER_FORMATS[quantization]
