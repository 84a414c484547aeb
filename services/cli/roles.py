"""What the process of a router or a worker runs, whether it has its own command or is a child of `transom serve`."""

import socket
from contextlib import nullcontext
from typing import TYPE_CHECKING, NamedTuple

from transom.proto.workers import RoleName
from transom.services.cli.imports import import_transformers_without_torch, without_collections
from transom.services.engine.options import Share, WorkerOptions
from transom.services.router.options import RouterOptions
from transom.services.server.hard_exit import hard_exit_afterwards
from transom.services.server.logs import set_up_logging
from transom.services.server.options import ServerOptions
from transom.services.server.unavailable import unavailable_while_loading

if TYPE_CHECKING:
    from transom.services.engine.ranks.launch import LoadWorker


class WorkerSettings(NamedTuple):
    """All that one worker is started with."""

    role: RoleName
    server: ServerOptions
    options: WorkerOptions


def run_worker(model: str, settings: WorkerSettings, share: Share, listener: socket.socket | None) -> None:
    """Run this machine's part of a worker. Machines after the first have no `listener`."""
    role, server, options = settings
    set_up_logging(role, server.log_format, server.log_level)
    with hard_exit_afterwards():
        # The imports take seconds, so they count as loading. The block's thread is gone before the ranks are forked.
        with unavailable_while_loading(listener, server.request_read_timeout) if listener else nullcontext():
            load_worker = import_worker()
            from transom.services.engine.ranks.launch import run_machine
            from transom.services.engine.ranks.machine import prepare_machine

            machine = prepare_machine(role, model, server, options, share, listener)
        run_machine(machine, load_worker)


def import_worker() -> "LoadWorker":
    """Import a worker's code, and return the function that loads it."""
    import_transformers_without_torch()
    with without_collections():
        from transom.services.worker.loading import load_worker

        return load_worker


def run_router(
    model: str,
    worker_urls: dict[RoleName, list[str]],
    server: ServerOptions,
    options: RouterOptions,
    listener: socket.socket,
) -> None:
    set_up_logging("router", server.log_format, server.log_level)
    import_transformers_without_torch()
    with without_collections():
        from transom.services.router.server import serve_router

    serve_router(model, worker_urls, server, options, listener)
