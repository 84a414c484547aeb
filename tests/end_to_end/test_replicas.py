"""Real workers of two replicas each, behind a real router."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.checkpoints import random_prompt
from support.fleet import TOKEN, process_at, served_fleet
from support.hooks.sitecustomize import SLOW, STUCK
from support.reference import assert_right
from support.servers import TINY, has_ended, metrics, run_transom, started_apart
from support.waiting import PATIENCE_SECONDS, eventually
from transom.proto.codec import encode
from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.tokens import token_buffer

pytestmark = pytest.mark.wide

REPLICAS = ["--data-parallel-size=2", "--backend=torch"]
SHARED_EXPERTS = [*REPLICAS, "--enable-expert-parallel"]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("gpt-oss")


@pytest.fixture(scope="module")
def fleet(model):
    """Its replicas share their experts, and its router has two API servers."""
    token = f"--cluster-token={TOKEN}"
    with started_apart(model, *TINY, *SHARED_EXPERTS, token, router_options=[token, "--api-server-count=2"]) as service:
        wait_for_replicas(service)
        yield service


def wait_for_replicas(service):
    def are_ready():
        return all(
            worker["ready"] and all(each["ready"] for each in worker["replicas"]) for worker in service.workers()
        )

    eventually(are_ready, "all replicas are ready")


def by_replica(url, name):
    values = metrics(url)
    each = [values[f"replica_{name}", index] for index in "01"]
    assert sum(each) == values[name,]
    return each


def growth(fleet, role, name):
    """Returns a function that says by how much a counter has grown since, on each replica."""
    url = fleet.worker_url(role)
    before = by_replica(url, name)
    return lambda: [now - then for now, then in zip(by_replica(url, name), before, strict=True)]


def test_an_idle_replica_runs_a_filler_for_each_step_of_the_other(model, fleet):
    generated = growth(fleet, "generation", "generated_tokens_total")
    fillers = growth(fleet, "generation", "filler_steps_total")
    context_fillers = growth(fleet, "context", "filler_steps_total")
    prompt = random_prompt(30, "alone")
    assert_right(model, prompt, fleet.answer(prompt, 6))
    assert sorted(zip(generated(), fillers(), strict=True)) == [(0, 6), (6, 0)]
    assert sorted(context_fillers()) == [0, 1]
    assert fleet.failures() == 0


def test_requests_that_come_together_use_both_replicas(model, fleet):
    generated = growth(fleet, "generation", "generated_tokens_total")
    prefilled = growth(fleet, "context", "prefill_tokens_total")
    prompts = [random_prompt(10 + 7 * number, number) for number in range(6)]
    with ThreadPoolExecutor(len(prompts)) as threads:
        answers = list(threads.map(lambda prompt: fleet.answer(prompt, 12), prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_right(model, prompt, answer)
    assert all(generated()) and all(prefilled())
    fleet.assert_clean()


def test_a_prompt_goes_to_the_replicas_that_have_its_prefix(fleet):
    def cached_tokens(prompt):
        return fleet.complete(prompt).usage.prompt_tokens_details.cached_tokens

    # Were it by turns, each second request would go to the other replica.
    for seed in ("one", "other"):
        generated = growth(fleet, "generation", "generated_tokens_total")
        prefilled = growth(fleet, "context", "prefill_tokens_total")
        prompt = random_prompt(41, seed)
        assert cached_tokens(prompt) == 0
        wait_for_a_poll(fleet)
        assert cached_tokens(prompt + random_prompt(8)) == 40
        assert sorted(generated()) == [0, 8]
        assert sorted(prefilled()) == [0, 48]


def test_a_reset_reaches_every_replica(fleet):
    url = fleet.worker_url("generation")

    def cached_bytes():
        values = metrics(url)
        return [values["replica_kv_pool_bytes", index, "cached"] for index in "01"]

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda seed: fleet.complete(random_prompt(20, f"reset {seed}"), 12), range(4)))
    fleet.assert_clean()
    assert all(cached_bytes())
    blocks = sum(value for key, value in metrics(url).items() if key[:2] == ("kv_tier_blocks", "device"))
    assert httpx.post(f"{url}/reset_prefix_cache").status_code == 401
    reset = httpx.post(f"{url}/reset_prefix_cache", headers={"Authorization": f"Bearer {TOKEN}"}).json()
    assert (reset["success"], reset["dropped_blocks"]["device"], reset["blocks_in_use"]) == (True, blocks, 0)
    assert cached_bytes() == [0, 0]


def wait_for_a_poll(fleet):
    """Until the router has heard of all that is cached."""

    def has_heard(worker):
        return (
            worker["cached_bytes"] == metrics(worker["url"])["kv_pool_bytes", "cached"] and not worker["active_bytes"]
        )

    eventually(lambda: all(map(has_heard, fleet.workers())), "the router knows the caches")


def test_users_see_one_worker_of_each_role(fleet):
    workers = fleet.workers()
    assert [worker["role"] for worker in workers] == ["context", "generation"]
    for worker in workers:
        pool_bytes = sum(value for key, value in metrics(worker["url"]).items() if key[0] == "kv_pool_bytes")
        assert worker["pool_bytes"] == pool_bytes == 2 * worker["replicas"][1]["pool_bytes"]
        assert metrics(fleet.url)["workers_ready", worker["role"]] == 1
        assert httpx.get(f"{worker['replicas'][1]['url']}/info").status_code == 401
    report = run_transom("doctor", fleet.url, f"--cluster-token={TOKEN}")
    assert report.returncode == 0, report.stdout
    assert report.stdout.count("has 2 replicas") == 2 and len(re.findall("MiB went", report.stdout)) == 1


def test_a_draining_worker_finishes_its_stream_and_is_found_again_at_new_ports(model, fleet):
    stream = fleet.complete(random_prompt(9, "drained"), 150, stream=True)
    tokens = next(stream).choices[0].token_ids
    old = fleet.processes["generation"]
    old.send_signal(signal.SIGTERM)
    tokens += [token for chunk in stream for token in chunk.choices[0].token_ids]
    assert len(tokens) == 150
    assert old.wait() == 0

    eventually(lambda: not fleet.workers()[1]["ready"], "it is missed")
    fleet.restart("generation")
    wait_for_replicas(fleet)
    for seed in ("first", "second"):
        prompt = random_prompt(20, seed)
        assert_right(model, prompt, fleet.answer(prompt))
    assert by_replica(fleet.worker_url("generation"), "generated_tokens_total") == [4, 4]


@pytest.fixture(scope="module")
def two_workers(tiny):
    """Their replicas are independent, so that none notices another's fault by itself."""
    with served_fleet(tiny("gemma3"), *REPLICAS, "--context=0", "--step-timeout=3") as service:
        wait_for_replicas(service)
        yield service


