"""A generation worker: an engine composed with a TokenGenerator, whose streams it serves to routers."""

from transom.services.engine.ranks.seat import Seat
from transom.services.engine.worker import Worker
from transom.services.generation.api import add_stream_routes
from transom.services.generation.generator import TokenGenerator


def load_generation_worker(seat: Seat) -> Worker:
    worker = Worker(seat)
    generator = TokenGenerator(worker.engine)
    worker.engine.add_role(generator)
    add_stream_routes(worker, generator)
    return worker
