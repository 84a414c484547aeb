"""Prepares one machine's part of a worker: all that its head does before there are any other ranks."""

import os
import socket
from pathlib import Path
from typing import NamedTuple

from transom import TransomError
from transom.proto.workers import RoleName
from transom.services.engine.execution.rendezvous import StoreAddress
from transom.services.engine.options import Share, WorkerOptions
from transom.services.engine.ranks import network
from transom.services.engine.ranks.agreement import shared_settings
from transom.services.engine.ranks.meeting import Meeting
from transom.services.engine.ranks.wires import Ends, Processes
from transom.services.engine.startup.task import Task
from transom.services.models.config import read_spec
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.server import sockets
from transom.services.server.options import ServerOptions


class Machine(NamedTuple):
    task: Task
    server: ServerOptions
    processes: Processes
    store: Path | StoreAddress | None
    ends: dict[int, Ends]
    """Those of each of its processes."""
    listeners: dict[int, socket.socket]
    """That of each replica's first rank among them."""
    replica_urls: tuple[str, ...]


def prepare_machine(
    role: RoleName,
    model: str,
    server: ServerOptions,
    options: WorkerOptions,
    share: Share,
    listener: socket.socket | None,
) -> Machine:
    """Check what would fail in every rank, and wait for the other machines. Only machine 0 has the `listener`."""
    is_port_private = sockets.is_loopback(listener) if listener else network.is_loopback(server.host)
    is_master_private = options.nnodes == 1 or network.is_loopback(options.master_addr)
    if not is_port_private:
        _require_token(f"--host {server.host}", "use this worker and read its cache", server, options)
    if not is_master_private:
        _require_token(f"--master-addr {options.master_addr}", "run code in this worker", server, options)

    checkpoint = find_checkpoint(model, server.revision)
    spec = read_spec(checkpoint.folder)
    secret = server.cluster_token.get_secret_value().encode() if server.cluster_token else b""
    options = options.model_copy(update={"enable_lora": options.enable_lora or bool(server.lora_modules)})
    is_private = is_port_private and is_master_private
    task = Task(role, checkpoint, options, server.max_model_len, share, is_private, secret, server.max_loras)
    task = task.checked(spec)

    processes = Processes(options)
    ports = _ReplicaPorts(processes.first_ranks_on(options.node_rank), listener)
    if options.nnodes == 1:
        urls = tuple(map(sockets.url_of, ports.open(server.host)))
        store = _nameless_file() if options.degrees.ranks > 1 else None
        return Machine(task, server, processes, store, processes.ends_on(0, {}), ports.listeners, urls)

    met = Meeting(options, shared_settings(task, server, spec), secret, is_port_private, ports.open).attend()
    # Peers send to every rank, so all links leave loopback if machine 0's port does.
    task = task._replace(loopback_only=met.is_port_private and is_master_private)
    network.use_interface_of(met.host)
    ends = processes.ends_on(options.node_rank, met.wires)
    return Machine(task, server, processes, met.store, ends, ports.listeners, met.replica_urls)


def _require_token(exposing_flag: str, risk: str, server: ServerOptions, options: WorkerOptions) -> None:
    if not (server.cluster_token or options.insecure):
        raise TransomError(
            f"with {exposing_flag} anyone on the network could {risk}; "
            "give --cluster-token, or --insecure if the network is trusted"
        )


def _nameless_file() -> Path:
    """Ranks are often killed, and could then not remove a file that has a name."""
    return Path(f"/proc/self/fd/{os.memfd_create('transom-ranks')}")


class _ReplicaPorts:
    """Replica 0 has the worker's port, and the others take free ones: on its machine, at the same address."""

    def __init__(self, first_ranks: list[int], worker_listener: socket.socket | None) -> None:
        self._first_ranks = first_ranks
        self._worker_listener = worker_listener
        self.listeners: dict[int, socket.socket] = {}

    def open(self, machine_host: str) -> list[socket.socket]:
        """It is called again if a meeting breaks up."""
        for earlier in self.listeners.values():
            earlier.close()
        own = self._worker_listener
        host = machine_host if own is None else own.getsockname()[0]
        self.listeners = {rank: own if own and rank == 0 else sockets.listen(host, 0) for rank in self._first_ranks}
        return list(self.listeners.values())
