"""Why a context worker must refuse a RequestInfo. Nothing that a peer claims is taken on trust."""

from transom.proto.precision import KvPath, is_exact, link_dtype
from transom.proto.prompt import Prompt
from transom.proto.tokens import token_buffer, token_outside
from transom.proto.transfer import RequestInfo
from transom.services.engine.engine import Engine
from transom.services.engine.tiles import tiles_fault
from transom.services.engine.transfers.validation import position_fault, shape_fault


def request_fault(engine: Engine, request: RequestInfo, prompt: Prompt) -> str | None:
    """What makes the request unfit for this worker's model, layout or limits, if anything does."""
    path = KvPath(engine.info.kv_cache_dtype, request.link_dtype, request.kv_cache_dtype)
    path_fault = _path_fault(path)
    if path_fault:
        return path_fault
    # This also shows that the receiver will keep the KV under the keys of the path that it really takes.
    if request.scope != path.scope(engine.info.model):
        return "the two workers differ in config, weights or dtype"
    if prompt.adapter and prompt.adapter not in engine.adapters:
        return "this worker does not have the request's adapter"
    fault = shape_fault(engine, request)
    if fault:
        return fault

    length = len(prompt.tokens) + 1  # with the last token, which the receiver runs
    if length > engine.info.max_model_len:
        return f"the prompt has {length} tokens, and this worker's limit is {engine.info.max_model_len}"
    unknown_token = token_outside(token_buffer(request.tokens), engine.config.vocab_size)
    if unknown_token is not None:
        return f"token id {unknown_token} is outside the vocabulary"
    if not any(wanted.positions for wanted in request.windows.values()):
        return "no block is asked for"
    return position_fault(engine, request, len(prompt.tokens)) or tiles_fault(prompt, engine.config.images)


def _path_fault(path: KvPath) -> str | None:
    required = link_dtype(path.sender, path.receiver)
    if is_exact(required) or path.link == required:
        return None
    return (
        f"from a kv_cache_dtype of {path.sender} to one of {path.receiver}, KV travels as {required}, not {path.link}"
    )
