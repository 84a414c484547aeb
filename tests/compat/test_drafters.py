"""A release knows nothing of drafters, and pairs with a worker that has one all the same."""

import pytest

from compat.comparison import assert_kept
from compat.fleets import complete
from compat.scraping import total
from support.checkpoints import random_prompt
from support.drafter_checkpoints import random_eagle3
from support.drafts import speculating

pytestmark = pytest.mark.wide


@pytest.fixture(scope="module")
def with_head(release, tmp_path_factory):
    """The head's KV is so small that a page has one of the two layers that a slice has."""
    head = random_eagle3(release / "checkpoint", tmp_path_factory.mktemp("head") / "head", layers={"head_dim": 8})
    return f"--speculative-config={speculating('eagle3', 2, model=str(head))['speculative_config']}"


@pytest.mark.parametrize("speculates", ["context", "generation"])
def test_a_releases_worker_and_router_pair_with_a_worker_that_speculates(
    old_servers, new_servers, with_head, speculates
):
    workers = {role: old_servers.worker(role) for role in ("context", "generation")}
    workers[speculates] = new_servers.worker(speculates, with_head)
    generation = workers["generation"]
    names = "kv_transfer_bytes_total", "remote_prefill_failures_total"
    received, failures = (total(generation, name) for name in names)

    prompt = random_prompt(42, speculates)
    reply = complete(old_servers.router(**workers), prompt)
    assert total(generation, names[0]) > received
    assert total(generation, names[1]) == failures
    assert_kept(complete(old_servers.own_router(), prompt, cache_salt="all old")["choices"], reply["choices"], "answer")
