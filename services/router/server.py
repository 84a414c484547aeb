"""Puts the router together, and serves it."""

import logging
import socket
from collections.abc import Callable

import aiohttp
import uvloop
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from transom import __version__
from transom.services.models.config import read_spec, read_stop_tokens
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.router.api.fields import MAX_BODY_BYTES
from transom.services.router.api.preprocess import ServedModel
from transom.services.router.api.routes import Api
from transom.services.router.errors import ApiError
from transom.services.router.fleet.health import Watcher
from transom.services.router.fleet.members import Fleet
from transom.services.router.fleet.routing import Routing
from transom.services.router.fleet.streams import Workers
from transom.services.router.metrics import RouterMetrics
from transom.services.router.options import RouterOptions
from transom.services.router.status import add_status_routes
from transom.services.router.text.tokenizer import Tokenizer, read_template
from transom.services.router.tracing import Tracing
from transom.services.server import http
from transom.services.server.auth import Auth
from transom.services.server.options import ServerOptions
from transom.services.server.serving import Drain, serve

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
        routing = Routing(Fleet(spec.identity()), spec.windows, options.routing, options.max_local_prefill_length)
        drain, tls = Drain(server.drain_timeout), (options.ssl_certfile, options.ssl_keyfile)
        async with _session(server, options) as session:
            watcher = Watcher(routing, session, {"context": context_urls, "generation": generation_urls})
            metrics = RouterMetrics(routing.fleet)
            workers = Workers(routing, watcher, session, options.worker_timeout)
            app = _create_app(
                model, workers, metrics, options, lambda: "it is draining" if drain.has_begun else watcher.unready()
            )
            log.info("listening at %s", http.url_of(listener, options.ssl_certfile is not None))
            await serve(_guarded(app, metrics, options), listener, watcher.run(), drain, tls=tls)

    uvloop.run(run())


def _session(server: ServerOptions, options: RouterOptions) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=options.worker_timeout, sock_read=options.worker_timeout),
        headers={"Authorization": f"Bearer {server.cluster_token.get_secret_value()}"} if server.cluster_token else {},
    )


def _create_app(
    model: ServedModel,
    workers: Workers,
    metrics: RouterMetrics,
    options: RouterOptions,
    unready: Callable[[], str | None],
) -> FastAPI:
    app = FastAPI(title="Transom", version=__version__, docs_url=None, redoc_url=None)
    http.add_probes(app, metrics.registry, lambda: True, unready)
    add_status_routes(app, model.name, model.tokenizer.has_chat_template, workers.fleet, unready)

    @app.exception_handler(ApiError)
    async def api_error(request: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def routing_error(request: Request, error: HTTPException) -> Response:
        return ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}").response()

    @app.exception_handler(Exception)
    async def own_fault(request: Request, error: Exception) -> Response:
        return ApiError(500, f"the router failed with {type(error).__name__}; its log has more").response()

    (api := Api(model, workers, options.max_queued_requests)).add_routes(app)
    metrics.queued.set_function(api.queued)
    return app


def _guarded(app: ASGIApp, metrics: RouterMetrics, options: RouterOptions) -> ASGIApp:
    too_large = ApiError(413, f"the body is over {MAX_BODY_BYTES} bytes").response()
    no_key = ApiError(401, "a valid API key is needed, as the header Authorization: Bearer KEY", code="invalid_api_key")
    app = Auth(http.RequestGuard(app, MAX_BODY_BYTES, too_large), options.api_key, no_key.response())
    app = Tracing(app, metrics)
    if not options.allowed_origins:
        return app
    # Outermost, since a browser's preflight has no key, and its page must be able to read errors.
    return CORSMiddleware(
        app, options.allowed_origins, ("GET", "POST"), ("*",), expose_headers=("Retry-After", "X-Request-Id")
    )
