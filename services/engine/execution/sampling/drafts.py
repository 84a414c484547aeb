"""Says how the rows of a step with drafts hang together, and which of them are kept.

Each row draws as it would in a plain step that had its drafts for tokens. So a draft is right exactly if it equals the
draw of the row before it, and the reply is the same with any drafts as with none.

    row        0   1   2   3   4   5
    slot       7   7   7   7   2   2
    draft      -   b   x   d   -   q
    sample     b   c   d   e   q   r
    is kept    #   #           #   #        Slot 7 gets b and c, and slot 2 gets q and r.
"""

from dataclasses import dataclass
from typing import Generic

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from transom.services.engine.scheduling.decode_batch import Slots
from transom.services.engine.step import NO_DRAFT
from transom.services.kernels.batch import Array, Indices

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Drafts(Generic[Array]):
    tokens: Array
    """For each row, its draft."""
    first_rows: Array
    """For each row, the first of its slot."""
    before_repetition: Array | None
    """What `earlier_drafts` gives for the rows with a repetition penalty, if there are any."""
    before_frequency: Array | None


def first_rows_of(slots: Slots) -> Rows:
    """For each row, the first of its slot."""
    rows = np.arange(len(slots))
    rows[1:] *= slots[1:] != slots[:-1]
    return np.maximum.accumulate(rows)


def earlier_drafts(drafts: Indices, first_rows: Rows, rows: Rows, vocab_size: int) -> NDArray[np.int64]:
    """The drafts that each of `rows` takes for said, as places in a flattened matrix of those rows by the vocabulary.

    A place is there as often as its token was drafted.
    """
    depths = rows - first_rows[rows]
    places, rows_back = (np.arange(depths.max()) < depths[:, None]).nonzero()
    tokens = drafts[rows[places] - rows_back]
    flat_places: NDArray[np.int64] = (places * vocab_size + tokens)[tokens != NO_DRAFT]
    return flat_places


def which_are_kept(samples: Tensor, drafts: Drafts[Tensor]) -> Tensor:
    # Whatever a slot's first row adds to the count is in that of all its rows.
    misses = (samples.roll(1) != drafts.tokens).cumsum(0)
    return misses == misses[drafts.first_rows]