def test_a_step_that_hangs_in_the_second_replica_ends_the_worker_at_the_step_timeout(two_workers):
    worker = two_workers.workers()[1]
    head = process_at(two_workers, worker["url"])
    processes = [head, *head.children()]
    request = GenerateRequest(prompt=token_buffer([STUCK, 1]).tobytes(), max_tokens=1, sampling=Sampling(seed=0))
    with (
        httpx.Client(headers={"Authorization": f"Bearer {TOKEN}"}, timeout=PATIENCE_SECONDS) as client,
        client.stream("POST", f"{worker['replicas'][1]['url']}/generate", content=encode(request)),
    ):
        eventually(lambda: all(map(has_ended, processes)), "every process has ended")
    assert "a step of replica 1 has lasted --step-timeout, so this worker exits" in two_workers.process.output
    two_workers.process.wait_for(rf"(?s)\({head.pid}\) exited with status 1.*generation worker at \S+: ready")
    wait_for_replicas(two_workers)


def test_when_a_replica_dies_the_streams_of_both_move_to_the_other_worker_once(two_workers):
    service = two_workers
    streams = [service.complete([SLOW, *random_prompt(9, seed)], 150, stream=True) for seed in range(4)]
    tokens = [next(stream).choices[0].token_ids for stream in streams]
    doomed = service.workers()[0]
    assert [replica["requests"] for replica in doomed["replicas"]] == [1, 1]
    [second_replica] = [each for each in process_at(service, doomed["url"]).children() if "rank 1" in each.name()]
    second_replica.kill()

    for so_far, stream in zip(tokens, streams, strict=True):
        so_far += [token for chunk in stream for token in chunk.choices[0].token_ids]
    assert list(map(len, tokens)) == [150] * 4
    values = metrics(service.url)
    assert (values["failovers_total",], values["quarantine_convictions_total",]) == (2, 0)
    wait_for_replicas(service)
    service.assert_clean()
