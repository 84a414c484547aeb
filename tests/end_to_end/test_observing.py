"""What a request leaves in the logs and the metrics."""

import re

from support.checkpoints import random_prompt
from support.servers import metrics
from support.waiting import eventually


def test_a_request_has_one_id_in_all_three_logs(service):
    for given, expected in (("trace-7", "trace-7"), ("not valid", "[0-9a-f]{16}")):
        body = {"prompt": random_prompt(20, given), "max_tokens": 1}
        response = service.http.post("/v1/completions", json=body, headers={"X-Request-Id": given})
        request_id = response.headers["x-request-id"]
        assert re.fullmatch(expected, request_id)
        for role in ("router", "generation", "context"):
            service.process.wait_for(rf"{role} +\[{request_id}\] ")


def test_requests_tokens_and_stages_are_counted(service):
    def read():
        return metrics(service.url) | metrics(service.worker_url("generation"))

    eventually(lambda: not any(worker["requests"] for worker in service.workers()), "it is idle")
    before = read()
    prompt = random_prompt(20, "counted")
    for _ in range(2):
        service.complete(prompt, 5)
    service.post("/v1/chat/completions")
    service.post("/v1/completions", prompt="a", n=129)
    expected = {
        ("refusals_total", "limit_exceeded"): 1,
        ("requests_total", "completions", "200"): 2,
        ("requests_total", "chat", "400"): 1,
        ("request_duration_seconds_count",): 2,
        ("time_to_first_token_seconds_count",): 2,
        ("inter_token_seconds_count",): 8,
        ("prompt_tokens_total",): 40,
        ("cached_prompt_tokens_total",): 19,
        ("completion_tokens_total",): 10,
        ("first_token_stage_seconds_count", "prefill"): 2,
        ("first_token_stage_seconds_count", "transfer"): 1,
    }
    after = read()
    assert {key: after[key] - before[key] for key in expected} == expected
    stages = sum(after[key] - before[key] for key in after if key[0] == "first_token_stage_seconds_sum")
    assert 0 < stages < after["time_to_first_token_seconds_sum",] - before["time_to_first_token_seconds_sum",]
    assert sum(value for key, value in after.items() if key[0] == "kv_transport_peers") == 1


def test_a_stream_that_fails_counts_with_its_error(scripted, monkeypatch):
    monkeypatch.setattr(scripted.worker, "fails", True)
    scripted.worker.script = "Hello there"
    key = ("requests_total", "completions", "500")
    before = metrics(scripted.url)[key]
    assert scripted.post("/v1/completions", prompt="a", stream=True).status_code == 200
    assert metrics(scripted.url)[key] == before + 1
