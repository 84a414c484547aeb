"""Tables for rotary position embeddings (RoPE), with each supported scaling, and for scaling queries by position."""

import math
from collections.abc import Mapping
from typing import Any, Generic

import torch
from torch import Tensor

from transom.services.kernels.backend import Backend
from transom.services.kernels.batch import Array
from transom.services.models.layers.specs import QueryScaling, RopeParameters

# This bounds the float64 intermediates, which for a million positions would take gigabytes.
_POSITIONS_AT_ONCE = 1 << 14


class RopeTables(Generic[Array]):
    """Makes each distinct table once, for all the layers that use it. A table has a row for each of `positions`."""

    def __init__(self, backend: Backend[Array], positions: int, max_positions: int) -> None:
        self._backend = backend
        self._positions = positions
        self._max_positions = max_positions
        self._tables: dict[tuple[str, int], Array] = {}
        self._query_scales: dict[QueryScaling, Array] = {}

    def table(self, rope: RopeParameters, rotary_size: int) -> Array:
        key = (str(rope), rotary_size)
        if key not in self._tables:
            table = _rotation_table(rope, rotary_size, self._positions, self._max_positions)
            self._tables[key] = self._backend.array(table)
        return self._tables[key]

    def query_scales(self, scaling: QueryScaling) -> Array:
        if scaling not in self._query_scales:
            periods = (torch.arange(self._positions) + scaling.offset) // scaling.period
            scales = 1 + scaling.strength * periods.double().log1p()
            self._query_scales[scaling] = self._backend.array(scales.float())
        return self._query_scales[scaling]


def paired_as_halves(size: int) -> Tensor:
    """The order in which to load elements that RoPE pairs as neighbours, since the kernels pair the two halves.

    Queries and keys are reordered alike, which leaves their dot products as they were.
    """
    return torch.arange(size).view(-1, 2).T.flatten()


def _rotation_table(rope: Mapping[str, Any], rotary_size: int, positions: int, max_positions: int) -> Tensor:
    """A row for each position: the cosines of its angles, then their sines."""
    # In float32, as models are trained: at long range, exact angles would differ from the learned ones.
    exponents = torch.arange(0, rotary_size, 2).float() / rotary_size
    frequencies = 1.0 / rope["rope_theta"] ** exponents
    magnitude = 1.0
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    elif rope["rope_type"] == "proportional":
        frequencies /= rope.get("factor", 1)
        turning_pairs = int(rope.get("partial_rotary_factor", 1) * rotary_size // 2)
        frequencies[turning_pairs:] = 0
    elif rope["rope_type"] == "llama3":
        frequencies = _interpolated(frequencies, rope["factor"], _llama3_ramp(rope, frequencies))
    elif rope["rope_type"] == "yarn":
        factor = rope["factor"] or max_positions / rope["original_max_position_embeddings"]
        frequencies = _interpolated(frequencies, factor, _yarn_ramp(rope, rotary_size))
        magnitude = _yarn_magnitude(rope, factor)
    table = torch.empty(positions, 2 * len(frequencies))
    for some_positions in torch.split(torch.arange(positions), _POSITIONS_AT_ONCE):
        angles = torch.outer(some_positions.float(), frequencies).double()
        table[some_positions] = (torch.cat([angles.cos(), angles.sin()], dim=1) * magnitude).float()
    return table


def _interpolated(frequencies: Tensor, factor: float, ramp: Tensor) -> Tensor:
    """Divide by `factor` where the ramp is 1 or more, keep the frequency where it is 0 or less, and blend between."""
    return torch.lerp(frequencies, frequencies / factor, ramp.clamp(0, 1))


def _llama3_ramp(rope: Mapping[str, Any], frequencies: Tensor) -> Tensor:
    """It rises as a pair makes fewer turns over the original context."""
    turns = rope["original_max_position_embeddings"] * frequencies / math.tau
    low: float = rope["low_freq_factor"]
    high: float = rope["high_freq_factor"]
    ramp: Tensor = (high - turns) / (high - low)
    return ramp


def _yarn_ramp(rope: Mapping[str, Any], rotary_size: int) -> Tensor:
    """It rises from the pair that makes `beta_fast` turns over the original context to the one with `beta_slow`."""

    def pair_that_turns(turns: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / turns
        return rotary_size / 2 * math.log(wavelength / math.tau, rope["rope_theta"])

    low = pair_that_turns(rope.get("beta_fast") or 32)
    high = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, rotary_size - 1)
    width = 0.001 if high == low else high - low
    return (torch.arange(rotary_size // 2) - low) / width


def _yarn_magnitude(rope: Mapping[str, Any], factor: float) -> float:
    """What YaRN multiplies the rotated part of queries and keys by."""

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return magnitude(rope["mscale"]) / magnitude(rope["mscale_all_dim"])
    return magnitude(1)
