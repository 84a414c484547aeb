"""Puts the router together, and serves it."""

import logging
import socket

import uvloop
from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry, Gauge
from starlette.exceptions import HTTPException

from transom import __version__
from transom.services.engine import http
from transom.services.engine.options import ServerOptions
from transom.services.models.checkpoint import find_checkpoint
from transom.services.models.config import read_spec, read_stop_tokens
from transom.services.router.api import Api, ServedModel
from transom.services.router.errors import ApiError
from transom.services.router.options import RouterOptions
from transom.services.router.replies import Json
from transom.services.router.routing import Fleet
from transom.services.router.text import Tokenizer
from transom.services.router.workers import Workers

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 << 20


def serve_router(
    model_name: str,
    context_urls: list[str],
    generation_urls: list[str],
    server: ServerOptions,
    options: RouterOptions,
    listener: socket.socket,
) -> None:
    folder = find_checkpoint(model_name, server.revision).folder
    spec, tokenizer = read_spec(folder), Tokenizer(folder)
    stop_tokens = {*read_stop_tokens(folder), tokenizer.end_token}
    model = ServedModel(
        name=server.served_model_name or model_name,
        tokenizer=tokenizer,
        vocab_size=spec.vocab_size,
        max_model_len=spec.length_limit(server.max_model_len),
        stop_tokens=tuple(token for token in stop_tokens if token is not None),
    )

    async def run() -> None:
        workers = Workers(Fleet(spec.identity(), context_urls, generation_urls), options)
        too_large = ApiError(413, f"the body is over {MAX_BODY_BYTES} bytes").response()
        app = http.RequestGuard(_create_app(model, workers), MAX_BODY_BYTES, too_large)
        log.info("listening at %s", http.url_of(listener))
        await http.serve(app, listener, workers.watch())

    uvloop.run(run())


def _create_app(model: ServedModel, workers: Workers) -> FastAPI:
    app = FastAPI(title="Transom", version=__version__, docs_url=None, redoc_url=None)
    Api(model, workers).add_routes(app)
    http.add_probes(app, _metrics(workers.fleet), lambda: True, workers.unready)

    @app.get("/cluster_info")
    async def cluster_info() -> Json:
        return {
            "workers": [
                {"role": each.role, "url": each.url, "ready": each.problem is None, "problem": each.problem}
                for each in workers.fleet.members
            ]
        }

    @app.exception_handler(ApiError)
    async def api_error(request: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def routing_error(request: Request, error: HTTPException) -> Response:
        return ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}").response()

    return app


def _metrics(fleet: Fleet) -> CollectorRegistry:
    registry = CollectorRegistry()
    ready = Gauge("transom_workers_ready", "Workers that can get requests.", ["role"], registry=registry)
    ready.labels("context").set_function(lambda: sum(each.problem is None for each in fleet.contexts))
    ready.labels("generation").set_function(lambda: sum(each.problem is None for each in fleet.generations))
    return registry
