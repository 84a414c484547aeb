"""Why a context worker must refuse a RequestInfo. Nothing that a peer claims is taken on trust."""

from transom.proto.precision import KvPath, is_exact, link_dtype
from transom.proto.prompt import Prompt
from transom.proto.tokens import token_buffer, token_outside
from transom.proto.transfer import MOST_SLICES, RequestInfo
from transom.services.engine.engine import Engine
from transom.services.engine.tiles import tiles_fault
from transom.services.engine.transfers import (
    geometries_on_link,
    groups_on_link,
    page_bytes_on_link,
    sharding_fault,
    sharding_of,
)
from transom.services.kvcache.keys import Keys
from transom.transceiver.plan import Plan


def request_fault(engine: Engine, request: RequestInfo, prompt: Prompt) -> str | None:
    """What makes the request unfit for this worker's model, layout or limits, if anything does."""
    path = KvPath(engine.info.kv_cache_dtype, request.link_dtype, request.kv_cache_dtype)
    path_fault = _path_fault(path)
    if path_fault:
        return path_fault
    # This also shows that the receiver will keep the KV under the keys of the path that it really takes.
    if request.scope != path.scope(engine.info.model):
        return "the two workers differ in config, weights or dtype"
    drafter = engine.info.drafter
    if request.has_draft and (drafter is None or request.drafter != drafter.identity):
        return "the KV of a drafter is asked for that this worker does not have"

    if prompt.adapter and prompt.adapter not in engine.adapters:
        return "this worker does not have the request's adapter"

    fault = sharding_fault(engine, request, request.has_draft)
    if fault:
        return fault
    announcement = engine.sharding.announcement
    if request.sender_sharding != announcement:
        return f"the request is not made for this worker's sharding, which is {announcement or 'by heads alone'}"
    geometries = geometries_on_link(engine, path.link, request.has_draft)
    page_bytes = page_bytes_on_link(geometries, engine.sharding, sharding_of(request))
    if request.page_bytes != page_bytes:
        return f"page_bytes is {request.page_bytes}, not {page_bytes}"
    labels = [group.label for group in groups_on_link(engine, request.has_draft)]
    if sorted(request.windows) != sorted(labels):
        return f"the windows are not {' and '.join(labels)}"

    length = len(prompt.tokens) + 1  # with the last token, which the receiver runs
    if length > engine.info.max_model_len:
        return f"the prompt has {length} tokens, and this worker's limit is {engine.info.max_model_len}"
    unknown_token = token_outside(token_buffer(request.tokens), engine.config.vocab_size)
    if unknown_token is not None:
        return f"token id {unknown_token} is outside the vocabulary"
    if not any(wanted.positions for wanted in request.windows.values()):
        return "no block is asked for"
    return _position_fault(engine, request, len(prompt.tokens)) or tiles_fault(prompt, engine.config.images)


def _position_fault(engine: Engine, request: RequestInfo, tokens: int) -> str | None:
    """A block that cannot be rewound exists only for the whole prompt, though an earlier one's hash would match."""
    for group in groups_on_link(engine, request.has_draft):
        if group.spec.can_rewind:
            continue
        existing = group.spec.all_blocks(tokens, request.tokens_per_block)
        for position in request.windows[group.label].positions:
            if position not in existing:
                return f"the {group.label} is asked for as block {position}, which is not the prompt's last"
    return None


def _path_fault(path: KvPath) -> str | None:
    required = link_dtype(path.sender, path.receiver)
    if is_exact(required) or path.link == required:
        return None
    return (
        f"from a kv_cache_dtype of {path.sender} to one of {path.receiver}, KV travels as {required}, not {path.link}"
    )


def hash_fault(request: RequestInfo, keys: Keys) -> str | None:
    """The first wanted block whose hash is not that of the tokens. `keys` has the receiver's scope and block size."""
    block_size = keys.tokens_per_block
    length = len(keys.tokens)
    keys.block_keys(0, length // block_size)  # Hashing them in one go is quicker than one by one.
    for label, wanted in request.windows.items():
        for position, claimed_key in zip(wanted.positions, wanted.hashes, strict=True):
            start = position * block_size
            if start >= length or keys.prefix_key(min(length, start + block_size)) != claimed_key:
                return f"the hash of block {position} in window {label} does not match the tokens"
    return None


def plan_fault(plan: Plan) -> str | None:
    if not plan.slice_count:
        return "no block that is asked for has a finished entry"
    if plan.slice_count > MOST_SLICES:
        return f"the transfer has {plan.slice_count} slices, and the limit is {MOST_SLICES}; raise --tokens-per-block"
    return None
