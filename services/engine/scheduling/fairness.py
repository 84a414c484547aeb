"""Whose turn it is. The orders here favour urgent and short requests, and each has a guard against starvation.

    For                   First comes                                  The oldest sequence
    -------------------   ------------------------------------------   --------------------------------------------
    admission             priority, fewest places, shortest prompt     goes first once MOST_PASSES have passed it
    a step's budget       priority, fewest tokens left                 gets OLDEST_SHARE of it
    keeping its blocks    priority, age                                is never preempted

So the oldest always gets on, and every sequence becomes the oldest in time. Only a trial from a router's quarantine
comes before it, and there are none of those until a worker has died.

A client's request can be many sequences: its choices, which have one `parent`. Each takes a *place* in the batch, and
places and tokens are counted for the parent, so that many choices get no more than one request's turn.
"""

from collections import Counter
from collections.abc import Callable, Hashable

from transom.services.engine.sequence import Sequence

MOST_PASSES = 16
OLDEST_SHARE = 1 / 4

Places = Counter[Hashable]
"""How many admitted sequences each parent has."""


def is_overdue(sequence: Sequence) -> bool:
    return sequence.times_passed >= MOST_PASSES


def admission_order(waiting: list[Sequence], places: Places, work_of: Callable[[Sequence], int]) -> list[Sequence]:
    """Order the waiting sequences, which are given oldest first. `work_of` says how many tokens one has to prefill."""
    if len(waiting) <= 1:
        return list(waiting)
    places = places.copy()
    ranks = {}
    for sequence in waiting:
        # Replies that have begun come before prompts, since their clients see a pause.
        work = 0 if sequence.has_begun else work_of(sequence)
        ranks[sequence] = (sequence.priority, places[sequence.parent], work)
        places[sequence.parent] += 1

    oldest = waiting[0]
    if is_overdue(oldest):
        return [oldest, *sorted(waiting[1:], key=ranks.__getitem__)]
    return sorted(waiting, key=ranks.__getitem__)


def prefill_order(prefills: list[Sequence]) -> list[Sequence]:
    """Order the prefills, which are given oldest first. A parent's older prompts count towards each later one."""
    tokens_left: Counter[Hashable] = Counter()
    ranks = {}
    for sequence in prefills:
        tokens_left[sequence.parent] += sequence.unscheduled_tokens
        ranks[sequence] = (sequence.priority, tokens_left[sequence.parent])
    return sorted(prefills, key=ranks.__getitem__)


def first_to_lose_blocks(running: list[Sequence]) -> Sequence | None:
    """Of the running sequences, which are given oldest first, the one to preempt when the pool is full."""
    return max(running[1:], key=lambda sequence: (sequence.priority, sequence.arrival), default=None)


def should_give_way(places: int, newcomers_places: int) -> bool:
    """With a lead of only one, two parents would go on taking the place from each other."""
    return places >= newcomers_places + 2


def next_to_give_way(newcomer: Sequence, running: list[Sequence], places: Places) -> Sequence | None:
    """The youngest choice of the parent that has the most places, if it should give its own to a waiting sequence."""
    if newcomer.is_on_trial:
        others = [sequence for sequence in running if not sequence.is_on_trial]
        return first_to_lose_blocks(others) or next(iter(others), None)
    candidates = [
        sequence
        for sequence in running[1:]
        if should_give_way(places[sequence.parent], places[newcomer.parent]) and sequence.priority >= newcomer.priority
    ]
    return max(candidates, key=lambda sequence: (places[sequence.parent], sequence.arrival), default=None)
