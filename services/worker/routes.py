"""`POST /role`, by which a router or an operator changes a worker's role."""

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError

from transom.proto.workers import ROLE_PATH, RoleName
from transom.services.engine.worker import Worker, failure_response
from transom.services.server.logs import set_up_logging
from transom.services.server.options import ServerOptions
from transom.services.worker.roles import Roles


class _Wanted(BaseModel):
    role: RoleName


def add_role_route(worker: Worker, roles: Roles, server: ServerOptions) -> None:
    def change(role: RoleName) -> None:
        roles.change(role)
        set_up_logging(role, server.log_format, server.log_level)
        worker.loop.notify()

    worker.siblings.on_role = change

    @worker.app.post(ROLE_PATH)
    async def take_role(request: Request) -> Response:
        try:
            role = _Wanted.model_validate_json(await request.body()).role
        except ValidationError:
            return failure_response(400, 'the body must be {"role": "context"} or {"role": "generation"}')
        # One replica orders all changes, so that those which overlap leave every replica in the same role.
        if worker.replicas.index != 0:
            return failure_response(409, f"this is replica {worker.replicas.index}; ask at the worker's own URL")
        if fault := roles.change_fault(role):
            return failure_response(409, fault)
        if role != roles.current:
            if worker.drain.has_begun:
                return failure_response(503, "it is draining")
            await worker.siblings.change_role(role)
        return JSONResponse({"role": role})
