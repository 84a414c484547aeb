"""Two workers of each role under `transom serve`, of which any may die, freeze, hang or drain."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest

import chaos
from support.checkpoints import random_prompt
from support.fleet import TOKEN, frozen, kill, process_at, served_fleet, urls_of, wait_until_whole
from support.hooks.sitecustomize import HANG, POISON, SLOW, STUCK
from support.reference import assert_right
from support.servers import Process, Service, active_blocks, metrics, run_transom
from support.waiting import eventually


@pytest.fixture(scope="module")
def running(tiny):
    with served_fleet(tiny("gemma3")) as service:
        yield service


@pytest.fixture
def fleet(running):
    wait_until_whole(running)
    return running


def total(fleet, role, *metric):
    """Add up a metric over the workers of a role."""
    return sum(metrics(url)[metric] for url in urls_of(fleet, role))


def busy(fleet, role):
    """Wait until a worker of this role has active blocks, and return its URL."""
    return eventually(lambda: next(filter(active_blocks, urls_of(fleet, role)), None), f"a {role} worker is busy")


def failovers(fleet):
    return metrics(fleet.url)["failovers_total",]


def test_workers_need_the_token_for_all_but_their_probes(fleet):
    url = fleet.worker_url("generation")
    expected = {"/health": 200, "/info": 401, "/cache_events": 401, "/generate": 401, "/channel": 401}
    assert {path: httpx.get(url + path).status_code for path in expected} == expected
    assert httpx.get(f"{url}/info", headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
    assert TOKEN not in fleet.process.output


def test_a_worker_does_not_listen_beyond_loopback_without_a_token():
    assert "give --cluster-token, or --insecure" in run_transom("context", "m", "--host=0.0.0.0", "--port=0").stderr


def test_a_repeated_prompt_goes_to_the_worker_that_has_it(fleet):
    def is_routed_to_its_cache(seed):
        prompt = random_prompt(60, seed)
        fleet.complete(prompt)
        before = total(fleet, "generation", "kv_transfer_blocks_total", "full")
        for _ in range(4):
            fleet.complete(prompt)
        return total(fleet, "generation", "kv_transfer_blocks_total", "full") == before

    # The router learns of the blocks a moment later.
    assert any(map(is_routed_to_its_cache, range(20)))


@pytest.mark.parametrize(
    ("stage", "stream"),
    [
        ("transfer", False),
        ("decode", True),
        pytest.param("queued", False, marks=pytest.mark.wide),
        pytest.param("queued", True, marks=pytest.mark.wide),
        pytest.param("prefill", False, marks=pytest.mark.wide),
        pytest.param("prefill", True, marks=pytest.mark.wide),
        pytest.param("transfer", True, marks=pytest.mark.wide),
        pytest.param("decode", False, marks=pytest.mark.wide),
    ],
)
def test_a_client_that_disconnects_stops_its_work(fleet, stage, stream):
    prompt = [SLOW, *random_prompt(5 if stage == "decode" else 200, (stage, stream))]
    body = json.dumps(
        {
            "prompt": [prompt] * (40 if stage == "queued" else 1),
            "max_tokens": 256 - len(prompt),
            "stream": stream,
            "ignore_eos": True,
        }
    )
    address = urlsplit(fleet.url)
    failures_before = total(fleet, "generation", "remote_prefill_failures_total")
    tokens_before = total(fleet, "generation", "generated_tokens_total")
    paused = [process_at(fleet, url) for url in urls_of(fleet, "context")] if stage == "transfer" else []
    with frozen(*paused), socket.create_connection((address.hostname, address.port)) as client:
        client.sendall(f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        if stage == "decode":
            eventually(lambda: total(fleet, "generation", "requests_running"), "it decodes")
        else:
            busy(fleet, "context" if stage == "prefill" else "generation")
    eventually(lambda: not any(worker["requests"] for worker in fleet.workers()), "no worker has a request")
    fleet.assert_clean()
    assert total(fleet, "generation", "remote_prefill_failures_total") == failures_before
    assert total(fleet, "generation", "generated_tokens_total") - tokens_before < 256 - len(prompt)


def assert_streams_survive(fleet, fault):
    """Run one stream of each kind, apply `fault` to a worker in mid-stream, and check that no answer changes."""
    numbers = range(len(chaos.KINDS))
    chunks = threading.Semaphore(0)
    with ThreadPoolExecutor(len(numbers)) as threads:
        expected = list(threads.map(lambda number: chaos.ask(fleet, number), numbers))
        answers = threads.map(lambda number: chaos.ask(fleet, number, on_chunk=chunks.release), numbers)
        for _ in range(12):
            chunks.acquire()
        with fault(process_at(fleet, busy(fleet, "generation"))):
            assert list(answers) == expected


def test_streams_move_from_a_frozen_worker_bit_for_bit(fleet):
    before = failovers(fleet)
    assert_streams_survive(fleet, frozen)
    assert failovers(fleet) > before
    wait_until_whole(fleet)
    fleet.assert_clean()


@pytest.mark.wide
def test_a_frozen_context_worker_is_replaced_by_the_other(tiny, fleet):
    prompt = [SLOW, *random_prompt(240)]
    with ThreadPoolExecutor(1) as threads:
        answer = threads.submit(fleet.answer, prompt)
        with frozen(process_at(fleet, busy(fleet, "context"))):
            assert_right(tiny("gemma3"), prompt, answer.result())
            eventually(lambda: "remote prefills" in str(fleet.http.get("/cluster_info").json()["degraded"]), "it shows")
    assert "asking another context worker, because the peer was silent" in fleet.process.output
    wait_until_whole(fleet)
    fleet.assert_clean()


def test_a_request_is_served_while_anothers_choices_fill_the_batches(tiny, fleet):
    prompt = random_prompt(30, "beside many")
    preemptions = total(fleet, "generation", "preemptions_total")
    with fleet.complete([[SLOW, 1], [SLOW, 2]], 250, n=64, stream=True):
        eventually(lambda: total(fleet, "generation", "requests_running") == 2 * 16, "both batches are full")
        assert_right(tiny("gemma3"), prompt, fleet.answer(prompt))
        assert total(fleet, "generation", "preemptions_total") > preemptions
        assert total(fleet, "generation", "longest_wait_seconds") > 0


def test_a_hung_step_fails_live_and_a_busy_worker_does_not(fleet):
    def statuses():
        return {httpx.get(f"{url}/live").status_code for url in urls_of(fleet, "generation")}

    with fleet.complete([[SLOW, number] for number in range(100)], 200, stream=True) as saturating:
        next(saturating)
        assert statuses() == {200}
    with fleet.complete([HANG], 1, stream=True):
        eventually(lambda: statuses() == {200, 503}, "one worker is not live")
        eventually(lambda: "a step has stalled" in str(fleet.workers()), "the router knows")
    eventually(lambda: statuses() == {200}, "it lives again")


@pytest.mark.wide
def test_a_worker_whose_step_never_ends_exits_and_is_seen_to_load_again(fleet):
    with fleet.complete([STUCK], 1, stream=True):
        worker = process_at(fleet, busy(fleet, "generation"))
    fleet.process.wait_for(rf"\({worker.pid}\) exited with status 1")
    assert "a step has lasted 3 times --step-timeout" in fleet.process.output
    fleet.process.wait_for("generation worker at .*: it is loading")


@pytest.mark.wide
def test_routers_stand_side_by_side_and_the_loss_of_one_leaks_nothing(tiny, fleet):
    urls = [f"--{each['role']}-url={each['url']}" for each in fleet.workers()]
    with Process("router", tiny("gemma3"), "--port=0", f"--cluster-token={TOKEN}", *urls) as router:
        other = Service(router.wait_for(r"listening at (\S+)")[1])
        wait_until_whole(other)
        assert other.answer([1, 2, 3]) == fleet.answer([1, 2, 3])
        process = psutil.Process(router.pid)
        for fault in (psutil.Process.suspend, psutil.Process.kill):
            with other.complete([SLOW], 50, stream=True) as stream:
                next(stream)
                fault(process)
                assert fleet.answer([1, 2, 3]).tokens
                fleet.assert_clean()
                if fault is psutil.Process.suspend:
                    process.resume()


def test_sigterm_costs_a_workers_streams_no_failover(fleet):
    before = failovers(fleet)
    stream = fleet.complete([SLOW], 150, stream=True)
    url = busy(fleet, "generation")
    worker = process_at(fleet, url)
    worker.terminate()
    eventually(lambda: httpx.get(f"{url}/health").status_code == 503, "it is not healthy")
    assert len(list(stream)) == 150
    fleet.process.wait_for(rf"\({worker.pid}\) exited with status 0")
    assert failovers(fleet) == before


@pytest.mark.wide
def test_five_restarts_of_each_side_under_load_change_no_answer_and_leak_nothing(fleet):
    context, lost_context = urls_of(fleet, "context")
    generation, lost_generation = urls_of(fleet, "generation")
    survivors = [fleet.children["router"], process_at(fleet, context), process_at(fleet, generation)]
    before = failovers(fleet)
    descriptors = []
    with chaos.load(fleet, different_requests=8) as counts:
        for _ in range(5):
            eventually(lambda: active_blocks(lost_generation), "it has a stream")
            descriptors.append([process.num_fds() for process in survivors])
            kill(fleet, lost_generation)
            kill(fleet, lost_context)
            wait_until_whole(fleet)
    assert counts["answers"] and failovers(fleet) >= before + 3
    assert all(late <= early + 10 for early, late in zip(descriptors[1], descriptors[-1], strict=True)), descriptors


@pytest.mark.wide
def test_streams_of_several_api_servers_survive_a_killed_worker_and_drain(tiny):
    with served_fleet(tiny("gemma3"), "--api-server-count=2") as fleet:
        assert_streams_survive(fleet, lambda worker: nullcontext(worker.kill()))
        assert failovers(fleet) > 0
        wait_until_whole(fleet)
        fleet.assert_clean()
        test_sigterm_drains_the_whole_service(fleet)


def test_a_poisonous_request_gets_an_error(fleet):
    with pytest.raises(openai.InternalServerError, match="it may be the cause"):
        fleet.complete([POISON])


def test_sigterm_drains_the_whole_service(fleet):
    stream = fleet.complete([SLOW], 120, stream=True)
    fleet.process.terminate()
    eventually(lambda: fleet.http.get("/health").status_code == 503, "it is not healthy")
    assert len(list(stream)) == 120
    assert fleet.process.wait() == 0
