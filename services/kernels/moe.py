"""What surrounds the products of a mixture of experts (MoE): choosing experts, and moving rows to them and back.

Each expert multiplies one run of rows, so `dispatch` sorts the pairs of token and expert, and `combine` undoes that:

    expert_ids    token 0: 2 0     token 1: 1 2
    inputs        token 0 | token 1 | token 0, token 1       the runs of experts 0, 1 and 2
    starts        0 1 2 4
    places        token 0: 2 0     token 1: 1 3

No operation reads a value back from the device, and each token's arithmetic is the same in any batch.
"""

from typing import NamedTuple, Protocol

from torch import Tensor


class Routing(NamedTuple):
    """How a token's experts follow from the router's logits."""

    top_k: int
    is_softmax: bool
    """Otherwise the scores are sigmoids."""
    groups: int
    top_groups: int
    """Experts come from this many of the groups. A group scores as its best expert, or with sigmoids its best two."""
    renormalize: bool
    """The chosen scores are divided by their sum."""
    scale: float


class Dispatch(NamedTuple):
    inputs: Tensor
    """A copy of a token for each of its experts, sorted by expert."""
    starts: Tensor
    """Int32, (experts + 1,): where each expert's run of `inputs` starts."""
    places: Tensor
    """(tokens, top_k): where each of a token's copies is."""


class MoeKernels(Protocol):
    """What a backend's `moe` module has."""

    def choose(
        self, logits: Tensor, selection_bias: Tensor | None, routing: Routing, expert_scales: Tensor | None = None, /
    ) -> tuple[Tensor, Tensor]:
        """Return the ids of each token's experts, the best first, and their weights. Logits and weights are float32.

        `selection_bias` is added to the scores to select experts, and not to weight them. `expert_scales` has a float32
        for each expert, which multiplies its weight last of all.
        """

    def dispatch(self, tokens: Tensor, expert_ids: Tensor, experts: int, weights: Tensor | None = None, /) -> Dispatch:
        """Sort copies of the tokens by expert. If there are `weights`, each copy is multiplied by its own."""

    def combine(self, outputs: Tensor, places: Tensor, weights: Tensor | None, shared: Tensor | None, /) -> Tensor:
        """Add up each token's rows of `outputs` times any weights, and then its row of `shared`."""
