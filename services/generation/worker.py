"""A generation worker: an engine composed with a TokenGenerator, whose streams it serves to routers."""

import secrets

from transom.services.engine.ranks.seat import Seat
from transom.services.engine.worker import Worker
from transom.services.generation.api import add_stream_routes
from transom.services.generation.generator import TokenGenerator

# A UCX tag has 40 bits for the id, which leaves room to count up from any start.
_FIRST_TRANSFER_ID_BITS = 39


def load_generation_worker(seat: Seat) -> Worker:
    worker = Worker(seat)
    # Pages carry no proof of their sender but their tag, so that must not be guessable.
    generator = TokenGenerator(worker.engine, first_transfer_id=secrets.randbits(_FIRST_TRANSFER_ID_BITS))
    worker.engine.add_role(generator)
    add_stream_routes(worker, generator)
    return worker
