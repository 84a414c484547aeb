"""A context worker: an engine composed with a KvSender."""

from transom.services.context.sender import KvSender
from transom.services.engine.ranks.seat import Seat
from transom.services.engine.worker import Worker


def load_context_worker(seat: Seat) -> Worker:
    worker = Worker(seat)
    worker.engine.add_role(KvSender(worker.engine))
    return worker
