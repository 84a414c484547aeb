"""A context worker: an engine composed with a KvSender."""

import socket

from transom.services.context.sender import KvSender
from transom.services.engine.options import Share, WorkerOptions
from transom.services.engine.worker import Worker
from transom.services.server.options import ServerOptions


def load_context_worker(
    model: str, server: ServerOptions, options: WorkerOptions, share: Share, listener: socket.socket
) -> Worker:
    worker = Worker("context", model, server, options, share, listener)
    worker.engine.add_role(KvSender(worker.engine))
    return worker
