"""What sending and receiving roles have in common: finding a slice in the pool, and the transfers of a link event."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from transom.services.engine.engine import Engine
from transom.services.kvcache.layout import Layout
from transom.transceiver.link import LinkEvent, Part, PeerLost, Route
from transom.transceiver.slices import Sharding, Slice, plan_slices

Transfer = TypeVar("Transfer")


def slices_of(
    layout: Layout, sender: Sharding, receiver: Sharding, wanted: Sequence[Sequence[int]], tokens: int
) -> list[Slice]:
    """Cut the `wanted` blocks of each group into slices. Both sides compute this, and get the same list."""
    pages_per_block = [group.pages_per_block for group in layout.groups]
    return plan_slices(sender, receiver, wanted, pages_per_block, tokens)


def local_part(engine: Engine, piece: Slice, block: int, own_rank: int, peer_address: bytes) -> Part:
    """This worker's end of a slice that lies in `block`. `peer_address` is that of the rank at the other end."""
    page = engine.cache.arena.pages_of[block][piece.column]
    cut = engine.sharding.cut(own_rank, piece)
    is_between_first_ranks = piece.sender == 0 and piece.receiver == 0
    return Part(page, cut, own_rank, b"" if is_between_first_ranks else peer_address)


def concerned_by(event: LinkEvent, transfers: Mapping[Route, Transfer]) -> list[Transfer]:
    if isinstance(event, PeerLost):
        return [transfer for route, transfer in transfers.items() if route.peer == event.peer]
    return [transfers[event.route]] if event.route in transfers else []
