"""Real processes, each started by itself, that die, freeze, come back or do not match."""

import signal

import httpx
import openai
import pytest

from support.checkpoints import random_prompt
from support.fleet import wait_until_whole
from support.reference import assert_right
from support.servers import TINY, active_blocks, started_apart
from support.waiting import eventually
from transom.services.engine.options import WorkerOptions

PROMPT = random_prompt(40)


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("gemma2")


@pytest.fixture(scope="module")
def fleet(model):
    worker_options = [*TINY, "--transfer-timeout=2", "--no-block-reuse"]
    with started_apart(model, *worker_options, router_options=["--worker-timeout=3"]) as service:
        yield service


def assert_served(model, fleet, remotely):
    """Check an answer, and whether a context worker prefilled it or the generation worker had to."""
    failures = fleet.failures()
    assert_right(model, PROMPT, fleet.answer(PROMPT))
    assert fleet.failures() - failures == (0 if remotely else 1)


def test_a_frozen_context_worker_is_given_up_and_used_again_when_it_wakes(model, fleet):
    for _ in range(2):
        assert_served(model, fleet, remotely=True)
        fleet.processes["context"].send_signal(signal.SIGSTOP)
        try:
            assert_served(model, fleet, remotely=False)
            eventually(lambda: not active_blocks(fleet.worker_url("generation")), "no block is active")
        finally:
            fleet.processes["context"].send_signal(signal.SIGCONT)
        wait_until_whole(fleet)
        fleet.assert_clean()
    assert "prefilling locally, because the peer was silent for 2 s" in fleet.processes["generation"].output
    assert_served(model, fleet, remotely=True)


def test_only_the_first_transfers_of_a_long_queue_wait_for_a_frozen_context_worker(fleet):
    def timeouts():
        return fleet.processes["generation"].output.count("the peer was silent")

    before = timeouts()
    prompts = [random_prompt(9, seed) for seed in range(100)]
    fleet.processes["context"].send_signal(signal.SIGSTOP)
    try:
        assert len(fleet.complete(prompts, max_tokens=1).choices) == len(prompts)
    finally:
        fleet.processes["context"].send_signal(signal.SIGCONT)
    assert 0 < timeouts() - before <= WorkerOptions().max_concurrent_transfers
    wait_until_whole(fleet)
    fleet.assert_clean()


def test_a_context_worker_is_killed_then_replaced_by_a_wrong_one_then_by_a_right_one(model, fleet):
    fleet.processes["context"].kill()
    assert_served(model, fleet, remotely=False)

    wrong = fleet.restart("context", "--dtype=float16", "--backend=torch")
    eventually(lambda: str(fleet.workers()[0]["problem"]).startswith("refused"), "the worker is refused")
    assert fleet.workers()[0]["problem"] == "refused: its dtype is float16, not float32"
    assert not fleet.workers()[0]["ready"]
    assert httpx.get(f"{fleet.url}/health").status_code == 200
    assert_served(model, fleet, remotely=False)

    wrong.kill()
    wrong.wait()
    fleet.restart("context")
    wait_until_whole(fleet)
    assert_served(model, fleet, remotely=True)
    fleet.assert_clean()


def test_the_death_of_the_last_generation_worker_fails_its_streams_clearly_and_can_come_back(model, fleet):
    fleet.processes["context"].send_signal(signal.SIGSTOP)
    try:
        stream = fleet.complete(PROMPT, stream=True)
        fleet.processes["generation"].kill()
    finally:
        fleet.processes["context"].send_signal(signal.SIGCONT)
    with pytest.raises(openai.APIError, match=r"the generation worker at .* is gone"):
        list(stream)
    with pytest.raises(openai.InternalServerError, match="no generation worker is ready"):
        fleet.complete(PROMPT)
    assert httpx.get(f"{fleet.url}/health").status_code == 503

    fleet.restart("generation")
    wait_until_whole(fleet)
    assert_served(model, fleet, remotely=True)
    fleet.assert_clean()
