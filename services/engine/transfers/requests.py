"""Writes the part that all requests for KV have in common: which blocks are wanted, and in what shape."""

from transom.proto.capabilities import Capability
from transom.proto.precision import KvPath
from transom.proto.prompt import Prompt
from transom.proto.transfer import PACKED_MESSAGE_BYTES, KvRequest, WantedBlocks
from transom.proto.workers import WorkerInfo, both_can
from transom.services.engine.engine import Engine
from transom.services.engine.transfers.shapes import geometries_on_link, groups_on_link, page_bytes_on_link, sharding_of
from transom.services.kvcache.keys import Keys, prompt_keys


def keys_on_link(engine: Engine, prompt: Prompt, path: KvPath, own_keys: Keys) -> Keys:
    """Those that a worker without a drafter has, so that any peer can check them."""
    info = engine.info
    if info.drafter is None:
        return own_keys
    return prompt_keys(prompt, path.scope(info.model), info.tokens_per_block)


def kv_request(
    engine: Engine, sender: WorkerInfo, path: KvPath, wanted: list[list[int]], keys: Keys, tokens: int, request_id: str
) -> KvRequest:
    """`wanted` has the positions of blocks, for each group that travels. No hash covers more than `tokens` tokens."""
    block_size = engine.layout.tokens_per_block
    drafter = None if path.lacks_draft else engine.info.drafter
    windows = {}
    for group, positions in zip(groups_on_link(engine, drafter is not None), wanted, strict=True):
        block_ends = [min((position + 1) * block_size, tokens) for position in positions]
        hashes = tuple(map(keys.prefix_key, block_ends))
        windows[group.label] = WantedBlocks(positions=tuple(positions), hashes=hashes)
    geometries = geometries_on_link(engine, path.link, drafter is not None)
    can_pack = both_can(engine.info, sender, Capability.PACKED_TRANSFER)
    return KvRequest(
        scope=path.scope(engine.info.model),
        request_id=request_id,
        tokens_per_block=block_size,
        page_bytes=page_bytes_on_link(geometries, sharding_of(sender), engine.sharding),
        other_ranks=engine.info.other_ranks,
        sharding=engine.sharding.announcement,
        sender_sharding=sender.sharding,
        windows=windows,
        message_bytes=PACKED_MESSAGE_BYTES if can_pack else 0,
        kv_cache_dtype=path.receiver,
        link_dtype=path.link,
        drafter="" if drafter is None else drafter.identity,
    )
