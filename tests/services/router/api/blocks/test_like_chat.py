"""Responses and Messages have chat's keys, limits, keep-alives, failover and metrics, and their own errors."""

from contextlib import ExitStack, contextmanager
from itertools import islice

import httpx
import pytest

from support.block_apis import KEY, events_in, last_prompt
from support.servers import Forked, Service, free_port, metrics
from support.waiting import eventually
from transom.services.router.api import limits

RESPONSES, MESSAGES, COUNT_TOKENS = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
HI = {"role": "user", "content": "Hi"}
COMMENT = ": keep-alive"
ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    429: "rate_limit_error",
    431: "request_too_large",
    503: "overloaded_error",
}

both = pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
all_three = pytest.mark.parametrize("path", [RESPONSES, MESSAGES, COUNT_TOKENS])


def body_for(path, messages=(HI,), max_tokens=50, **fields):
    if path == RESPONSES:
        return {"input": list(messages), "max_output_tokens": max_tokens, **fields}
    return {"messages": list(messages), "max_tokens": max_tokens, **fields}


def refusal_in(response, path, status):
    """Check that a response is an error in the shape of the path's API, and return its message."""
    assert response.status_code == status, response.text
    body = response.json()
    if path == RESPONSES:
        assert body.keys() == {"error"} and body["error"].keys() == {"message", "type", "param", "code"}
    else:
        assert (body["type"], body["error"]["type"]) == ("error", ANTHROPIC_TYPES[status])
    return body["error"]["message"]


def texts_in(lines):
    """Yield the pieces of text in either API's stream."""
    for line in lines:
        if line.startswith("event: "):
            [event] = events_in(f"{line}\n{next(lines)}")
            assert event["type"] != "error", event
            if event["type"] == "response.output_text.delta":
                yield event["delta"]
            elif event["type"] == "content_block_delta":
                yield event["delta"]["text"]


@contextmanager
def silent_stream(service, path):
    """Yield the lines of a stream that the worker has not yet answered."""
    service.worker.may_answer.clear()
    with service.http.stream("POST", path, json=body_for(path, stream=True)) as response:
        yield response.iter_lines()


@both
def test_a_conversation_has_the_same_prompt_as_in_chat(thinker, path):
    messages = [HI, {"role": "assistant", "content": "Yes?"}, {"role": "system", "content": "Be brief."}, HI]
    thinker.post("/v1/chat/completions", messages=messages).raise_for_status()
    expected = last_prompt(thinker)
    thinker.post(path, **body_for(path, messages, priority=3, cache_salt="salt")).raise_for_status()
    assert last_prompt(thinker) == expected
    assert thinker.worker.requests[-1].priority == 3 and thinker.worker.requests[-1].salt


@all_three
def test_the_key_may_come_in_either_header(thinker, path):
    def post(headers):
        return httpx.post(thinker.url + path, json=body_for(path), headers=headers)

    bearer = {"Authorization": f"Bearer {KEY}"}
    for headers in ({"x-api-key": KEY}, bearer, bearer | {"x-api-key": "stale"}):
        assert post(headers).status_code == 200
    for headers in ({}, {"x-api-key": ""}, {"x-api-key": "wrong"}, {"Authorization": KEY}):
        assert "x-api-key" in refusal_in(post(headers), path, 401)


@all_three
def test_what_no_handler_sees_is_refused_in_the_apis_shape(thinker, path):
    assert "GET" in refusal_in(thinker.http.get(path), path, 405)
    assert "/other" in refusal_in(thinker.post(f"{path}/other"), path, 404)
    refusal_in(thinker.http.post(path, content=b" " * (limits.MAX_BODY_BYTES + 1)), path, 413)
    refusal_in(httpx.post(f"{thinker.url}{path}?beta=true", headers={"Long": "a" * 70_000}), path, 431)


@all_three
def test_a_bad_body_or_model_is_refused_in_the_apis_shape(thinker, path):
    assert "Invalid JSON" in refusal_in(thinker.http.post(path, content=b"{"), path, 400)
    assert "other" in refusal_in(thinker.post(path, **body_for(path, model="other")), path, 404)


