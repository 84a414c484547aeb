"""What a replica's first rank is given to make a worker of."""

import socket
from multiprocessing.connection import Connection
from typing import NamedTuple

from transom.services.engine.execution.rank_group import Follower
from transom.services.engine.execution.rendezvous import Rendezvous
from transom.services.engine.ranks.hung_steps import StepLimit
from transom.services.engine.startup.task import Task
from transom.services.models.loading.files.fingerprint import Fingerprinter
from transom.services.server.options import ServerOptions
from transom.services.server.serving import Drain


class Replicas(NamedTuple):
    """A replica's place among those of its worker."""

    index: int  # type: ignore[assignment]
    urls: tuple[str, ...]
    """Each replica's, as replica 0 reaches it."""
    on_first_machine: int
    """So many listen on --host, and are reached by the same name as replica 0. The rest have their own address."""
    pipes: dict[int, Connection]
    """To the first rank of each other replica."""


class Seat(NamedTuple):
    task: Task
    server: ServerOptions
    listener: socket.socket
    drain: Drain
    rendezvous: Rendezvous
    followers: list[Follower]
    replicas: Replicas
    fingerprinter: Fingerprinter
    step_limit: StepLimit
