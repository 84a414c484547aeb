"""How many drafts each request gets: as many as raise the whole batch's tokens per second, which may be none.

If a request's drafts are right with the chance a, its j-th is accepted with the chance a^j. Each draft costs a row in
the step. The policy lines all drafts up by chance over cost, and takes them for as long as the rate goes up:

    tokens / time = (requests + the chances of the drafts) / (the weights and the rows + the rows' KV + the drafter)

Reading the weights and computing the rows overlap, so a step takes about as long as the slower of the two. A step of
few rows is all reading, and there even an unlikely draft pays. In a large batch a draft takes as long as a sure token,
and only a near-certain one does. The costs are estimates and not timings, so the same batches get the same drafts on
every run.
"""

from math import hypot
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from transom.services.engine.scheduling.decode_batch import Slots
from transom.services.kernels.batch import Indices

_DECAY = 0.75  # the weight that the past keeps at each step that tries a draft
# A step that tries none counts as this much of a hit, so a drafter that was given up gets another try now and then.
_BENEFIT_OF_DOUBT = 0.015
_LEAST_CHANCE = 0.1


class StepCosts(NamedTuple):
    """Times, as multiples of reading the weights that every row needs."""

    row: float
    """Computing one row."""
    cached_token: float
    """What a row takes longer for each token before it."""
    draft: float
    """Reading the drafter's weights."""
    upkeep: float = 0.0
    """The share of a pass that the drafter takes even without drafts, to write its KV."""
    experts: float = 0.0
    """The reading of all routed experts."""
    expert_chance: float = 0.0
    """That a row picks a given one."""

    def of_target(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        # An expert is read once, however many rows pick it.
        reading = 1 + self.experts * (1 - (1 - self.expert_chance) ** rows)
        times: NDArray[np.float64] = np.hypot(reading, self.row * rows)
        return times

    def of_drafter(self, rows: int) -> float:
        return self.draft * hypot(1, self.row * rows)


class DraftPolicy:
    def __init__(self, capacity: int, most_drafts: int, costs: StepCosts) -> None:
        self._costs = costs
        self._depths = np.arange(1, most_drafts + 1)
        self._hits = np.zeros(capacity)
        self._trials = np.zeros(capacity)

    def start(self, slot: int, acceptance: float) -> None:
        """The guess at a new request's `acceptance` weighs as much as one draft."""
        self._trials[slot] = 1
        self._hits[slot] = acceptance

    def observe(self, slots: Slots, hits: Indices, trials: Indices) -> None:
        """A step has compared `trials` of each slot's drafts with what was sampled."""
        decay = np.where(trials, _DECAY, 1.0)
        benefit = np.where(trials, 0.0, _BENEFIT_OF_DOUBT)
        self._hits[slots] = self._hits[slots] * decay + hits + benefit
        self._trials[slots] = self._trials[slots] * decay + trials + benefit

    def has_hope(self, slots: Slots) -> bool:
        """Whether any of them would get a draft, were rows to cost nothing."""
        return bool((self._hits[slots] >= _LEAST_CHANCE * self._trials[slots]).any())

    def choose(self, slots: Slots, lengths: Indices, most_drafts: int, most_rows: int) -> Indices:
        """How many drafts each slot should have: at most `most_drafts`, and together at most `most_rows`."""
        acceptance = self._hits[slots] / self._trials[slots]
        all_chances = acceptance[:, None] ** self._depths[:most_drafts]
        places, depths = (all_chances >= _LEAST_CHANCE).nonzero()
        if not len(places):
            return np.zeros(len(slots), np.int32)
        chances = all_chances[places, depths]
        kv_times = self._costs.cached_token * lengths

        # Stable, so that each slot's drafts stay in their order.
        best_first = ((self._costs.row + kv_times[places]) / chances).argsort(kind="stable")[:most_rows]
        # Element n of these is for taking the best n drafts.
        tokens = np.append(len(slots), chances[best_first]).cumsum()
        passes = np.append(self._costs.upkeep, np.maximum.accumulate(depths[best_first]) + 1)
        times = np.append(kv_times.sum(), kv_times[places[best_first]]).cumsum(dtype=np.float64)
        times += self._costs.of_target(len(slots) + np.arange(len(times)))
        times += passes * self._costs.of_drafter(len(slots))
        taken = (tokens / times).argmax()
        return np.bincount(places[best_first[:taken]], minlength=len(slots)).astype(np.int32)
