"""`kv_cache_retention_config`, from a body to what the workers are told, and to their caches."""

import json

import pytest

from support.checkpoints import random_prompt
from support.servers import TINY, metrics, served
from support.waiting import eventually
from transom.services.router.api.bodies import parse_body
from transom.services.router.api.openai.requests import CompletionBody
from transom.services.router.errors import ApiError

FIELD = "kv_cache_retention_config"
HI = [{"role": "user", "content": "Tell me all about the sea, and take your time over it."}]
DAY = 86400.0


def config(*ranges, **fields):
    names = ("token_start", "token_end", "priority", "duration_ms")
    return {"token_range_retention_configs": [dict(zip(names, each, strict=False)) for each in ranges]} | fields


def ranges_of(given, prompt_length=100):
    body = parse_body(CompletionBody, json.dumps({"prompt": "a", FIELD: given}).encode())
    return [tuple(dict(each).values()) for each in body.kv_cache_retention_config.for_workers(prompt_length)]


def test_ranges_are_sorted_and_fitted_to_the_prompt():
    given = config((50, None, 10), (0, 20, 100, 1500), (20, 50, 35), decode_retention_priority=0, decode_duration_ms=5)
    assert ranges_of(given) == [(0, 20, 100, 1.5), (50, 100, 10, DAY), (100, None, 0, 0.005)]
    assert ranges_of(config((0, 500, 36, None), transfer_mode="DRAM", directory="")) == [(0, 100, 36, DAY)]
    assert ranges_of({}) == []


@pytest.mark.parametrize(
    "given, cause",
    [
        (config((0, 64), (60, 80)), "the ranges that start at 0 and at 60 overlap"),
        (config((30, 50), (0, None)), "the ranges that start at 0 and at 30 overlap"),
        (config((5, 5)), "configs.0: token_end must be greater than token_start, which is 5"),
        (config((-1, 5)), "0.token_start: Input should be greater than or equal to 0"),
        (config((0, 1 << 70)), "0.token_end: Input should be less than"),
        (config((0, 5, 101)), "0.priority: Input should be less than or equal to 100"),
        (config((0, 5, 90, DAY * 1000 + 1)), "0.duration_ms: Input should be less than or equal to 86400000"),
        (config((100, None, 90)), "token_start 100, but the prompt has only 100 tokens"),
        (config(*((at, at + 1) for at in range(17))), "at most 16 items"),
        (config(decode_retention_priority=-1), "decode_retention_priority: "),
        (config(transfer_mode="GDS"), "transfer_mode is not supported"),
        (config(directory="/tmp"), "directory is not supported"),
        ({"token_range_retention_configs": [{"start": 0}]}, "start is not supported"),
        ([], "Input should be an object"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(given, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        ranges_of(given)
    assert (refusal.value.status, refusal.value.param) == (400, FIELD)


def test_a_worker_without_the_capability_is_not_told(scripted):
    scripted.worker.script = "Hello"
    scripted.post("/v1/chat/completions", messages=HI, **{FIELD: config((0, 9, 90))}).raise_for_status()
    assert "retention" not in scripted.worker.requests[-1].model_fields_set


def worker_urls(service):
    return [service.worker_url(role) for role in ("context", "generation")]


def retained(service):
    return [metrics(url)["kv_retained_prefixes", "device"] for url in worker_urls(service)]


def cached_tokens(service, prompt, **fields):
    reply = service.post("/v1/completions", prompt=prompt, max_tokens=1, **fields).json()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_every_api_reaches_both_workers_and_a_reset_ends_all_retention(service):
    bodies = {
        "/v1/completions": {"prompt": random_prompt(20, "retained"), "max_tokens": 1},
        "/v1/chat/completions": {"messages": HI, "max_tokens": 1},
        "/v1/messages": {"messages": HI, "max_tokens": 1},
        "/v1/responses": {"input": HI, "max_output_tokens": 1},
    }
    for number, (path, body) in enumerate(bodies.items(), 1):
        service.post(path, **body, cache_salt=path, **{FIELD: config((0, 9, 90))}).raise_for_status()
        assert retained(service) == [number, number]
    refused = service.post("/v1/messages", **bodies["/v1/messages"], **{FIELD: config((999, None, 90))})
    assert refused.status_code == 400 and "token_start 999" in refused.text

    for url in worker_urls(service):
        assert "reset_external is not" in service.http.post(f"{url}/reset_prefix_cache?reset_external=true").text
        before = service.http.get(f"{url}/cache_events").json()
        reset = service.http.post(f"{url}/reset_prefix_cache").json()
        assert reset["success"] and reset["dropped_blocks"]["device"] == len(before["events"]) > 0
        events = service.http.get(f"{url}/cache_events", params={"run": before["run"], "start": before["next"]}).json()
        assert [event["kind"] for event in events["events"]] == ["removed"] * len(before["events"])
    assert retained(service) == [0, 0]
    assert cached_tokens(service, bodies["/v1/completions"]["prompt"], cache_salt="/v1/completions") == 0


@pytest.mark.wide
def test_a_system_prompt_outlives_a_flood_in_a_service(tiny):
    with served(tiny("gemma3"), *TINY, "--backend=torch", "--kv-cache-size=256KiB") as service:
        systems = {duration_ms: random_prompt(40, duration_ms) for duration_ms in (None, 1, 600_000)}
        for duration_ms, system in systems.items():
            retention = duration_ms and config((0, 40, 90, duration_ms))
            assert cached_tokens(service, system + random_prompt(20, "first"), **{FIELD: retention}) == 0
        eventually(lambda: retained(service) == [1, 1], "the brief retention has expired")
        for number in range(40):
            cached_tokens(service, random_prompt(100, f"flood {number}"))
        question = random_prompt(20, "second")
        assert [cached_tokens(service, system + question) for system in systems.values()] == [0, 0, 40]
        values = metrics(service.worker_url("context"))
        assert 0 < values["kv_retained_bytes", "device"] < values["kv_retention_limit_bytes", "device"] <= 128 << 10
        assert values["kv_retention_ends_total", "expired"] == 1
