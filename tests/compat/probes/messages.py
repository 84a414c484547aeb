"""Prints the bytes of a message of each kind: with every field set, and with the required fields alone."""

import json

import msgpack
from internals import MESSAGES, decode, encode, frame
from pydantic import BaseModel

STATUS = {
    "run": "5c1e",
    "next_event": 1,
    "is_draining": True,
    "requests": 2,
    "queued_tokens": 3,
    "remote_prefill_failures": 4,
    "token_seconds": 0.5,
    "decode_seconds": 1.5,
    "transfer_seconds": 2.5,
    "pool_bytes": 1 << 40,
    "active_bytes": 5,
    "cached_bytes": 6,
    "transferred_bytes": 7,
    "window_saved_bytes": 8,
    "sending_seconds": 3.5,
    "transports": ("cma", "tcp"),
}
INFO = {
    "role": "context",
    "address": b"\x00address",
    "max_model_len": 4096,
    "transfer_all_blocks": True,
    "model": {"dtype": "float32"},
    "transport": {"a setting": "1M"},
    "tokens_per_block": 8,
    "other_ranks": (b"rank 1",),
    "status": STATUS,
}
SAMPLING = {
    "seed": (1 << 64) - 1,
    "choice": 1,
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 40,
    "min_p": 0.05,
    "presence_penalty": -0.5,
    "frequency_penalty": 0.25,
    "repetition_penalty": 1.1,
    "logit_bias": ((5, -2.0),),
    "stop_tokens": (2, 3),
    "min_tokens": 4,
    "top_logprobs": 5,
}
TOKEN = {"id": 70_000, "logprob": -0.1, "top": ((70_000, -0.1), (3, -2.5)), "finish": "length", "reused_tokens": 9}
BODIES = {
    "RequestInfo": {
        "tokens": bytes(range(8)),
        "scope": b"scope",
        "salt": b"salt",
        "request_id": "request-1",
        "tokens_per_block": 4,
        "page_bytes": 64,
        "other_ranks": (b"rank 1",),
        "windows": {
            "10": {"positions": (1, 2), "hashes": (b"a", b"b")},
            "full": {"positions": (0,), "hashes": (b"c",)},
        },
    },
    "Commit": {"reused_tokens": 3, "queue_seconds": 0.25, "prefill_seconds": 1.5},
    "Refuse": {"reason": "a reason, é"},
    "Heartbeat": {"is_reply": True},
    "Cancel": {},
    "Aborted": {"posted": (1, 4), "reason": "a reason"},
    "WorkerInfo": INFO,
    "GenerateRequest": {
        "prompt": bytes(range(8)),
        "generated": bytes(4),
        "max_tokens": 16,
        "sampling": SAMPLING,
        "grammar": 'start: "a"',
        "score_prompt": True,
        "request_id": "request-2",
        "salt": b"salt",
        "remote_prefill": True,
        "max_local_prefill": 6,
        "contexts": (INFO,),
        "is_open_ended": True,
    },
    "Token": TOKEN,
    "PromptScores": {"tokens": (TOKEN | {"finish": "stop"},)},
    "Failure": {"reason": "a reason", "is_requests_fault": True},
    "KeepAlive": {},
}
STREAMED = ["Token", "PromptScores", "Failure", "KeepAlive"]


def assert_no_defaults(value):
    """A field at its default would look the same to a reader that ignores it."""
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            assert getattr(value, name) != field.default, f"give {type(value).__name__}.{name} a value in {__file__}"
            assert_no_defaults(getattr(value, name))
    elif isinstance(value, tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            assert_no_defaults(item)


def required_fields(value):
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {name: required_fields(getattr(value, name)) for name in fields if fields[name].is_required()}
    if isinstance(value, dict):
        return {key: required_fields(item) for key, item in value.items()}
    return list(map(required_fields, value)) if isinstance(value, tuple) else value


def forms(kind):
    message = kind.model_validate(BODIES[kind.__name__])
    assert_no_defaults(message)
    sparse = msgpack.packb(msgpack.unpackb(encode(message)) | {"body": required_fields(message)})
    found = {"full": encode(message), "sparse": sparse, "sparse with defaults": encode(decode(sparse, kind))}
    if kind.__name__ in STREAMED:
        found["framed"] = frame(message)
    return {name: data.hex() for name, data in found.items()}


print(json.dumps({kind.__name__: forms(kind) for kind in MESSAGES}))
