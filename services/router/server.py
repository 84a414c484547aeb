"""Puts the router together, and serves it."""

import logging
import socket

import uvloop
from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry, Gauge
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from transom import __version__
from transom.services.engine import http
from transom.services.engine.options import ServerOptions
from transom.services.models.checkpoint import find_checkpoint
from transom.services.models.config import read_spec, read_stop_tokens
from transom.services.router.api import Api
from transom.services.router.errors import ApiError
from transom.services.router.fields import MAX_BODY_BYTES, Json
from transom.services.router.gate import Gate
from transom.services.router.options import RouterOptions
from transom.services.router.orders import ServedModel
from transom.services.router.routing import Fleet
from transom.services.router.text import Tokenizer, read_template
from transom.services.router.workers import Workers

log = logging.getLogger(__name__)

STALLED_CLIENT_SECONDS = 120


def serve_router(
    model_name: str,
    context_urls: list[str],
    generation_urls: list[str],
    server: ServerOptions,
    options: RouterOptions,
    listener: socket.socket,
) -> None:
    folder = find_checkpoint(model_name, server.revision).folder
    spec = read_spec(folder)
    length_limit = spec.length_limit(server.max_model_len)
    tokenizer = Tokenizer(folder, length_limit, read_template(options.chat_template) if options.chat_template else None)
    stop_tokens = {*read_stop_tokens(folder), tokenizer.end_token}
    model = ServedModel(
        name=server.served_model_name or model_name,
        tokenizer=tokenizer,
        vocab_size=spec.vocab_size,
        max_model_len=length_limit,
        stop_tokens=tuple(token for token in stop_tokens if token is not None and 0 <= token < spec.vocab_size),
    )
    # The kernel then drops a client that takes no bytes, which would keep its request open for ever.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_CLIENT_SECONDS * 1000)

    async def run() -> None:
        workers = Workers(Fleet(spec.identity(), context_urls, generation_urls), options)
        app = _guarded(_create_app(model, workers, options), options)
        log.info("listening at %s", http.url_of(listener, options.ssl_certfile is not None))
        await http.serve(app, listener, workers.watch(), options.ssl_certfile, options.ssl_keyfile)

    uvloop.run(run())


def _create_app(model: ServedModel, workers: Workers, options: RouterOptions) -> FastAPI:
    app = FastAPI(title="Transom", version=__version__, docs_url=None, redoc_url=None)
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

    @app.exception_handler(Exception)
    async def own_fault(request: Request, error: Exception) -> Response:
        return ApiError(500, f"the router failed with {type(error).__name__}; its log has more").response()

    Api(model, workers, options.max_queued_requests).add_routes(app)
    return app


def _guarded(app: ASGIApp, options: RouterOptions) -> ASGIApp:
    too_large = ApiError(413, f"the body is over {MAX_BODY_BYTES} bytes").response()
    app = Gate(http.RequestGuard(app, MAX_BODY_BYTES, too_large), [key.get_secret_value() for key in options.api_key])
    if not options.allowed_origins:
        return app
    # Outermost, since a browser's preflight has no key, and its page must be able to read errors.
    return CORSMiddleware(app, options.allowed_origins, ("GET", "POST"), ("*",), expose_headers=("Retry-After",))


def _metrics(fleet: Fleet) -> CollectorRegistry:
    registry = CollectorRegistry()
    ready = Gauge("transom_workers_ready", "Workers that can get requests.", ["role"], registry=registry)
    ready.labels("context").set_function(lambda: sum(each.problem is None for each in fleet.contexts))
    ready.labels("generation").set_function(lambda: sum(each.problem is None for each in fleet.generations))
    return registry
