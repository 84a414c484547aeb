"""Writes the message that asks a context worker for a stream's missing blocks."""

from transom.proto.capabilities import Capability
from transom.proto.transfer import PACKED_MESSAGE_BYTES, RequestInfo, WantedBlocks
from transom.proto.workers import WorkerInfo, both_can
from transom.services.engine.engine import Engine
from transom.services.engine.transfers import geometries_on_link, groups_on_link, page_bytes_on_link, sharding_of
from transom.services.generation.stream import Stream
from transom.services.kvcache.keys import Keys, prompt_keys
from transom.transceiver.parts import Geometry


def geometries_for(engine: Engine, stream: Stream) -> list[Geometry]:
    """Of the groups that travel on the stream's path."""
    return geometries_on_link(engine, stream.kv_path.link, not stream.kv_path.lacks_draft)


def request_info(engine: Engine, stream: Stream, wanted: list[list[int]], context: WorkerInfo) -> RequestInfo:
    """`wanted` has the positions of blocks, for each group that travels."""
    layout = engine.layout
    tokens = len(stream.prompt.tokens) - 1
    drafter = None if stream.kv_path.lacks_draft else engine.info.drafter
    keys = _keys_on_link(engine, stream)
    windows = {}
    for group, positions in zip(groups_on_link(engine, drafter is not None), wanted, strict=True):
        block_ends = [min((position + 1) * layout.tokens_per_block, tokens) for position in positions]
        hashes = tuple(map(keys.prefix_key, block_ends))
        windows[group.label] = WantedBlocks(positions=tuple(positions), hashes=hashes)
    can_pack = both_can(engine.info, context, Capability.PACKED_TRANSFER)
    return RequestInfo(
        tokens=stream.prompt.tokens.tobytes(),
        salt=stream.prompt.salt,
        scope=stream.kv_path.scope(engine.info.model),
        request_id=stream.request.request_id,
        tokens_per_block=layout.tokens_per_block,
        page_bytes=page_bytes_on_link(geometries_for(engine, stream), sharding_of(context), engine.sharding),
        other_ranks=engine.info.other_ranks,
        sharding=engine.sharding.announcement,
        sender_sharding=context.sharding,
        windows=windows,
        message_bytes=PACKED_MESSAGE_BYTES if can_pack else 0,
        priority=stream.sequence.priority,
        parent_id=stream.request.parent_id,
        kv_cache_dtype=stream.kv_path.receiver,
        link_dtype=stream.kv_path.link,
        drafter="" if drafter is None else drafter.identity,
        tiles=stream.prompt.tiles,
        adapter=stream.prompt.adapter,
    )


def _keys_on_link(engine: Engine, stream: Stream) -> Keys:
    """Those that a worker without a drafter has, so that any context worker can check them."""
    info = engine.info
    if info.drafter is None:
        return stream.sequence.keys
    return prompt_keys(stream.prompt, stream.kv_path.scope(info.model), info.tokens_per_block)
