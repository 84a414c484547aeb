"""An adapter in host memory. This module imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

HostTensor = NDArray[Any]
"""float32, float16, or the bits of bfloat16 as uint16."""


class Update(NamedTuple):
    """What an adapter adds to a matrix: scale * b @ a."""

    a: HostTensor
    """(rank, inputs)"""
    b: HostTensor
    """(outputs, rank)"""
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: bytes
    updates: Mapping[str, Update] = field(repr=False)
    """By the names that layers ask for, such as `layers.3.mlp.up_proj`."""
    changes_towers: bool = False
    """It also adapts the vision tower or the like. That part is not applied, so it is right only for text."""
    base_copies: Mapping[str, HostTensor] = field(default_factory=dict, repr=False)
    """With an adapted head, PEFT saves the head itself and the embedding. They must be the model's own."""
