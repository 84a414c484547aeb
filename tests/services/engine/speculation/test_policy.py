from math import hypot

import numpy as np
import pytest

from transom.services.engine.speculation.policy import DraftPolicy, StepCosts

COSTS = StepCosts(row=1 / 10, cached_token=0.0, draft=0.0)
MOST = 8


def drafts_for(acceptances, costs=COSTS, length=100, most_rows=1000):
    slots = np.arange(len(acceptances))
    policy = DraftPolicy(len(slots), MOST, costs)
    for slot in slots:
        policy.start(slot, 0.5)
    for _ in range(30):
        policy.observe(slots, np.array(acceptances) * 100, np.full(len(slots), 100))
    return policy.choose(slots, np.full(len(slots), length), MOST, most_rows).tolist()


@pytest.mark.parametrize("acceptance", [0.5, 0.7, 0.9, 1.0])
@pytest.mark.parametrize("streams", [1, 4, 32])
@pytest.mark.parametrize("draft_cost", [0.0, 0.3])
def test_it_takes_the_count_with_the_most_tokens_for_their_time(acceptance, streams, draft_cost):
    def rate(drafts):
        tokens = sum(acceptance**depth for depth in range(drafts + 1))
        target = hypot(1, streams * (1 + drafts) * COSTS.row)
        return tokens / (target + drafts * draft_cost * hypot(1, streams * COSTS.row))

    [chosen] = set(drafts_for([acceptance] * streams, COSTS._replace(draft=draft_cost)))
    assert rate(chosen) >= 0.99 * max(map(rate, range(MOST + 1)))


def test_each_request_gets_drafts_by_its_own_acceptance():
    hopeless, middling, sure = drafts_for([0.02, 0.6, 1.0])
    assert hopeless == 0 < middling < sure == MOST


def test_drafts_fall_to_none_as_the_batch_grows():
    counts = [drafts_for([0.65] * streams)[0] for streams in (1, 6, 64)]
    assert counts[0] > counts[1] > counts[2] == 0


def test_a_long_context_and_unshared_experts_make_drafts_dearer():
    [plain] = drafts_for([0.7])
    assert drafts_for([0.7], COSTS._replace(cached_token=1e-5), length=50_000)[0] < plain
    assert drafts_for([0.7], COSTS._replace(experts=20.0, expert_chance=1 / 16))[0] < plain


def test_a_drafter_that_runs_anyway_gets_a_first_draft_that_would_not_pay_for_a_pass():
    costs = COSTS._replace(draft=0.5)
    assert drafts_for([0.3], costs) == [0]
    assert drafts_for([0.3], costs._replace(upkeep=0.8)) == [1]


def test_scarce_rows_go_to_the_likeliest_drafts():
    assert drafts_for([0.6, 1.0], most_rows=5) == [0, 5]
