"""Makes a worker process of either role: an engine, its roles, and their routes and metrics."""

from transom.services.engine.ranks.seat import Seat
from transom.services.engine.worker import Worker
from transom.services.generation.api import add_stream_routes
from transom.services.worker.cache import RetentionCollector, add_reset_route
from transom.services.worker.metrics import RoleCollector
from transom.services.worker.roles import Roles
from transom.services.worker.routes import add_role_route


def load_worker(seat: Seat) -> Worker:
    worker = Worker(seat)
    roles = Roles(worker.engine)
    if roles.generator is not None:
        add_stream_routes(worker, roles.generator)
    worker.on_drain = roles.drain
    add_role_route(worker, roles, seat.server)
    worker.registry.register(RoleCollector(roles))
    add_reset_route(worker)
    worker.registry.register(RetentionCollector(worker.engine))
    return worker
