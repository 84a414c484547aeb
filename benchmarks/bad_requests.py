"""Requests that are made to hurt others, as the bytes that a client sends."""

import json
from typing import NamedTuple

from support import hostile_schemas
from support.hostile_schemas import as_response_format

COPIES = 10
# In SmolLM2's vocabulary, this is the first byte of a character of three.
BROKEN_TOKEN = 173


class BadRequest(NamedTuple):
    title: str
    copies: list[bytes]
    """Each is sent on a connection of its own, which then stays open until the server ends it."""
    bursts: int = 4


def post(body, declared_bytes=None):
    content = json.dumps({"prompt": "Hello"} | body, separators=(",", ":")).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nConnection: close\r\nContent-Length: {declared_bytes or len(content)}"
    return f"{head}\r\n\r\n".encode() + content


def with_schema(schema, **fields):
    return post(as_response_format(schema) | fields)


def bad_requests():
    """Yield one at a time, since some are large."""
    yield BadRequest("3,000 chained definitions", [with_schema(hostile_schemas.chained_definitions())] * COPIES)

    faulty_biases = dict.fromkeys((f"x{number}" for number in range(1_100_000)), "")
    yield BadRequest("1.1 million faulty biases", [post({"logit_bias": faulty_biases})] * COPIES)

    schemas = [hostile_schemas.optional_properties(label=f"p{copy}_") for copy in range(COPIES)]
    yield BadRequest("10,000 optional properties", list(map(with_schema, schemas)), bursts=2)

    schemas = [hostile_schemas.doubling_definitions(label=f"p{copy}_") for copy in range(COPIES)]
    yield BadRequest("a schema that needs gigabytes", list(map(with_schema, schemas)), bursts=2)

    yield BadRequest("a 15 MB schema, n of 128", [with_schema(hostile_schemas.long_description(), n=128)] * COPIES)

    echo = {"prompt": [BROKEN_TOKEN] * 2000, "echo": True, "logprobs": 0, "max_tokens": 0}
    yield BadRequest("echo of 2,000 broken characters", [post(echo)] * COPIES, bursts=1)

    huge_reply = {"prompt": ["Hello"] * 64, "n": 128, "logprobs": 20, "max_tokens": 2000}
    yield BadRequest("a reply of gigabytes", [post(huge_reply)] * COPIES)

    whole = post({"prompt": "Hello " * 100})
    yield BadRequest("nothing, half a head, half a body", [b"", whole[:30], whole[:-300]] * COPIES, bursts=2)

    unfinished = post({"prompt": "x" * 15_000_000}, declared_bytes=15_100_000)
    yield BadRequest("100 unfinished bodies of 15 MB", [unfinished] * 100, bursts=2)
