"""Which of a worker's processes are connected, and what for."""

import socket
from enum import Enum, auto
from itertools import combinations
from typing import NamedTuple

from transom.services.engine.options import WorkerOptions


class Purpose(Enum):
    WATCH = auto()
    """From rank 0 to every other process."""
    STEPS = auto()
    """From a replica's first rank to each of its followers."""
    LINK = auto()
    """The same."""
    REPLICAS = auto()
    """Between the first ranks of any two replicas."""


class Wire(NamedTuple):
    purpose: Purpose
    one: int
    other: int


Ends = dict[tuple[Purpose, int], socket.socket]
"""One process's sockets, by their purpose and the process at the far end."""


class Processes:
    """A worker's processes, by number: its ranks, and after them its sentries.

    A frozen process ends only if another on its machine kills it. So a machine with a single rank also has a sentry,
    which does nothing but watch.
    """

    def __init__(self, options: WorkerOptions) -> None:
        self.degrees = options.degrees
        self.machines = options.nnodes
        self._local_ranks = options.local_ranks
        sentries = self.machines if self._local_ranks == 1 and self.machines > 1 else 0
        self._all = range(self.degrees.ranks + sentries)

    def is_sentry(self, process: int) -> bool:
        return process >= self.degrees.ranks

    def machine_of(self, process: int) -> int:
        return process - self.degrees.ranks if self.is_sentry(process) else process // self._local_ranks

    def head_of(self, machine: int) -> int:
        return machine * self._local_ranks

    def on(self, machine: int) -> list[int]:
        """The head comes first."""
        return [process for process in self._all if self.machine_of(process) == machine]

    @property
    def first_ranks(self) -> range:
        """That of each replica."""
        return range(0, self.degrees.ranks, self.degrees.replica_ranks)

    def first_ranks_on(self, machine: int) -> list[int]:
        return [rank for rank in self.first_ranks if self.machine_of(rank) == machine]

    def followers_of(self, first_rank: int) -> range:
        return range(first_rank + 1, first_rank + self.degrees.replica_ranks)

    def name_of(self, process: int) -> str:
        name = "the sentry" if self.is_sentry(process) else f"rank {process}"
        return name if self.machines == 1 else f"{name} on machine {self.machine_of(process)}"

    def wires(self) -> list[Wire]:
        """The same list on every machine."""
        wires = [Wire(Purpose.WATCH, 0, process) for process in self._all[1:]]
        for first in self.first_ranks:
            for follower in self.followers_of(first):
                wires += [Wire(Purpose.STEPS, first, follower), Wire(Purpose.LINK, first, follower)]
        return wires + [Wire(Purpose.REPLICAS, *pair) for pair in combinations(self.first_ranks, 2)]

    def ends_on(self, machine: int, from_afar: dict[Wire, socket.socket]) -> dict[int, Ends]:
        """Connect the wires within a machine, and give each of its processes its ends of those and of the others."""
        ends: dict[int, Ends] = {process: {} for process in self.on(machine)}
        for wire in self.wires():
            purpose, one, other = wire
            if one in ends and other in ends:
                ends[one][purpose, other], ends[other][purpose, one] = socket.socketpair()
            elif one in ends:
                ends[one][purpose, other] = from_afar[wire]
            elif other in ends:
                ends[other][purpose, one] = from_afar[wire]
        return ends
