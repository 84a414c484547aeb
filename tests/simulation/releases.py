"""Workers of an earlier release: they run today's code, but list less, and fail on what they could not have read."""

from transom.proto.capabilities import Capability

_CAPABILITIES = {
    Capability.PREFILL,
    Capability.GENERATE,
    Capability.CHANNEL,
    Capability.PAGED_TRANSFER,
    Capability.PACKED_TRANSFER,
    Capability.NARROW_TRANSFER,
    Capability.SHARDED_TRANSFER,
    Capability.IMAGES,
    Capability.ADAPTERS,
}
_SHARED_FIELDS = "salt request_id priority parent_id tiles adapter"
_FIELDS = {
    "GenerateRequest": f"""{_SHARED_FIELDS} prompt generated max_tokens sampling grammar is_grammar_optional
        score_prompt remote_prefill max_local_prefill max_local_turn contexts is_open_ended reports_lost_context
        trial_tokens""",
    "RequestInfo": f"""{_SHARED_FIELDS} tokens scope tokens_per_block page_bytes other_ranks sharding
        sender_sharding windows message_bytes kv_cache_dtype link_dtype drafter""",
    "Commit": "reused_tokens queue_seconds prefill_seconds",
    "Refuse": "reason",
    "Heartbeat": "is_reply",
    "Cancel": "",
    "Aborted": "posted reason",
}
_READABLE = {name: set(fields.split()) for name, fields in _FIELDS.items()}


def as_earlier_release(info):
    return info.model_copy(update={"capabilities": tuple(each for each in info.capabilities if each in _CAPABILITIES)})


def as_read_by_earlier_release(request):
    """It skips the fields that it does not know."""
    return type(request)(**{name: value for name, value in request if name in _READABLE["GenerateRequest"]})


def check_readable(message):
    name = type(message).__name__
    assert name in _READABLE, f"a worker of an earlier release was sent a {name}"
    unknown = message.model_dump(exclude=_READABLE[name])
    assert not unknown, f"a worker of an earlier release was sent a {name} with {', '.join(unknown)}"
