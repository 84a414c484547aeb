"""No stream moves with its KV if the router or either worker is of a release that cannot, and a drain is as ever."""

import json
from contextlib import ExitStack

import httpx
import pytest

from compat.fleets import AUTHORIZATION, SERVER_OPTIONS, complete
from compat.scraping import total
from support.checkpoints import random_prompt
from support.waiting import PATIENCE_SECONDS, eventually

# With one stream in a step, the source has work for some seconds.
WORKER_OPTIONS = [
    *("--backend=torch", "--dtype=float32", "--threads=1", "--kv-cache-size=1MiB", "--max-batch-size=1"),
    f"--drain-timeout={PATIENCE_SECONDS}",
]
PROMPTS = [random_prompt(9, seed) for seed in range(6)]
MAX_TOKENS = 240


@pytest.mark.wide
@pytest.mark.parametrize("old_one", ["router", "source", "target"])
def test_a_draining_worker_finishes_its_streams(old_tree, new_tree, release, old_one):
    with ExitStack() as stack:

        def start(name, command, *options):
            tree = old_tree if name == old_one else new_tree
            return stack.enter_context(tree.start(command, release / "checkpoint", *SERVER_OPTIONS, *options))

        def connect(process):
            url = process.wait_for(r"(?:ready|listening) at (http://[0-9.:]+)")[1]
            return stack.enter_context(httpx.Client(base_url=url, headers=AUTHORIZATION, timeout=PATIENCE_SECONDS))

        processes = [start(name, "generation", *WORKER_OPTIONS) for name in ("source", "target")]
        source, target = map(connect, processes)
        urls = [f"--generation-url={worker.base_url}" for worker in (source, target)]
        processes.append(
            start("router", "router", "--routing=round-robin", f"--worker-timeout={PATIENCE_SECONDS}", *urls)
        )
        router = connect(processes[-1])
        eventually(lambda: router.get("/health").is_success, "the router is healthy")

        body = {"prompt": PROMPTS, "max_tokens": MAX_TOKENS, "temperature": 0, "stream": True}
        tokens = [[] for _ in PROMPTS]
        with router.stream(
            "POST", "/v1/completions", json=body | {"ignore_eos": True, "return_token_ids": True}
        ) as reply:
            eventually(lambda: total(source, "requests_running"), "the source decodes")
            processes[0].terminate()
            eventually(lambda: source.get("/health").status_code == 503, "the source drains")
            assert total(source, "requests_running") + total(source, "requests_waiting")
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    [choice] = json.loads(line.removeprefix("data: "))["choices"]
                    tokens[choice["index"]] += choice["token_ids"]

        assert processes[0].wait() == 0
        assert total(router, "failovers_total") == 0
        if old_one != "router":
            assert total(router, "stream_moves_total") == 0
        assert total(target, "generated_tokens_total") == len(PROMPTS) * MAX_TOKENS / 2
        again = complete(router, PROMPTS[:2], max_tokens=MAX_TOKENS, cache_salt="undisturbed")
        assert tokens[:2] == [choice["token_ids"] for choice in again["choices"]]
        assert all(len(each) == MAX_TOKENS for each in tokens)
        assert not any("Traceback" in each.output or "closing a router's channel" in each.output for each in processes)
