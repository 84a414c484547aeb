"""A release's router knows a worker only by the role of its flag, and a release's workers have one role for life."""

from compat.fleets import complete
from compat.scraping import total
from support.checkpoints import random_prompt
from support.waiting import eventually


def problem_of(router, role):
    [worker] = [each for each in router.get("/cluster_info").json()["workers"] if each["role"] == role]
    return worker["problem"]


def test_an_old_router_leaves_a_changed_worker_out_until_it_has_changed_back(old_servers, new_servers):
    context, generation = new_servers.worker("context"), new_servers.worker("generation")
    router = old_servers.router(context, generation)
    answer = complete(router, random_prompt(21, "roles"))["choices"]
    context.post("/role", json={"role": "generation"}).raise_for_status()
    try:
        assert "role is generation, not context" in eventually(lambda: problem_of(router, "context"), "it is left out")
        before = total(context, "prefill_tokens_total")
        assert complete(router, random_prompt(21, "roles"), cache_salt="changed")["choices"] == answer
        assert total(context, "prefill_tokens_total") == before
    finally:
        context.post("/role", json={"role": "context"}).raise_for_status()
        eventually(lambda: not problem_of(router, "context"), "it is taken back")
    assert complete(router, random_prompt(21, "roles"), cache_salt="changed back")["choices"] == answer
    assert total(context, "prefill_tokens_total") > before
