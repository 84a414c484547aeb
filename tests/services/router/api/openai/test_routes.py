"""The routes as a whole."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest

from support.checkpoints import POSITIONS, VOCAB, random_prompt
from support.servers import metrics
from transom.proto.capabilities import Capability


def test_the_service_describes_itself(service):
    [model] = service.client.models.list().data
    assert (model.id, model.max_model_len) == ("tiny", POSITIONS)
    assert [(each["role"], each["ready"]) for each in service.workers()] == [("context", True), ("generation", True)]
    capabilities = sorted(each.value for each in Capability if each is not Capability.IMAGES)
    assert [each["capabilities"] for each in service.workers()] == [capabilities] * 2
    for url in [service.url, *(worker["url"] for worker in service.workers())]:
        assert httpx.get(f"{url}/health").status_code == httpx.get(f"{url}/live").status_code == 200
    assert metrics(service.url)["workers_ready", "context"] == 1


def test_stray_slashes_in_a_url_do_no_harm(service):
    assert service.client.with_options(base_url=f"{service.url}/v1/").models.retrieve("tiny").id == "tiny"
    for path in ("//v1/completions", "/v1//completions", "/v1/completions/"):
        assert service.post(path, prompt="Hi", max_tokens=1).status_code == 200


def test_requests_with_one_request_id_get_separate_answers(service):
    def ask(length):
        return service.complete(random_prompt(length), extra_headers={"X-Request-Id": "same"})

    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(ask, range(1, 9)))
    assert len({reply.id for reply in replies}) == 8
    assert [reply.choices for reply in replies] == [service.complete(random_prompt(n)).choices for n in range(1, 9)]


def test_bad_requests_leave_a_running_stream_untouched(service):
    stream = service.complete("Hi", 250, stream=True)
    tokens = next(stream).choices[0].token_ids
    for fields in ({"prompt": [VOCAB]}, {"prompt": []}, {"prompt": "a", "logit_bias": {"999": 1}}):
        assert service.post("/v1/completions", **fields).status_code == 400
    assert tokens + [chunk.choices[0].token_ids[0] for chunk in stream] == service.answer("Hi", 250).tokens


def test_an_unknown_model_or_route_is_a_404(service):
    with pytest.raises(openai.NotFoundError, match="'other' is not served here; 'tiny' is"):
        service.client.completions.create(model="other", prompt="Hi")
    assert "POST /v1/embeddings" in service.post("/v1/embeddings").json()["error"]["message"]


@pytest.mark.wide
def test_schemathesis_finds_no_server_error(service, tmp_path):
    options = ["--checks=not_a_server_error", "--seed=1", "--max-examples=15", "--phases=fuzzing", "--no-color"]
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{service.url}/openapi.json", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "Tested: 19" in result.stdout
