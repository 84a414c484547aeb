"""The groups of ranks that one rank belongs to. transceiver/sharding.py pictures how a worker's ranks are numbered."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple, Self

from torch import distributed

from transom.services.models.ranks import Ranks
from transom.transceiver.sharding import Degrees

_ALONE = Ranks()


class Mesh(NamedTuple):
    """By default, that of a worker with a single rank."""

    replica: Ranks = _ALONE
    """The ranks that run one scheduler's steps."""
    stage: Ranks = _ALONE
    """Those of them that run the same layers. They split each MLP, and the vocabulary."""
    tensor: Ranks = _ALONE
    """Those of the stage that have the same positions. They split the heads."""
    context: Ranks = _ALONE
    """Those of the stage that have the same heads. They split the positions."""
    pipeline: Ranks = _ALONE
    """This rank and its counterparts in the other stages. Its index is the stage."""
    data: Ranks = _ALONE
    """This rank and its counterparts in the other replicas. Its index is the replica."""

    @classmethod
    def of(cls, degrees: Degrees, rank: int, is_joined: bool = False) -> Self:
        """The groups can talk only if torch.distributed `is_joined`, and all ranks must then call this together."""
        groups = {}
        connected: dict[tuple[int, ...], distributed.ProcessGroup] = {}
        for name, shared in _what_members_share(degrees).items():
            all_members = _grouped(degrees.ranks, shared)
            for members in all_members:
                if is_joined and len(members) > 1 and members not in connected:
                    connected[members] = distributed.new_group(list(members))
            own = next(members for members in all_members if rank in members)
            in_order = own[::-1] if name == "pipeline" else own
            groups[name] = Ranks(in_order.index(rank), len(own), in_order, connected.get(own))
        return cls(**groups)


def _what_members_share(degrees: Degrees) -> dict[str, Callable[[int], Hashable]]:
    place_of = degrees.place_of

    def replica_of(rank: int) -> int:
        return rank // degrees.replica_ranks

    return {
        "replica": replica_of,
        "stage": lambda rank: (replica_of(rank), place_of(rank).stage),
        "tensor": lambda rank: (replica_of(rank), place_of(rank).stage, place_of(rank).context),
        "context": lambda rank: (replica_of(rank), place_of(rank).stage, place_of(rank).tensor),
        "pipeline": lambda rank: (replica_of(rank), place_of(rank).context, place_of(rank).tensor),
        "data": place_of,
    }


def _grouped(ranks: int, shared: Callable[[int], Hashable]) -> list[tuple[int, ...]]:
    members = defaultdict(list)
    for rank in range(ranks):
        members[shared(rank)].append(rank)
    return list(map(tuple, members.values()))
