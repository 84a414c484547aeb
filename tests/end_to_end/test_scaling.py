"""Real workers that are added, removed and given other roles while they stream, through routers of two processes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event, Semaphore

import pytest

from support.checkpoints import random_prompt
from support.fleet import TOKEN, kill, served_fleet, urls_of, wait_until_whole
from support.hooks.sitecustomize import SLOW
from support.servers import ALWAYS_REMOTE, Forked, Service, metrics, run_transom
from support.waiting import PATIENCE_SECONDS, eventually

pytestmark = pytest.mark.wide

BATCH = 4
PROMPT = [SLOW, *random_prompt(20, "scaling")]
REPLY_TOKENS = 150


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama")


@pytest.fixture(scope="module")
def fleet(model):
    with served_fleet(model, "--api-server-count=2", f"--max-batch-size={BATCH}") as service:
        service.http.headers["Authorization"] = f"Bearer {TOKEN}"
        service.reply = service.answer(PROMPT, REPLY_TOKENS).tokens
        yield service


@contextmanager
def streams(fleet, count):
    """Keep streams running for the length of the block. Each must give the undisturbed reply."""
    has_begun, is_over = Semaphore(0), Event()

    def keep_streaming():
        while not is_over.is_set():
            tokens = []
            for chunk in fleet.complete(PROMPT, REPLY_TOKENS, stream=True):
                if not tokens:
                    has_begun.release()
                tokens += chunk.choices[0].token_ids or []
            assert tokens == fleet.reply

    with ThreadPoolExecutor(count) as pool:
        running = [pool.submit(keep_streaming) for _ in range(count)]
        try:
            assert all(has_begun.acquire(timeout=PATIENCE_SECONDS) for _ in running)
            yield
        finally:
            is_over.set()
        for each in running:
            each.result()


@contextmanager
def second_router(model, *options):
    with Forked("router", model, "--port=0", f"--cluster-token={TOKEN}", ALWAYS_REMOTE, *options) as router:
        yield Service(router.wait_for(r"listening at (\S+)")[1], TOKEN)
        assert "Traceback" not in router.output


def test_a_removed_workers_streams_move_and_it_can_be_added_again(fleet):
    url = urls_of(fleet, "generation")[0]
    with streams(fleet, 3):
        assert fleet.http.delete("/workers", params={"url": url}).json() == {"removed": [url]}
        assert url not in [worker["url"] for worker in fleet.workers()]
        assert metrics(fleet.url)["stream_moves_total", "asked", "moved"] >= 1
        [added] = fleet.post("/workers", url=url).json()["workers"]
        assert (added["role"], added["ready"]) == ("generation", True)
    counts = metrics(fleet.url)
    assert counts["fleet_changes_total", "removed"] == counts["fleet_changes_total", "added"] == 1
    assert counts["failovers_total",] == 0
    fleet.assert_clean()


def test_a_router_that_starts_empty_changes_a_role_which_the_other_follows_until_a_restart(fleet, model):
    url = urls_of(fleet, "generation")[0]
    with second_router(model) as other, streams(fleet, 3):
        assert "the router has none" in other.http.get("/health").text
        for worker in fleet.workers():
            other.post("/workers", url=worker["url"]).raise_for_status()
        other.post("/workers/role", url=url, role="context").raise_for_status()
        assert url in urls_of(other, "context")
        eventually(lambda: url in urls_of(fleet, "context"), "the first router follows")
    doctor = run_transom("doctor", fleet.url, f"--cluster-token={TOKEN}")
    assert f"the context worker at {url} answers" in doctor.stdout and doctor.returncode == 0, doctor.stdout

    kill(fleet, url)
    wait_until_whole(fleet)
    assert url in urls_of(fleet, "generation")


def test_after_a_reset_no_worker_has_the_prompt(fleet):
    def cached_tokens():
        return fleet.complete(PROMPT[1:]).usage.prompt_tokens_details.cached_tokens

    cached_tokens()
    eventually(cached_tokens, "the prompt is reused")
    reset = fleet.http.post("/reset_prefix_cache").json()
    assert reset["success"] and len(reset["workers"]) == 4
    assert cached_tokens() == 0


def test_a_balancing_router_gives_full_batches_another_worker(fleet, model):
    urls = [f"--{worker['role']}-url={worker['url']}" for worker in fleet.workers()]
    with streams(fleet, 2 * BATCH), second_router(model, "--balance-roles", *urls) as balancing:
        eventually(lambda: len(urls_of(fleet, "generation")) > 2, "a context worker has become a generation worker")
        assert metrics(balancing.url)["fleet_changes_total", "role_by_balancer"] >= 1
    fleet.assert_clean()
