"""Comment lines in streams that would otherwise be silent."""

import asyncio
import json
from itertools import islice

import openai
import psutil
import pytest

from support.fleet import frozen
from support.servers import Forked, Service, free_port
from support.waiting import eventually
from transom.services.router.pipeline.silence import SilenceTimer

COMMENT = ": keep-alive"
STREAM = {"prompt": "Hi", "stream": True, "ignore_eos": True, "temperature": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def impatient(long_model):
    """A router with a short keep-alive, and one worker, which `restart` starts again."""
    port = free_port()
    options = [f"--generation-url=http://127.0.0.1:{port}", "--sse-keep-alive=0.05", "--worker-timeout=240"]
    workers = []

    def restart():
        flags = [f"--port={port}", "--dtype=float32", "--kv-cache-size=64MiB", "--threads=1"]
        workers.append(Forked("generation", long_model, *flags))
        eventually(lambda: service.http.get("/health").is_success, "the worker is ready")
        service.worker = psutil.Process(workers[-1].pid)

    with Forked("router", long_model, "--port=0", *options) as router:
        service = Service(router.wait_for(r"listening at (\S+)")[1])
        service.restart = restart
        try:
            restart()
            yield service
        finally:
            for worker in workers:
                worker.kill()


def lines_of(response):
    return filter(None, response.iter_lines())


def read_until_comments(lines):
    """Return the events that come before three comments in a row."""
    seen = []
    while seen[-3:] != [COMMENT] * 3:
        seen.append(next(lines))
    return [line for line in seen if line != COMMENT]


def token_ids(lines):
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    return [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]


def test_a_stream_that_no_worker_has_yet_accepted_gets_comments(impatient):
    with frozen(impatient.worker):
        response = impatient.http.send(
            impatient.http.build_request("POST", "/v1/completions", json=STREAM), stream=True
        )
        lines = lines_of(response)
        assert list(islice(lines, 3)) == [COMMENT] * 3
    assert token_ids(lines) == impatient.answer("Hi", 16).tokens


def test_the_sdk_reads_past_comments(impatient):
    with frozen(impatient.worker):
        stream = impatient.complete("Hi", stream=True)
    assert [chunk.choices[0].token_ids[0] for chunk in stream] == impatient.answer("Hi").tokens


def test_a_pause_gets_comments(impatient):
    with impatient.http.stream("POST", "/v1/completions", json=STREAM | {"max_tokens": 60_000}) as response:
        lines = lines_of(response)
        next(line for line in lines if line != COMMENT)
        with frozen(impatient.worker):
            read_until_comments(lines)
        assert token_ids([next(line for line in lines if line != COMMENT)])


def test_an_error_that_is_known_at_once_keeps_its_status(impatient):
    assert impatient.post("/v1/completions", **STREAM | {"prompt": [-1]}).status_code == 400


def test_a_refusal_after_the_first_comment_is_an_event(impatient):
    extra = {"min_tokens": 1, "stop_token_ids": list(range(300))}
    with frozen(impatient.worker):
        stream = impatient.complete("Hi", stream=True, extra_body=extra)
    with pytest.raises(openai.APIError, match="has every token"):
        list(stream)


def test_text_that_a_parser_holds_back_leaves_no_silence(scripted):
    scripted.worker.script = '<tool_call>{"name": "now", "arguments": {}}</tool_call>'
    fields = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": {"name": "now"}}]}
    tokens = scripted.post("/v1/chat/completions", **fields).json()["usage"]["completion_tokens"]
    assert scripted.post("/v1/chat/completions", **fields, stream=True).text.count("data: {") == tokens


@pytest.mark.wide
def test_a_failover_gets_comments_and_a_new_stream_meanwhile_a_503(impatient):
    with impatient.http.stream("POST", "/v1/completions", json=STREAM | {"max_tokens": 60_000}) as response:
        lines = lines_of(response)
        events = [next(line for line in lines if line != COMMENT)]
        impatient.worker.kill()
        eventually(lambda: not impatient.http.get("/health").is_success, "the worker is missed")
        events += read_until_comments(lines)
        assert impatient.post("/v1/completions", **STREAM).status_code == 503
        impatient.restart()
        events += islice((line for line in lines if line != COMMENT), 5)
    assert token_ids(events) == impatient.answer("Hi", len(events)).tokens


@pytest.mark.parametrize(("seconds", "timers"), [(60, 1), (0, 0)])
async def test_writes_set_no_timers(monkeypatch, seconds, timers):
    loop = asyncio.get_running_loop()
    delays = []
    call_later = loop.call_later
    monkeypatch.setattr(loop, "call_later", lambda delay, *rest: delays.append(delay) or call_later(delay, *rest))
    silence = SilenceTimer(seconds, on_expiry=pytest.fail)
    for _ in range(100):
        silence.reset()
        await asyncio.sleep(0)
    silence.stop()
    assert len(delays) == timers
