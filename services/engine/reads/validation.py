"""Why a holder must refuse a PrefixRequest, whatever it has cached. Nothing that a peer claims is taken on trust."""

from itertools import pairwise

from transom.proto.precision import KvPath
from transom.proto.prompt import Prompt
from transom.proto.tokens import token_outside
from transom.proto.transfer import PrefixRequest
from transom.services.engine.engine import Engine
from transom.services.engine.transfers.validation import position_fault, shape_fault


def request_fault(engine: Engine, request: PrefixRequest, prompt: Prompt) -> str | None:
    """`prompt` is the prefix, with the token after it."""
    info = engine.info
    if KvPath(info.kv_cache_dtype, request.link_dtype, request.kv_cache_dtype) != info.local_path:
        return f"a read converts nothing, and this worker's kv_cache_dtype is {info.kv_cache_dtype}"
    if request.scope != info.local_path.scope(info.model):
        return "the two workers differ in config, weights or dtype"
    fault = shape_fault(engine, request)
    if fault:
        return fault

    tokens = request.prefix_length
    if not 0 < tokens <= info.max_model_len:
        return f"the prefix has {tokens} tokens, and this worker keeps from 1 to {info.max_model_len}"
    unknown_token = token_outside(prompt.tokens, engine.config.vocab_size)
    if unknown_token is not None:
        return f"token id {unknown_token} is outside the vocabulary"
    if any(earlier.end > later.start for earlier, later in pairwise(prompt.tiles)):
        return "the tiles overlap, or are out of order"
    if prompt.tiles and prompt.tiles[-1].end > len(prompt.tokens):
        return "a tile ends beyond the tokens"
    return position_fault(engine, request, tokens)
