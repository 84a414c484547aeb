"""Lists the routes of running servers, the fields that they take, and the keys of the JSON that users get."""

import json
import re

from compat.fleets import complete, post

# Workers publish no OpenAPI document, and the router's leaves some routes out.
UNLISTED_ROUTES = [
    *("GET /", "GET /openapi.json", "GET /health", "GET /live", "GET /metrics"),
    *("GET /info", "GET /cache_events", "POST /generate"),
]
# The schemas do not show the fields that are accepted and change nothing.
IDLE_FIELDS = {
    **dict.fromkeys(["user", "safety_identifier", "request_id", "prompt_cache_key"], "a"),
    "metadata": {"a": "b"},
    "store": True,
    "service_tier": "auto",
    "prompt_cache_retention": "24h",
    "prediction": {"type": "content", "content": "a"},
    "parallel_tool_calls": False,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "tools": [],
    "functions": [],
    "tool_choice": "none",
    "modalities": ["text"],
    "priority": 0,
    "length_penalty": 1,
    "use_beam_search": False,
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
}
MESSAGES = [{"role": "user", "content": "Hello"}]
INPUTS = {"/v1/completions": {"prompt": "Hello"}, "/v1/chat/completions": {"messages": MESSAGES}}


def list_routes(servers):
    router = servers.own_router()
    document = router.get("/openapi.json").json()
    operations = {
        f"{method.upper()} {path}": operation
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }
    # A path parameter's name means nothing to a client.
    listed = [re.sub(r"\{.*?\}", "NAME", route) for route in operations]
    return {
        "routes": {
            "router": sorted({*listed, *_answering(router)}),
            **{role: _answering(servers.worker(role)) for role in ("context", "generation")},
        },
        "request fields": {
            route: _fields(operation["requestBody"]["content"]["application/json"]["schema"], document)
            for route, operation in operations.items()
            if "application/json" in operation.get("requestBody", {}).get("content", {})
        },
        "idle fields": {route: _idle_fields(router, route) for route in INPUTS},
        "reply keys": {
            name: key_paths(reply) for name, reply in _replies(router, servers.worker("generation")).items()
        },
    }


def key_paths(value):
    """Such as `workers[].ready: bool`. A null shows only that its key exists."""
    return sorted(set(_key_paths(value, "")))


def _key_paths(value, path):
    if isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{key}" if path else key
            if item is None or isinstance(item, dict | list):
                yield inner
            yield from _key_paths(item, inner)
    elif isinstance(value, list):
        for item in value:
            yield from _key_paths(item, f"{path}[]")
    elif value is not None:
        yield f"{path}: {type(value).__name__}"


def _answering(server):
    return [route for route in UNLISTED_ROUTES if server.request(*route.split()).status_code not in (404, 405)]


def _fields(schema, document):
    """What a JSON schema accepts, with references followed and alternatives merged."""
    description = {"default": schema["default"]} if schema.get("default") is not None else {}
    for alternative in _alternatives(schema, document):
        values = alternative.get("enum", [alternative["const"]] if "const" in alternative else [])
        accepted = [json.dumps(value) for value in values] or [alternative.get("type", "anything")]
        description.setdefault("takes", []).extend(accepted)
        if "properties" in alternative:
            description["required"] = alternative.get("required", [])
        for name, field in alternative.get("properties", {}).items():
            description[f".{name}"] = _fields(field, document)
    items = [each["items"] for each in _alternatives(schema, document) if "items" in each]
    if items:
        description["[]"] = _fields({"anyOf": items}, document)
    return description


def _alternatives(schema, document):
    if "$ref" in schema:
        return _alternatives(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]], document)
    options = schema.get("anyOf") or schema.get("oneOf")
    return [each for option in options for each in _alternatives(option, document)] if options else [schema]


def _idle_fields(router, route):
    body = INPUTS[route] | {"max_tokens": 1}
    return [name for name, value in IDLE_FIELDS.items() if router.post(route, json=body | {name: value}).is_success]


def _replies(router, worker):
    short = {"max_tokens": 3, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    chat = short | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 1}
    completion = complete(router, "Hello")
    for choice in completion["choices"]:
        # Its keys are the tokens' texts.
        choice["logprobs"]["top_logprobs"].clear()
    return {
        "POST /v1/completions": completion,
        "POST /v1/completions, streamed": _events(router, "/v1/completions", short | {"prompt": "Hello"}),
        "POST /v1/chat/completions": post(router, "/v1/chat/completions", **chat),
        "POST /v1/chat/completions, streamed": _events(router, "/v1/chat/completions", chat),
        "POST /tokenize": post(router, "/tokenize", prompt="Hello", return_token_strs=True),
        "POST /detokenize": post(router, "/detokenize", tokens=[1, 2]),
        "an error": router.post("/v1/completions", json={"prompt": "Hello", "n": 0}).json(),
        "GET /v1/models": router.get("/v1/models").json(),
        "GET /health": router.get("/health").json(),
        "GET /live": router.get("/live").json(),
        "GET /cluster_info": _without_transports(router.get("/cluster_info").json()),
        "GET /cache_events": worker.get("/cache_events").json(),
    }


def _without_transports(cluster):
    """Whether the list is empty yet depends on when the router last asked its workers."""
    for worker in cluster["workers"]:
        worker.get("transports", []).clear()
    return cluster


def _events(router, route, body):
    response = router.post(route, json=body | {"stream": True, "stream_options": {"include_usage": True}})
    return [json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line.startswith("data: {")]


def list_plan_keys(tree, model):
    return {"plan --json": key_paths(json.loads(tree.python("-m", "transom", "plan", model, "--json")))}
