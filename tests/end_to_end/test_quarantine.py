"""Requests that crash real workers, in a fleet of two and two whose dead are not replaced meanwhile."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import chaos
from support.checkpoints import random_prompt
from support.fleet import frozen, process_at, served_fleet, wait_until_whole
from support.hooks.sitecustomize import POISON
from support.servers import has_ended, metrics
from support.waiting import eventually


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.wide)], ids="{} API servers".format)
def fleet(tiny, request):
    options = ["--max-local-prefill-length=10", f"--api-server-count={request.param}"]
    with served_fleet(tiny("gemma3"), *options) as service:
        yield service


@pytest.mark.parametrize(
    ("length", "casualties"),
    [(60, ["context", "context"]), pytest.param(5, ["context", "generation"], marks=pytest.mark.wide)],
    ids=["remote", "local"],
)
def test_a_prompt_that_crashes_every_prefill_costs_two_workers_and_no_other_request(fleet, length, casualties):
    wait_until_whole(fleet)
    processes = [(worker["role"], process_at(fleet, worker["url"])) for worker in fleet.workers()]
    before = metrics(fleet.url)
    numbers = range(8)
    expected = [chaos.ask(fleet, number, max_tokens=8) for number in numbers]

    def send_poison():
        body = {"prompt": [POISON, *random_prompt(length)], "n": 3}
        # A connection of its own, so that each API server gets some.
        return fleet.http.post("/v1/completions", json=body, headers={"Connection": "close"})

    with frozen(psutil.Process(fleet.process.pid)), ThreadPoolExecutor(len(numbers)) as threads:
        beside = threads.map(lambda number: chaos.ask(fleet, number, max_tokens=8), numbers)
        eventually(lambda: any(worker["requests"] for worker in fleet.workers()), "the others have begun")
        first = send_poison()
        assert list(beside) == expected
        replies = [first, *(send_poison() for _ in range(9))]
        assert chaos.ask(fleet, 0, max_tokens=8) == expected[0]
        assert [role for role, process in processes if has_ended(process)] == casualties

    assert {(reply.status_code, reply.json()["error"]["code"]) for reply in replies} == {(502, "retries_exhausted")}
    assert all("it may be the cause" in reply.text for reply in replies)
    after = metrics(fleet.url)
    assert after["quarantine_convictions_total",] - before["quarantine_convictions_total",] == 1
    assert after["quarantine_trials_total",] > before["quarantine_trials_total",]
    assert after["refusals_total", "quarantined"] - before["refusals_total", "quarantined"] == 10
    wait_until_whole(fleet)
    fleet.assert_clean()
