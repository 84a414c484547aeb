"""The spec of a norm."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NormSpec:
    epsilon: float
    is_layer_norm: bool = False
    """Layer norm with a bias, rather than RMS norm."""
    weight_offset: float = 0.0
    """Added to each stored weight."""
    has_weight: bool = True
