"""What both ends of a transfer work out: the shapes on the link, slices in the pool, and an event's transfers."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from transom.proto.capabilities import Capability
from transom.proto.transfer import NO_PAGE_BYTES, KvRequest
from transom.proto.workers import WorkerInfo
from transom.services.engine.engine import Engine
from transom.services.kvcache.block_table import BlockTable
from transom.services.kvcache.groups import Group
from transom.transceiver.link import LinkEvent, PeerLost, Route
from transom.transceiver.parts import Geometry, LinkFormat
from transom.transceiver.plan import Plan, Side
from transom.transceiver.sharding import Sharding, are_plain
from transom.transceiver.spans import Span

Transfer = TypeVar("Transfer")

TRANSFER_CAPABILITIES = (
    Capability.PAGED_TRANSFER,
    Capability.PACKED_TRANSFER,
    Capability.NARROW_TRANSFER,
    Capability.SHARDED_TRANSFER,
)


def groups_on_link(engine: Engine, has_draft: bool) -> tuple[Group, ...]:
    """The groups that travel: the target's, and after them a drafter's if both sides have it."""
    return engine.layout.groups if has_draft else engine.layout.target_groups


def sharding_of(peer: WorkerInfo | KvRequest) -> Sharding:
    """How a peer says that it holds its cache. Ask `sharding_fault` first."""
    return Sharding.announced(peer.sharding, 1 + len(peer.other_ranks), peer.tokens_per_block)


def sharding_fault(engine: Engine, peer: WorkerInfo | KvRequest, has_draft: bool) -> str | None:
    """Why no worker of this model can hold its cache as the peer says that it does, if none can."""
    try:
        sharding = sharding_of(peer)
    except ValueError as error:
        return str(error)
    layout = engine.layout
    draft_caches = sum(group.caches for group in layout.groups if group.spec.is_draft)
    heads = (group.spec.heads for group in groups_on_link(engine, has_draft))
    return sharding.fault(heads, len(layout.slots) - draft_caches)


def page_bytes_on_link(geometries: Sequence[Geometry], sender: Sharding, receiver: Sharding) -> int:
    """The largest slice that one of the receiver's ranks can take. Where all KV has one shape, that is a page."""
    if not are_plain(sender, receiver):
        return NO_PAGE_BYTES
    return max(
        geometry.slice_bytes(
            part, receiver.heads_per_rank(geometry.spec.heads), geometry.spec.rows_per_block(receiver.tokens_per_block)
        )
        for geometry in geometries
        for part in geometry.parts
    )


def geometries_on_link(engine: Engine, link_dtype: str, has_draft: bool) -> list[Geometry]:
    """The blocks of each group that travels, as they do in `link_dtype`."""
    geometries = engine.layout.geometries[: len(groups_on_link(engine, has_draft))]
    if link_dtype == engine.info.kv_cache_dtype:
        return geometries
    return [
        geometry._replace(link_format=LinkFormat(link_dtype, row_bytes[link_dtype])) if row_bytes else geometry
        for geometry, row_bytes in zip(geometries, engine.config.narrow_row_bytes, strict=False)
    ]


def spans_in(
    table: BlockTable, plan: Plan, side: Side, group: int, stretches: range, stage: int | None = None
) -> list[Span]:
    """This worker's end of some of a group's stretches, or of what one sending stage has of them.

    The table must have their blocks.
    """
    pages = table.pages_at(plan.positions(side, group, stretches))
    return plan.spans(side, group, stretches, pages, stage)


def concerned_by(event: LinkEvent, transfers: Mapping[Route, Transfer]) -> list[Transfer]:
    if isinstance(event, PeerLost):
        return [transfer for route, transfer in transfers.items() if route.peer == event.peer]
    return [transfers[event.route]] if event.route in transfers else []
