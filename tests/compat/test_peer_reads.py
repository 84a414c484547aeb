"""A release knows nothing of reads. Its workers compute a reply again, and are never asked for a prefix."""

import pytest

from compat.comparison import assert_kept
from compat.fleets import complete
from compat.scraping import total
from support.checkpoints import random_prompt

pytestmark = pytest.mark.wide


@pytest.mark.parametrize("old", [None, "router", "context", "generation"])
def test_a_reply_is_read_only_if_all_three_are_of_today(old_servers, new_servers, old):
    servers = {part: old_servers if part == old else new_servers for part in ("router", "context", "generation")}
    workers = {role: servers[role].worker(role) for role in ("context", "generation")}
    router = servers["router"].router(**workers)
    new_workers = [worker for role, worker in workers.items() if role != old]

    def counts():
        reads = sum(total(worker, "kv_peer_reads_total") for worker in new_workers)
        return reads, total(workers["generation"], "remote_prefill_failures_total")

    prompt = random_prompt(20, f"reads {old}")
    prompt += complete(router, prompt, max_tokens=12)["choices"][0]["token_ids"] + random_prompt(5)
    reads, failures = counts()
    reply = complete(router, prompt)
    assert counts() == (reads + (old is None), failures)
    assert (reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 31) == (old is None)
    assert_kept(complete(old_servers.own_router(), prompt, cache_salt="all old")["choices"], reply["choices"], "answer")
