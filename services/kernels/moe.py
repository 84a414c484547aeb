"""What surrounds the products of a mixture of experts (MoE): choosing experts, and moving rows to them and back.

Each expert multiplies one run of rows, so `dispatch` sorts the pairs of token and expert, and `combine` undoes that:

    expert_ids    token 0: 2 0     token 1: 1 2
    inputs        token 0 | token 1 | token 0, token 1       the runs of experts 0, 1 and 2
    starts        0 1 2 4
    places        token 0: 2 0     token 1: 1 3

With expert parallelism a rank has only some experts. A pair for any other gets no row, and `NO_PLACE` as its place.

No operation reads a value back from the device, and each token's arithmetic is the same in any batch.
"""

from enum import IntEnum
from typing import Generic, NamedTuple, Protocol

from transom.services.kernels.batch import Array

NO_PLACE = -1


class Scoring(IntEnum):
    """What turns the router's logits into scores. These are numbers, since kernels cannot take strings."""

    SIGMOID = 0
    SOFTMAX = 1
    SQRT_SOFTPLUS = 2


class Routing(NamedTuple):
    """How a token's experts follow from the router's logits."""

    top_k: int
    scoring: Scoring
    groups: int
    top_groups: int
    """Experts come from this many of the groups. A group scores as its best two experts, or with softmax its best."""
    renormalize: bool
    """The chosen scores are divided by their sum."""
    scale: float

    @property
    def is_softmax(self) -> bool:
        return self.scoring == Scoring.SOFTMAX


class Dispatch(NamedTuple, Generic[Array]):
    inputs: Array
    """A copy of a token for each of its experts, sorted by expert. Rows that hold anything may follow the last run."""
    starts: Array
    """Int32, (experts + 1,): where each expert's run of `inputs` starts."""
    places: Array
    """(tokens, top_k): where each of a token's copies is."""


class MoeKernels(Protocol[Array]):
    def choose(
        self, logits: Array, selection_bias: Array | None, routing: Routing, expert_scales: Array | None = None, /
    ) -> tuple[Array, Array]:
        """Return the ids of each token's experts, the best first, and their weights. Logits and weights are float32.

        Of equal experts or groups, the one with the lower id wins. `selection_bias` is added to the scores to select
        experts, and not to weight them. `expert_scales` has a float32 for each expert, which multiplies its weight last
        of all.
        """

    def look_up(self, logits: Array, table: Array, tokens: Array, routing: Routing, /) -> tuple[Array, Array]:
        """Do as `choose` does, but with each token's row of `table` as its experts, which may repeat.

        The table is int32, (vocabulary, top_k).
        """

    def dispatch(
        self, tokens: Array, expert_ids: Array, experts: int, weights: Array | None = None, first_expert: int = 0, /
    ) -> Dispatch[Array]:
        """Sort copies of the tokens by expert. If there are `weights`, each copy is multiplied by its own.

        Only the `experts` ids from `first_expert` on get copies.
        """

    def combine(self, outputs: Array, places: Array, weights: Array | None, shared: Array | None, /) -> Array:
        """Add up each token's rows of `outputs` times any weights, then its `shared`. NO_PLACE adds nothing."""
