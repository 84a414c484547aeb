"""Tables for rotary position embeddings, with each supported scaling."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def rotation_table(rope: Mapping[str, Any], head_size: int, positions: int, max_positions: int) -> Tensor:
    """A row for each position: the cosines of its angles, then their sines."""
    # In float32, as models are trained: at long range, exact angles would differ from the learned ones.
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)
    magnitude = 1.0
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    elif rope["rope_type"] == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / math.tau
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        frequencies = _slowed(frequencies, rope["factor"], share=(high - turns) / (high - low))
    elif rope["rope_type"] == "yarn":
        factor = rope["factor"] or max_positions / rope["original_max_position_embeddings"]
        frequencies = _slowed(frequencies, factor, _yarn_share(rope, head_size))
        magnitude = _yarn_magnitude(rope, factor)
    angles = torch.outer(torch.arange(positions).float(), frequencies).double()
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * magnitude).float()


def _slowed(frequencies: Tensor, factor: float, share: Tensor) -> Tensor:
    return torch.lerp(frequencies, frequencies / factor, share.clamp(0, 1))


def _yarn_share(rope: Mapping[str, Any], head_size: int) -> Tensor:
    def pair_that_turns(turns: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / turns
        return head_size / 2 * math.log(wavelength / math.tau, rope["rope_theta"])

    low, high = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_size - 1)
    return (torch.arange(head_size // 2) - low) / (high - low or 0.001)


def _yarn_magnitude(rope: Mapping[str, Any], factor: float) -> float:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return magnitude(rope["mscale"]) / magnitude(rope["mscale_all_dim"])
    return magnitude(1)
