"""The specs of a dense MLP and of a mixture of experts (MoE)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from transom.services.kernels.activations import Activation
from transom.services.models.layers.specs.norm import NormSpec
from transom.services.models.quantization.matrices import MatrixSpec


@dataclass(frozen=True)
class MlpSpec:
    """A dense MLP."""

    size: int
    activation: Activation
    is_gated: bool = True
    has_bias: bool = False
    activation_limit: float | None = None
    """Before the activation, the gate is clamped to at most this, and the up projection to within it."""

    @property
    def up_names(self) -> tuple[str, ...]:
        """The matrices out of the hidden state."""
        return ("gate_proj", "up_proj") if self.is_gated else ("up_proj",)

    def matrices(self, prefix: str, hidden_size: int) -> Iterator[MatrixSpec]:
        for name in self.up_names:
            yield MatrixSpec(f"{prefix}.{name}", "mlp", self.size, hidden_size, "outputs")
        yield MatrixSpec(f"{prefix}.down_proj", "mlp", hidden_size, self.size, "inputs")


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts: a router picks `top_k` MLPs for each token, and weights their outputs."""

    experts: int
    top_k: int
    expert_size: int
    activation: Activation
    renormalize: bool
    """The weights of a token's experts are divided by their sum."""
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus", "input_sigmoid"] = "softmax"
    """With "sigmoid" and "sqrt_softplus" comes a learned bias, which selects experts but does not weight them.
    "input_sigmoid" has no bias, and weights an expert's input rather than its output."""
    routed_scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    """A token's experts all come from this many of the groups."""
    shared_expert: MlpSpec | None = None
    has_bias: bool = False
    """In the router and in each routed expert."""
    is_gated: bool = True
    """Of the routed experts."""
    latent_size: int | None = None
    """The routed experts' inputs and outputs are this wide, between two projections that they all share."""
    has_shared_gate: bool = False
    """The shared expert's output is multiplied by the sigmoid of one more logit."""
    activation_limit: float | None = None
    """Of the routed experts, as in `MlpSpec`."""
    is_hashed: bool = False
    """A table gives the experts for each token id. The scores only weight them, so there is no bias to select with."""

    @property
    def expert(self) -> MlpSpec:
        return MlpSpec(self.expert_size, self.activation, self.is_gated, activation_limit=self.activation_limit)

    def matrices(self, prefix: str, hidden_size: int) -> Iterator[MatrixSpec]:
        """The first expert stands for all."""
        yield MatrixSpec(f"{prefix}.gate", "wide", self.experts, hidden_size)
        for matrix in self.expert.matrices(f"{prefix}.experts.0", self.latent_size or hidden_size):
            yield matrix._replace(copies=self.experts, is_routed=True)
        if self.latent_size:
            yield MatrixSpec(f"{prefix}.to_latent", "attention", self.latent_size, hidden_size)
            yield MatrixSpec(f"{prefix}.from_latent", "attention", hidden_size, self.latent_size)
        if self.shared_expert is not None:
            yield from self.shared_expert.matrices(f"{prefix}.shared_expert", hidden_size)
        if self.has_shared_gate:
            yield MatrixSpec(f"{prefix}.shared_expert_gate", "wide", 1, hidden_size)


@dataclass(frozen=True)
class SideMoeSpec:
    """An MoE beside a layer's MLP. Each reads the residual through its own norm, and their normed outputs are added.

    The router has a third norm, and a learned factor for each expert's weight.
    """

    moe: MoeSpec
    norm: NormSpec
