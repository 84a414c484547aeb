"""The routes that add and remove workers, change their roles, and empty their caches."""

import re
from urllib.parse import urlsplit

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import TypeAdapter, ValidationError

from transom.proto.reset import RESET_PATH, refusal
from transom.proto.workers import RoleName
from transom.services.router.admin.orders import Add, Admin, ChangeRole, Order, Remove, ResetCaches
from transom.services.router.api.bodies import Closed, Json
from transom.services.router.api.frontend import Frontend
from transom.services.router.api.openapi import PostRoute
from transom.services.router.errors import ApiError, LimitError
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.server.sockets import is_http_url

WORKERS_PATH = "/workers"
MOST_URL_CHARACTERS = 2048
_RESET_SWITCHES = ("reset_running_requests", "reset_external")
_HOST = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?|[0-9a-f.]*:[0-9a-f:.]+", re.ASCII)


class AddWorkerBody(Closed):
    """Adds the worker at a URL, or all that its host name has. Without `role`, the worker is asked for it."""

    url: str
    role: RoleName | None = None


class RemoveWorkerBody(Closed):
    url: str


class ChangeRoleBody(Closed):
    """Has the worker at a URL take a role. It keeps its weights and its cache."""

    url: str
    role: RoleName


def read_add(body: AddWorkerBody, _: ServedModel) -> Add:
    return Add(checked_url(body.url), body.role)


def read_remove(body: RemoveWorkerBody, _: ServedModel) -> Remove:
    return Remove(checked_url(body.url))


def read_change_role(body: ChangeRoleBody, _: ServedModel) -> ChangeRole:
    return ChangeRole(checked_url(body.url), body.role)


def checked_url(url: str) -> str:
    """Return a URL as a flag would have it. No error quotes it, since it may have a password."""
    if len(url) > MOST_URL_CHARACTERS:
        raise LimitError(f"url has {len(url)} characters; the limit is {MOST_URL_CHARACTERS}", "url")
    if not re.fullmatch(r"[!-~]+", url) or not is_http_url(url) or not _HOST.fullmatch(urlsplit(url).hostname or ""):
        raise ApiError(400, "url must be a URL such as http://127.0.0.1:8001", "url")
    if any(character in url for character in "@?#\\"):
        raise ApiError(400, "url must have no user, password, query or fragment", "url")
    return url.rstrip("/")


class AdminRoutes:
    """The handlers' names and docstrings appear in `/openapi.json`."""

    def __init__(self, frontend: Frontend, admin: Admin) -> None:
        self._frontend = frontend
        self._admin = admin

    def post_routes(self) -> dict[str, PostRoute]:
        return {
            WORKERS_PATH: PostRoute(self.add_worker, AddWorkerBody),
            f"{WORKERS_PATH}/role": PostRoute(self.change_role, ChangeRoleBody),
        }

    def add_query_routes(self, app: FastAPI) -> None:
        # The handlers read their own parameters, so that a bad one gets an error of the usual shape.
        url = [_query_parameter("url", "string")]
        switches = [_query_parameter(name, "boolean") for name in _RESET_SWITCHES]
        app.delete(WORKERS_PATH, openapi_extra={"parameters": url})(self.remove_worker)
        app.post(RESET_PATH, openapi_extra={"parameters": switches})(self.reset_prefix_cache)

    async def add_worker(self, request: Request) -> Response:
        return await self._answer(await self._frontend.preprocess(request, AddWorkerBody, read_add))

    async def change_role(self, request: Request) -> Response:
        return await self._answer(await self._frontend.preprocess(request, ChangeRoleBody, read_change_role))

    async def remove_worker(self, request: Request) -> Response:
        """Moves a worker's streams to others, and then forgets it. `url` may also be in a JSON body."""
        urls = request.query_params.getlist("url")
        has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
        if not urls and has_body:
            return await self._answer(await self._frontend.preprocess(request, RemoveWorkerBody, read_remove))
        if len(urls) != 1:
            raise ApiError(400, "url is needed once, as in /workers?url=http://127.0.0.1:8001", "url")
        return await self._answer(Remove(checked_url(urls[0])))

    async def reset_prefix_cache(self, request: Request) -> Response:
        """Empties all workers' caches, and says which of them could not."""
        reason = refusal(*(_read_switch(request, name) for name in _RESET_SWITCHES))
        if reason:
            raise ApiError(400, reason)
        return await self._answer(ResetCaches())

    async def _answer(self, order: Order) -> Response:
        outcome = await self._admin.carry_out(order)
        if isinstance(outcome, ApiError):
            raise outcome
        return JSONResponse(outcome)


def _query_parameter(name: str, kind: str) -> Json:
    return {"name": name, "in": "query", "schema": {"type": kind}}


def _read_switch(request: Request, name: str) -> bool:
    try:
        return TypeAdapter(bool).validate_python(request.query_params.get(name, False))
    except ValidationError:
        raise ApiError(400, f"{name} must be true or false", name) from None
