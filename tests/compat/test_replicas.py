"""A release's router knows nothing of replicas, and serves with the first of each worker."""

from compat.comparison import assert_kept
from compat.fleets import WORKERS, complete
from support.checkpoints import random_prompt
from support.servers import metrics


def test_an_old_router_uses_the_first_replicas(old_servers, new_servers, monkeypatch):
    workers = []
    for role in ("context", "generation"):
        monkeypatch.setitem(WORKERS, f"replicated-{role}", [*WORKERS[role], "--data-parallel-size=2"])
        workers.append(new_servers.worker(f"replicated-{role}"))
    prompt = random_prompt(30, "replicas")
    reply = complete(old_servers.router(*workers), prompt)
    expected = complete(old_servers.own_router(), prompt)
    assert_kept(expected["choices"], reply["choices"], "answer")
    for worker, tokens in zip(workers, (29, 1), strict=True):
        values = metrics(str(worker.base_url).rstrip("/"))
        assert [values["replica_prefill_tokens_total", index] for index in "01"] == [tokens, 0]
