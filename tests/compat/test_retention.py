"""A release's workers know nothing of retention. They are not told of it, and today's workers beside them honour it."""

import pytest

from compat.comparison import assert_kept
from compat.fleets import complete
from compat.scraping import total
from support.checkpoints import random_prompt

CONFIG = {"token_range_retention_configs": [{"token_start": 0, "token_end": 17, "priority": 90}]}


@pytest.mark.wide
@pytest.mark.parametrize("new_role", ["context", "generation"])
def test_a_mixed_fleet_gives_the_same_answer_with_retention(old_servers, new_servers, new_role):
    workers = {role: old_servers.worker(role) for role in ("context", "generation")}
    new_worker = workers[new_role] = new_servers.worker(new_role)
    router = new_servers.router(workers["context"], workers["generation"])
    prompt = random_prompt(30, f"retention beside a new {new_role} worker")
    before = total(new_worker, "kv_retained_prefixes")

    reply = complete(router, prompt, kv_cache_retention_config=CONFIG)
    assert_kept(complete(old_servers.own_router(), prompt, cache_salt="all old")["choices"], reply["choices"], "answer")
    # It reaches a context worker only by way of the generation worker.
    assert total(new_worker, "kv_retained_prefixes") - before == (new_role == "generation")
