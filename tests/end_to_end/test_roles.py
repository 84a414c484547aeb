"""Real workers change role under load, and no client notices."""

import httpx
import pytest

import chaos
from support.checkpoints import random_prompt
from support.fleet import AUTHORIZATION, TOKEN, change_role, process_at, served_fleet, urls_of
from support.reference import assert_right
from support.servers import TINY, metrics, started_apart
from support.waiting import eventually
from transom.proto.codec import decode
from transom.proto.generate import Failure
from transom.proto.workers import WorkerInfo

pytestmark = pytest.mark.wide


def ask_worker(url, role):
    return httpx.post(f"{url}/role", json={"role": role}, headers=AUTHORIZATION)


def info_at(url):
    return decode(httpx.get(f"{url}/info", headers=AUTHORIZATION).content, WorkerInfo)


def refusal(response):
    return response.status_code, decode(response.content, Failure).reason


def wait_for_more(url, *metric):
    before = metrics(url)[metric]
    eventually(lambda: metrics(url)[metric] > before, f"{metric} has grown at {url}")


def test_all_workers_of_serve_change_role_and_back_under_load(tiny):
    with served_fleet(tiny("gemma3")) as fleet:
        contexts, generations = urls_of(fleet, "context"), urls_of(fleet, "generation")
        processes = {url: process_at(fleet, url) for url in contexts + generations}
        with chaos.load(fleet, different_requests=8):
            for leaving, joining in zip([*generations, *contexts], [*contexts, *generations], strict=True):
                change_role(fleet, joining, "generation")
                wait_for_more(joining, "generated_tokens_total")
                eventually(lambda url=leaving: metrics(url)["requests_running",], "it has a stream to move")
                change_role(fleet, leaving, "context")
        assert (set(urls_of(fleet, "context")), set(urls_of(fleet, "generation"))) == (set(contexts), set(generations))

        assert processes == {url: process_at(fleet, url) for url in processes}
        assert fleet.process.output.count("warming up") == len(processes)
        assert not metrics(fleet.url)["failovers_total",]
        values = [metrics(url) for url in processes]
        assert sum(each["stream_migrations_total", "in"] for each in values)
        assert not any(each["remote_prefill_failures_total",] for each in values)
        assert [each["worker_role", "context"] for each in values] == [1, 1, 0, 0]
        assert all(each["worker_role_changes_total",] == 2 for each in values)
        assert "generation changing role from generation to context" in fleet.process.output


def test_the_replicas_and_ranks_of_a_worker_change_together_and_a_fixed_worker_refuses(tiny):
    model, token = tiny("gpt-oss"), f"--cluster-token={TOKEN}"
    layouts = {
        "context": ["--data-parallel-size=2", "--enable-expert-parallel", "--pipeline-parallel-size=2"],
        "generation": ["--fixed-role"],
    }
    with started_apart(model, *TINY, "--backend=torch", token, router_options=[token], role_options=layouts) as fleet:
        url, fixed_url = fleet.worker_url("context"), fleet.worker_url("generation")
        [replica] = info_at(url).other_replicas
        replica_url = f"http://127.0.0.1:{replica.port}"
        assert httpx.post(f"{url}/role", json={"role": "generation"}).status_code == 401
        assert refusal(ask_worker(url, "router"))[0] == 400
        assert refusal(ask_worker(replica_url, "generation")) == (409, "this is replica 1; ask at the worker's own URL")
        assert refusal(ask_worker(fixed_url, "context")) == (
            409,
            "it cannot become a context worker: it has --fixed-role",
        )
        assert ask_worker(fixed_url, "generation").json() == {"role": "generation"}

        for _ in range(2):
            assert ask_worker(url, "generation").json() == {"role": "generation"}
            infos = [info_at(each) for each in (url, replica_url)]
            assert [(info.role, info.status.role_changes) for info in infos] == [("generation", 1)] * 2
        values = metrics(url)
        assert values["worker_role", "generation"] == values["worker_role_changes_total",] == 1

        fleet.processes["generation"].terminate()
        assert fleet.processes["generation"].wait() == 0
        eventually(lambda: url in urls_of(fleet, "generation"), "the router has seen the change")
        prompt = random_prompt(30)
        assert_right(model, prompt, fleet.answer(prompt))

        fleet.processes["context"].terminate()
        eventually(lambda: info_at(url).status.is_draining, "it drains")
        assert refusal(ask_worker(url, "context")) == (503, "it is draining")
