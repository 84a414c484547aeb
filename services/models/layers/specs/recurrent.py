"""What a recurrent layer computes, as plain values. kernels/recurrent.py has the rules.

This module imports no torch.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from transom.services.models.quantization.matrices import MatrixRole, MatrixSpec
from transom.transceiver.cache_specs import StateSpec

# What the input projection makes, by the names of kernels/recurrent.py.
Part = Literal["q", "k", "v", "z", "a", "b"]
InputLayout = Literal["separate", "by_key_head", "mamba2"]

# The matrices that a checkpoint stores the input projection in, each with its parts in order.
_INPUT_MATRICES: Mapping[InputLayout, Mapping[str, tuple[Part, ...]]] = {
    "separate": {"in_proj_qkv": ("q", "k", "v"), "in_proj_z": ("z",), "in_proj_a": ("a",), "in_proj_b": ("b",)},
    "by_key_head": {"in_proj_qkvz": ("q", "k", "v", "z"), "in_proj_ba": ("b", "a")},
    "mamba2": {"in_proj": ("z", "v", "k", "q", "a")},
}


def role_of(parts: tuple[Part, ...]) -> MatrixRole:
    """A matrix that makes only the gates is tiny, and its errors would add up in the state. So it stays wide."""
    return "wide" if set(parts) <= {"a", "b"} else "attention"


@dataclass(frozen=True)
class RecurrentSpec:
    """The gated delta rule or Mamba-2, in the place of attention. Mamba-2 calls a key head a group."""

    rule: Literal["delta", "mamba2"]
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution_width: int
    norm_epsilon: float
    input_layout: InputLayout
    """With "by_key_head", a matrix has all parts of one key head before those of the next."""
    has_convolution_bias: bool = False
    least_step: float = 0.0

    @property
    def values_per_key(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def caches(self) -> tuple[StateSpec]:
        return (self.state,)

    @property
    def state(self) -> StateSpec:
        tail_tokens = self.convolution_width - 1
        return StateSpec(self.key_heads, self.values_per_key, self.key_size, self.value_size, tail_tokens)

    @property
    def input_matrices(self) -> Mapping[str, tuple[Part, ...]]:
        return _INPUT_MATRICES[self.input_layout]

    @property
    def identity(self) -> str:
        """This is part of a model's identity, so it is frozen."""
        heads = f"{self.key_heads}x{self.key_size} to {self.value_heads}x{self.value_size} ({self.input_layout})"
        convolution = f"convolution {self.convolution_width}{' with bias' if self.has_convolution_bias else ''}"
        return f"{self.rule} {heads}, {convolution}, least step {self.least_step}, epsilon {self.norm_epsilon}"

    def describe_heads(self) -> str:
        return f"{self.key_heads} {'recurrent key heads' if self.rule == 'delta' else 'Mamba groups'}"

    def suits(self, ranks: int) -> bool:
        """A key head stays whole, since its value heads share its tail, and in Mamba-2 their norm."""
        return self.key_heads % ranks == 0

    def channels_per_head(self, part: Part) -> int:
        """How many of a part's channels belong to one key head."""
        if part in ("q", "k"):
            return self.key_size
        if part in ("v", "z"):
            return self.values_per_key * self.value_size
        return self.values_per_key

    def channels(self, parts: tuple[Part, ...]) -> int:
        return self.key_heads * sum(map(self.channels_per_head, parts))

    def matrices(self, prefix: str, hidden_size: int, ranks: int) -> Iterator[MatrixSpec]:
        for name, parts in self.input_matrices.items():
            yield MatrixSpec(f"{prefix}.{name}", role_of(parts), self.channels(parts), hidden_size, "outputs")
        yield MatrixSpec(f"{prefix}.out_proj", "attention", hidden_size, self.channels(("v",)), "inputs")
