"""Salts, reuse between choices, and cache events, as a client of a running service sees them."""

from support.checkpoints import random_prompt
from support.servers import metrics


def test_a_salt_separates_tenants(service):
    def cached(**salt):
        reply = service.post("/v1/completions", prompt=random_prompt(50, "salt"), max_tokens=1, **salt).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(cache_salt="a"), cached(cache_salt="b"), cached(), cached(cache_salt="a"), cached()] == [
        0,
        0,
        0,
        49,
        49,
    ]


def test_several_choices_are_prefilled_and_transferred_once(service):
    def reused():
        return metrics(service.worker_url("generation"))["kv_reused_blocks_total", "device"]

    before, reused_before = service.blocks_moved(), reused()
    reply = service.complete(random_prompt(50, "n"), 30, n=6, temperature=1, extra_body={"cache_salt": "n"})
    assert {window: count - before[window] for window, count in service.blocks_moved().items()} == {"10": 3, "full": 13}
    assert reused() - reused_before == 5 * (3 + 13)
    assert reply.usage.prompt_tokens_details.cached_tokens == 0


def test_cache_events_follow_on_from_a_snapshot(service):
    def read(**query):
        return service.http.get(f"{service.worker_url('generation')}/cache_events", params=query).json()

    service.assert_clean()
    first = read()
    service.complete(random_prompt(30, "events"))
    later = read(run=first["run"], start=first["next"])
    assert first["snapshot"] and not later["snapshot"] and read(run="another", start=0)["snapshot"]
    assert len(later["events"]) == later["next"] - first["next"]
    assert {event["window"] for event in later["events"] if event["kind"] == "stored"} == {"10", "full"}
