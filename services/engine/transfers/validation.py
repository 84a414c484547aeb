"""Why a sender must refuse a request for KV, of whatever kind. Nothing that a peer claims is taken on trust."""

from transom.proto.transfer import MOST_SLICES, KvRequest
from transom.services.engine.engine import Engine
from transom.services.engine.transfers.shapes import (
    geometries_on_link,
    groups_on_link,
    page_bytes_on_link,
    sharding_fault,
    sharding_of,
)
from transom.services.kvcache.keys import Keys
from transom.transceiver.plan import Plan


def shape_fault(engine: Engine, request: KvRequest) -> str | None:
    """What makes the request unfit for this worker's groups or layout. Ask this before the other checks."""
    drafter = engine.info.drafter
    if request.has_draft and (drafter is None or request.drafter != drafter.identity):
        return "the KV of a drafter is asked for that this worker does not have"
    fault = sharding_fault(engine, request, request.has_draft)
    if fault:
        return fault
    announcement = engine.sharding.announcement
    if request.sender_sharding != announcement:
        return f"the request is not made for this worker's sharding, which is {announcement or 'by heads alone'}"
    geometries = geometries_on_link(engine, request.link_dtype, request.has_draft)
    page_bytes = page_bytes_on_link(geometries, engine.sharding, sharding_of(request))
    if request.page_bytes != page_bytes:
        return f"page_bytes is {request.page_bytes}, not {page_bytes}"
    labels = [group.label for group in groups_on_link(engine, request.has_draft)]
    if sorted(request.windows) != sorted(labels):
        return f"the windows are not {' and '.join(labels)}"
    return None


def position_fault(engine: Engine, request: KvRequest, tokens: int) -> str | None:
    """A block that cannot be rewound exists only for all `tokens`, though an earlier one's hash would match."""
    for group in groups_on_link(engine, request.has_draft):
        if group.spec.can_rewind:
            continue
        existing = group.spec.all_blocks(tokens, request.tokens_per_block)
        for position in request.windows[group.label].positions:
            if position not in existing:
                return f"the {group.label} is asked for as block {position}, which is not the prompt's last"
    return None


def hash_fault(request: KvRequest, keys: Keys, tokens: int, hashed_tokens: int | None = None) -> str | None:
    """The first wanted block that is not one of a sequence of `tokens`, or whose hash is not that of the `keys`.

    Those have the receiver's scope and block size. `hashed_tokens` is how many the receiver knows, if not all.
    """
    block_size = keys.tokens_per_block
    if hashed_tokens is None:
        hashed_tokens = tokens
    keys.block_keys(0, hashed_tokens // block_size)  # Hashing them in one go is quicker than one by one.
    for label, wanted in request.windows.items():
        for position, claimed_key in zip(wanted.positions, wanted.hashes, strict=True):
            start = position * block_size
            if start >= tokens or keys.prefix_key(min(hashed_tokens, start + block_size)) != claimed_key:
                return f"the hash of block {position} in window {label} does not match the tokens"
    return None


def plan_fault(plan: Plan) -> str | None:
    if not plan.slice_count:
        return "no block that is asked for has a finished entry"
    if plan.slice_count > MOST_SLICES:
        return f"the transfer has {plan.slice_count} slices, and the limit is {MOST_SLICES}; raise --tokens-per-block"
    return None
