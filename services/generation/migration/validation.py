"""Why a source must refuse a StreamRequest for one of its decoding streams."""

from transom.proto.transfer import StreamRequest
from transom.services.engine.engine import Engine
from transom.services.engine.transfers.validation import hash_fault, position_fault, shape_fault
from transom.services.generation.stream import Stream
from transom.services.kvcache.keys import prompt_keys


def tokens_with_kv(request: StreamRequest) -> int:
    """A stream's newest token has not been run."""
    return (request.handover_length or request.known_length) - 1


def request_fault(engine: Engine, request: StreamRequest, stream: Stream) -> str | None:
    return (
        _path_fault(engine, request, stream)
        or shape_fault(engine, request)
        or _timing_fault(engine, request, stream)
        or position_fault(engine, request, tokens_with_kv(request))
        or _key_fault(engine, request, stream)
    )


def _path_fault(engine: Engine, request: StreamRequest, stream: Stream) -> str | None:
    info = engine.info
    if request.scope != stream.kv_path.scope(info.model):
        return "the two workers differ in config, weights or dtype"
    if not request.kv_cache_dtype == request.link_dtype == info.kv_cache_dtype:
        return f"a stream's KV moves only as it is, in {info.kv_cache_dtype}"
    if request.has_draft and stream.kv_path.lacks_draft:
        return "the stream does not have its drafter's KV"
    return None


def _timing_fault(engine: Engine, request: StreamRequest, stream: Stream) -> str | None:
    sequence = stream.sequence
    if request.known_length > len(sequence.tokens):
        return "the stream does not have that many tokens"
    shortest = engine.scheduler.shortest_stop(sequence)
    if max(shortest, request.handover_length) >= sequence.final_length:
        return "the stream is about to end"
    if request.handover_length:
        return "the stream has passed the length for its handover" if request.handover_length < shortest else None

    for group in engine.layout.groups:
        wanted = request.windows.get(group.label)
        if wanted and wanted.positions and not group.spec.keeps_all:
            return f"blocks of the group {group.label} move only in the handover"
    return None


def _key_fault(engine: Engine, request: StreamRequest, stream: Stream) -> str | None:
    """The keys cover the salt, the adapter and the images, so the target must have the very same request."""
    keys = stream.sequence.keys
    if engine.info.drafter is not None or request.tokens_per_block != keys.tokens_per_block:
        keys = prompt_keys(stream.prompt, request.scope, request.tokens_per_block)
    if keys.prefix_key(request.known_length) != request.known_key:
        return "the stream is of another request"
    return hash_fault(request, keys, tokens_with_kv(request), request.known_length)