def over_the_limits(path):
    """Yield fields that are just over a limit, with that limit."""
    is_responses = path == RESPONSES
    tool = {"type": "function", "name": "a"} if is_responses else {"name": "a", "input_schema": {}}
    stop = "stop" if is_responses else "stop_sequences"
    yield {"messages": [HI] * (limits.MAX_MESSAGES + 1)}, limits.MAX_MESSAGES
    yield {"tools": [tool] * (limits.MAX_TOOLS + 1)}, limits.MAX_TOOLS
    yield {"tools": [tool | {"name": "a" * 129}]}, limits.MAX_TOOL_NAME_CHARACTERS
    yield {stop: ["a"] * (limits.MAX_STOP_STRINGS + 1)}, limits.MAX_STOP_STRINGS
    yield {stop: ["a" * 1025]}, limits.MAX_STOP_CHARACTERS
    yield {"max_tokens": 999}, 999
    count = limits.MAX_PAST_CALLS + 1
    if is_responses:
        call = {"type": "function_call", "call_id": "1", "name": "a", "arguments": ""}
        yield {"messages": [call] * count}, limits.MAX_PAST_CALLS
        yield {"metadata": {"a": "a" * (8 << 20)}}, 8 << 20
    else:
        reply = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "a", "input": {}}] * count}
        yield {"messages": [reply, HI]}, limits.MAX_PAST_CALLS


@pytest.mark.wide
@both
def test_chats_limits_hold(thinker, path):
    for fields, limit in over_the_limits(path):
        before = metrics(thinker.url)["refusals_total", "limit_exceeded"]
        assert str(limit) in refusal_in(thinker.post(path, **body_for(path, **fields)), path, 400)
        assert metrics(thinker.url)["refusals_total", "limit_exceeded"] == before + 1


@both
def test_a_silent_stream_gets_comments_and_fills_the_queue(thinker, path):
    with silent_stream(thinker, path) as lines:
        assert list(islice(lines, 4)) == [COMMENT, "", COMMENT, ""]
        refused = thinker.post(path, **body_for(path))
        assert "queue is full" in refusal_in(refused, path, 429) and refused.headers["Retry-After"]
        thinker.worker.may_answer.set()
        assert "".join(texts_in(lines)) == "Hello there"


@both
def test_requests_are_counted_under_their_route(thinker, path):
    route = path.removeprefix("/v1/")
    eventually(lambda: not metrics(thinker.url)["requests_queued",], "earlier requests have ended")
    before = metrics(thinker.url)
    thinker.worker.reused_tokens = 4
    response = thinker.http.post(path, json=body_for(path), headers={"X-Request-Id": "mine"})
    assert response.headers["X-Request-Id"] == "mine"
    thinker.post(path)
    thinker.worker.fails = True
    thinker.post(path, **body_for(path, stream=True))
    with silent_stream(thinker, path):
        pass

    expected = {("requests_total", route, status): 1 for status in ("200", "400", "499", "500")}
    expected |= {("time_to_first_token_seconds_count",): 2, ("cached_prompt_tokens_total",): 8}
    expected |= {("completion_tokens_total",): 5}

    def increases():
        after = metrics(thinker.url)
        return {key: after[key] - before[key] for key in expected}

    eventually(lambda: increases()["requests_total", route, "499"], "the hang-up is counted")
    assert increases() == expected


def test_openapi_has_their_bodies(thinker):
    document = thinker.http.get("/openapi.json").json()
    for path in (RESPONSES, MESSAGES, COUNT_TOKENS):
        reference = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
        assert "tools" in document["components"]["schemas"][reference.rpartition("/")[2]]["properties"]


@pytest.mark.wide
def test_a_stream_outlives_its_worker_and_a_new_one_meanwhile_gets_a_503(long_model):
    port = free_port()
    bodies = {
        path: body_for(path, max_tokens=60_000, stream=True, seed=1, ignore_eos=True) for path in (RESPONSES, MESSAGES)
    }
    with ExitStack() as stack:

        def start_worker():
            options = [f"--port={port}", "--dtype=float32", "--kv-cache-size=128MiB", "--threads=1"]
            worker = stack.enter_context(Forked("generation", long_model, *options))
            eventually(lambda: service.http.get("/health").is_success, "the worker is ready")
            return worker

        def open_stream(path):
            return stack.enter_context(service.http.stream("POST", path, json=bodies[path])).iter_lines()

        options = ["--port=0", f"--generation-url=http://127.0.0.1:{port}", "--sse-keep-alive=0.05"]
        router = stack.enter_context(Forked("router", long_model, *options, "--worker-timeout=240"))
        service = Service(router.wait_for(r"listening at (\S+)")[1])
        worker = start_worker()
        streams = {path: open_stream(path) for path in bodies}
        texts = {path: [next(texts_in(lines))] for path, lines in streams.items()}

        worker.kill()
        eventually(lambda: not service.http.get("/health").is_success, "the worker is missed")
        most_pieces_so_far = int(metrics(service.url)["completion_tokens_total",])
        for path, body in bodies.items():
            refused = service.post(path, **body)
            assert refusal_in(refused, path, 503) and refused.headers["Retry-After"]

        start_worker()
        for path, lines in streams.items():
            texts[path] += islice(texts_in(lines), most_pieces_so_far + 5)
            assert texts[path] == list(islice(texts_in(open_stream(path)), most_pieces_so_far + 6))
        assert metrics(service.url)["failovers_total",] == 2
