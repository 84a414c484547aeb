"""Cases for the router's routes. Each function yields its input, and then checks what that brings about."""

import json
from urllib.parse import quote

from fuzzing.bodies import JSON_SCALARS, WELL_FORMED, random_body
from fuzzing.mutations import TEXTS, mutated, odd_size

GET_PATHS = ["/", "/health", "/live", "/metrics", "/cluster_info", "/openapi.json", "/v1/models", "/v1/models/"]
FLEET_ROUTES = [
    ("POST", "/workers"),
    ("DELETE", "/workers"),
    ("POST", "/workers/role"),
    ("POST", "/reset_prefix_cache"),
]
LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "message_stop", "error")
MOST_ERROR_BYTES = 16 << 10


def post_to_router(rng, service):
    [path] = rng.choices(list(WELL_FORMED), weights=[4, 4, 4, 4, 1, 1, 1])
    data = random_body(rng, path)
    hangs_up = rng.random() < 0.05
    yield path, data
    with service.http.stream("POST", path, content=data) as response:
        if hangs_up and response.is_success:
            return
        response.read()
    if not response.is_success:
        _check_refusal(response)
    elif response.headers["content-type"].startswith("text/event-stream"):
        check_events = _check_chunks if path.endswith("completions") else _check_named_events
        check_events([event for event in response.text.split("\n\n") if event and not event.startswith(":")])
    else:
        _strict_json(response.text)


def change_adapters(rng, service):
    """A load or an unload, and then a request for that name, which must find it exactly if it is listed."""
    name = rng.choice(["a", "b", *TEXTS])
    path, body = rng.choice(
        [
            ("/v1/load_lora_adapter", {"lora_name": name, "lora_path": service.adapter, "load_inplace": True}),
            ("/v1/unload_lora_adapter", {"lora_name": name}),
        ]
    )
    data = json.dumps(mutated(rng, body, JSON_SCALARS) if rng.random() < 0.5 else body)
    yield path, data
    response = service.http.post(path, content=data)
    if not response.is_success:
        _check_refusal(response)
    listed = [model["id"] for model in service.http.get("/v1/models").json()["data"]]
    answer = service.http.post("/v1/completions", content=json.dumps({"model": name, "prompt": "a", "max_tokens": 1}))
    assert answer.is_success == (name in listed or not name), answer.text


def change_workers(rng, service):
    """An order about the context worker, which is then put back. The router connects to a URL, so its host stays."""
    url = service.worker_urls["context"]
    tail = rng.choice(["", "", "/" + rng.choice(TEXTS) * min(odd_size(rng), 3000)])
    method, path = rng.choice(FLEET_ROUTES)
    fields = {} if method == "DELETE" else {"role": rng.choice(["context", "generation"])}
    data = json.dumps((mutated(rng, fields, JSON_SCALARS) if rng.random() < 0.5 else fields) | {"url": url + tail})
    query = rng.choice([{}, {}, {"url": url + tail[:3000]}, {"reset_external": rng.choice(TEXTS)}])
    yield method, path, query, data
    response = service.http.request(method, path, params=query, content=data)
    if not response.is_success:
        _check_refusal(response)
        return
    listed = {worker["url"] for worker in service.workers()}
    for stray in listed.difference(service.worker_urls.values()):
        service.http.delete("/workers", params={"url": stray}).raise_for_status()
    if url not in listed:
        service.post("/workers", url=url).raise_for_status()
    service.post("/workers/role", url=url, role="context").raise_for_status()
    assert {worker["role"]: worker["url"] for worker in service.workers() if worker["ready"]} == service.worker_urls


def odd_path_to_router(rng, service):
    method = rng.choice(["GET", "GET", "POST", "PUT", "DELETE", "OPTIONS"])
    tail = quote(rng.choice(TEXTS) * min(odd_size(rng), 1000), safe="")
    path = rng.choice([*GET_PATHS, *WELL_FORMED]) + rng.choice(["", tail, f"?{tail}"])
    headers = {"X-Request-Id": tail}
    yield method, path, headers
    response = service.http.request(method, path, headers=headers)
    if response.is_error:
        _check_refusal(response)


def _check_refusal(response):
    assert response.is_client_error, f"{response.status_code}: {response.text}"
    assert len(response.content) <= MOST_ERROR_BYTES, f"the error has {len(response.content)} bytes"
    assert _strict_json(response.text)["error"]["message"]


def _check_chunks(chunks):
    *events, last = chunks
    assert last == "data: [DONE]", f"the stream ends in {last}"
    for event in events:
        error = _strict_json(event.removeprefix("data: ")).get("error")
        assert error is None or error["type"] != "server_error", error


def _check_named_events(events):
    for event in events:
        name, data = event.split("\n")
        fields = _strict_json(data.removeprefix("data: "))
        assert name == f"event: {fields['type']}", event
        assert "error" not in fields or fields["error"]["type"] == "invalid_request_error", event
    assert fields["type"] in LAST_EVENTS, f"the stream ends in {event}"


def _strict_json(text):
    def refuse(constant):
        raise AssertionError(f"the reply has {constant}, which is not JSON")

    return json.loads(text, parse_constant=refuse)
