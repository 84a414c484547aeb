"""What sending and receiving roles have in common: finding slices in the pool, and the transfers of a link event."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from transom.services.kvcache.block_table import BlockTable
from transom.services.kvcache.layout import Layout
from transom.transceiver.link import LinkEvent, PeerLost, Route
from transom.transceiver.plan import PageGeometry, Plan, Side
from transom.transceiver.slices import Sharding
from transom.transceiver.spans import Span

Transfer = TypeVar("Transfer")


def plan_of(layout: Layout, sender: Sharding, receiver: Sharding, wanted: Sequence[Sequence[int]], tokens: int) -> Plan:
    """Cut the `wanted` blocks of each group into slices. Both sides compute this, and get the same plan."""
    _, layers, sides, _, _ = layout.page_shape
    rows_per_head = layers * sides
    pages_per_block = [group.pages_per_block for group in layout.groups]
    geometry = PageGeometry(pages_per_block, rows_per_head, layout.head_token_bytes // rows_per_head)
    return Plan(geometry, sender, receiver, wanted, tokens)


def spans_in(table: BlockTable, plan: Plan, side: Side, group: int, stretches: range) -> list[Span]:
    """This worker's end of one or more of a group's stretches. The table must have their blocks."""
    pages_by_block = np.array(table.pages, np.int64).reshape(len(table.blocks), -1)
    positions = plan.positions(side, group, stretches)
    return plan.spans(side, group, stretches, pages_by_block[positions - table.first])


def concerned_by(event: LinkEvent, transfers: Mapping[Route, Transfer]) -> list[Transfer]:
    if isinstance(event, PeerLost):
        return [transfer for route, transfer in transfers.items() if route.peer == event.peer]
    return [transfers[event.route]] if event.route in transfers else []
