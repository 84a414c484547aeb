"""What a drafter is given after each step, and what it gives back."""

from typing import NamedTuple, Protocol

from torch import Tensor

from transom.services.engine.step import Step


class VerifiedStep(NamedTuple):
    """A step whose forward pass, sampling and verification are queued. All ranks have the same, in int32 tensors.

    The host does not know yet which drafts were accepted. So on the decodes' rows of `step.batch`, a token may stand
    for one on the device, and the position is only an upper bound. The true ones are here.
    """

    step: Step
    """It has a batch and a `drafting`. Only the first rank has its chunks and setups."""
    tokens: Tensor
    positions: Tensor
    following: Tensor
    """These three have an element for each row of the batch. This is the sequence's token after the row's own.

    On the row of a rejected draft it is some token of the vocabulary.
    """
    last_rows: Tensor
    """For each of `step.drafting.slots`, its last row that was kept. The slot's newest token is `following` there."""


class Drafter(Protocol):
    """Guesses how sequences go on. It must see every step, in order, and must not wait for the device."""

    def propose(self, verified: VerifiedStep) -> Tensor | None:
        """Take in a step's tokens, and return the drafts that follow each slot's newest token.

        The result is (slots, the largest of `to_propose`) of int32, or None if no draft is wanted. A slot's drafts
        beyond its own `to_propose` are ignored, and NO_DRAFT ends them early. Only the first rank's result is used.
        """
