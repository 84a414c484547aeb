"""The groups of ranks that one rank belongs to. transceiver/sharding.py pictures how a worker's ranks are numbered."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from datetime import timedelta
from itertools import chain, pairwise
from typing import NamedTuple, Self

from torch import distributed

from transom.services.models.ranks import Ranks
from transom.transceiver.sharding import Degrees

# A dead rank is noticed by its pipe and a hung one by --step-timeout. This only has to outlast the slowest load.
COLLECTIVE_TIMEOUT = timedelta(days=1)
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
    worker: Ranks = _ALONE
    """All ranks of all replicas."""
    inbound: Ranks | None = None
    """Its counterpart in the stage before, and then this rank."""
    outbound: Ranks | None = None
    """This rank, and then its counterpart in the next stage. NCCL runs a group's sends and receives in one order, so
    in a group of all stages a middle one could receive nothing until its last send had been taken."""

    @classmethod
    def of(cls, degrees: Degrees, rank: int, is_joined: bool = False) -> Self:
        """The groups can talk only if torch.distributed `is_joined`, and all ranks must then call this together."""
        all_groups = {name: _grouped(degrees.ranks, shared) for name, shared in _what_members_share(degrees).items()}
        all_groups["pipeline"] = [members[::-1] for members in all_groups["pipeline"]]
        neighbours = [pair for members in all_groups["pipeline"] for pair in pairwise(members)]
        connected = _connect(chain(*all_groups.values(), neighbours), degrees.ranks) if is_joined else {}

        def place_in(members: tuple[int, ...]) -> Ranks:
            return Ranks(members.index(rank), len(members), members, connected.get(frozenset(members)))

        own = {name: place_in(members) for name, groups in all_groups.items() for members in groups if rank in members}
        inbound = next((place_in((sender, rank)) for sender, receiver in neighbours if receiver == rank), None)
        outbound = next((place_in((rank, receiver)) for sender, receiver in neighbours if sender == rank), None)
        return cls(**own, inbound=inbound, outbound=outbound)


def _connect(groups: Iterable[tuple[int, ...]], ranks: int) -> dict[frozenset[int], distributed.ProcessGroup | None]:
    """Groups with the same members share a process group, since with NCCL each takes GPU memory."""
    connected = {frozenset(range(ranks)): distributed.group.WORLD}
    for members in map(frozenset, groups):
        if len(members) > 1 and members not in connected:
            connected[members] = distributed.new_group(sorted(members), COLLECTIVE_TIMEOUT)
    return connected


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
        "worker": lambda rank: None,
    }


def _grouped(ranks: int, shared: Callable[[int], Hashable]) -> list[tuple[int, ...]]:
    members = defaultdict(list)
    for rank in range(ranks):
        members[shared(rank)].append(rank)
    return list(map(tuple, members.values()))
