"""When a step counts as hung, on a clock that moves only as the limit sleeps."""

from types import SimpleNamespace

import pytest

from transom.services.engine.ranks import hung_steps
from transom.services.engine.ranks.hung_steps import LIMIT_OF_A_SINGLE_RANK, StepLimit

TIMEOUT = 120


@pytest.fixture
def end_of(monkeypatch):
    async def run(limit, step_seconds_at):
        """Return when the worker is ended, and why."""
        loop = SimpleNamespace(step_timeout_seconds=TIMEOUT, now=0)

        async def sleep(seconds):
            loop.now += seconds
            loop.step_seconds = step_seconds_at(loop.now)

        monkeypatch.setattr(hung_steps, "asyncio", SimpleNamespace(sleep=sleep))
        reasons = []
        await limit._replace(end_worker=reasons.append).enforce(loop)
        return loop.now, *reasons

    return run


async def test_a_single_rank_gets_three_timeouts(end_of):
    ending = await end_of(LIMIT_OF_A_SINGLE_RANK, lambda now: now)
    assert ending == (3 * TIMEOUT, "a step has lasted 3 times --step-timeout")


async def test_long_steps_do_not_add_up(end_of):
    hangs_at = 5 * (TIMEOUT - 1)
    ending = await end_of(StepLimit(1, None), lambda now: now % (TIMEOUT - 1) if now < hangs_at else now - hangs_at)
    assert ending == (hangs_at + TIMEOUT, "a step has lasted --step-timeout")


async def test_a_pause_of_the_whole_worker_is_not_counted(end_of):
    ended_at, _ = await end_of(StepLimit(1, None), lambda now: now if now < 10 else now + 3600)
    assert ended_at == TIMEOUT
