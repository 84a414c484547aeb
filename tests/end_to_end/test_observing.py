"""Logs, the router's metrics, and `transom doctor`."""

import json
import logging
import os
import re

from support.checkpoints import random_prompt
from support.servers import free_port, metrics, run_transom
from support.waiting import eventually
from transom.services.server.logs import _Formatter
from transom.transceiver.ucx.transports import fastest_of


def test_a_request_has_one_id_in_all_three_logs(service):
    for given, expected in (("trace-7", "trace-7"), ("not valid", "[0-9a-f]{16}")):
        body = {"prompt": random_prompt(20, given), "max_tokens": 1}
        request_id = service.http.post("/v1/completions", json=body, headers={"X-Request-Id": given}).headers[
            "x-request-id"
        ]
        assert re.fullmatch(expected, request_id)
        for role in ("router", "generation", "context"):
            service.process.wait_for(rf"{role} +\[{request_id}\] ")


def test_a_json_line_has_its_fields():
    record = logging.makeLogRecord({"msg": "two\nlines", "levelname": "INFO", "request_id": "r", "created": 0})
    assert json.loads(_Formatter("router", as_json=True).format(record)) == {
        "time": "1970-01-01T00:00:00.000+00:00",
        "level": "info",
        "role": "router",
        "message": "two\nlines",
        "request_id": "r",
    }


def test_requests_tokens_and_stages_are_counted(service):
    def read():
        return metrics(service.url) | metrics(service.worker_url("generation"))

    eventually(lambda: not any(worker["requests"] for worker in service.workers()), "it is idle")
    before, prompt = read(), random_prompt(20, "counted")
    for _ in range(2):
        service.complete(prompt, 5)
    service.post("/v1/chat/completions")
    expected = {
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
    scripted.worker.script, key = "Hello there", ("requests_total", "completions", "500")
    before = metrics(scripted.url)[key]
    assert scripted.post("/v1/completions", prompt="a", stream=True).status_code == 200
    assert metrics(scripted.url)[key] == before + 1


def test_only_a_transport_that_suits_the_memory_counts():
    assert [fastest_of({"tcp", "cma"}, on_gpu) for on_gpu in (False, True)] == ["cma", "tcp"]
    assert [fastest_of({"rc_mlx5", "cuda_ipc"}, on_gpu) for on_gpu in (False, True)] == ["rdma", "cuda_ipc"]


def test_doctor_notices_when_ucx_falls_back_to_tcp(monkeypatch):
    monkeypatch.setitem(os.environ, "UCX_CMA_MEMORY_INVALIDATE", "n")
    result = run_transom("doctor")
    assert re.search(r"ok +UCX 1\.\d+.*libucp.*\nwarning .* GB/s over tcp\n +Fix: ", result.stdout), result.stdout


def test_doctor_measures_a_transfer_between_real_workers_and_names_a_missing_one(service):
    result = run_transom("doctor", service.url)
    assert result.returncode == 0 and re.search(
        r"0\.3 MiB went from \S+ to \S+ at [\d.]+ GB/s over (cma|tcp)", result.stdout
    )
    result = run_transom("doctor", f"--context-url=http://127.0.0.1:{free_port()}")
    assert result.returncode == 1 and re.search("problem .*Connection refused\n +Fix: start it", result.stdout)
