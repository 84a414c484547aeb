"""Four workers whose roles the router balances, against each fixed split. `python -m simulation.goodput` runs more."""

import pytest

from simulation.goodput.loads import BOTH_LONG, LONG_PROMPTS, LONG_REPLIES, WORKERS, arrivals, serve

pytestmark = pytest.mark.wide


def test_on_a_swinging_load_balanced_roles_beat_every_fixed_split_that_has_both_roles():
    requests = list(arrivals(0, [LONG_PROMPTS, LONG_REPLIES], phase_seconds=120, utilization=0.75))
    balanced = serve(0, requests, contexts=2, balances=True)
    assert [contexts for _, contexts in balanced.splits] == [3, 2, 1]
    too_good = balanced.good / 1.3
    for contexts in range(1, WORKERS):
        fixed = serve(0, requests, contexts, good_needed=too_good)
        assert fixed is None or fixed.good <= too_good


def test_on_a_steady_load_no_role_changes():
    requests = list(arrivals(0, [BOTH_LONG], phase_seconds=60, utilization=0.75))
    assert not serve(0, requests, contexts=2, balances=True).splits
