"""Today's workers use the disk cache that a release wrote."""

import pytest

from compat.fleets import complete
from compat.scraping import total

# The files were computed on another processor, perhaps.
TOLERANCE = 1e-3


def assert_answered_from_disk(router, worker, case, uncached_tokens):
    hits = total(worker, "kv_reused_blocks_total", tier="disk")
    reply = complete(router, **case["request"])
    assert total(worker, "kv_disk_errors_total") == 0, "the release's files were found, but could not be read"
    assert total(worker, "kv_reused_blocks_total", tier="disk") > hits, "the release's files were not found"
    cached_tokens = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached_tokens >= len(case["request"]["prompt"]) - uncached_tokens
    [choice] = reply["choices"]
    assert choice["token_ids"] == case["tokens"]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(case["logprobs"], abs=TOLERANCE)


@pytest.mark.parametrize("name", ["generation", "wide-generation"])
def test_a_generation_worker_answers_from_the_releases_files(recorded, new_servers, name):
    plain, salted = recorded("disk_requests")[name]
    for case in (plain, salted):
        assert_answered_from_disk(new_servers.own_router(name), new_servers.worker(name), case, uncached_tokens=1)


def test_a_context_worker_sends_from_the_releases_files(recorded, new_servers, old_servers):
    context = new_servers.worker("context")
    # The release's worker has started on an empty disk, so it has to ask.
    router = new_servers.router(context, old_servers.worker("generation"))
    plain, salted = recorded("disk_requests")["generation"]
    for case in (plain, salted):
        # Each of the two workers computes one token.
        assert_answered_from_disk(router, context, case, uncached_tokens=2)
