"""Puts the router together, and serves it."""

import logging
import socket
from collections.abc import Callable
from pathlib import Path

import aiohttp
import uvloop
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from transom import __version__
from transom.proto.workers import RoleName
from transom.services.models.config import read_spec, read_stop_tokens
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.router.api.frontend import Frontend
from transom.services.router.api.limits import MAX_BODY_BYTES
from transom.services.router.api.openai.routes import OpenAIRoutes
from transom.services.router.errors import ApiError
from transom.services.router.fleet.client import FleetClient
from transom.services.router.fleet.health import HealthChecker
from transom.services.router.fleet.members import Fleet, ready
from transom.services.router.fleet.routing import Routing
from transom.services.router.metrics import RouterMetrics
from transom.services.router.options import RouterOptions
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.router.status import add_status_routes
from transom.services.router.text.chat_template import ChatTemplates, read_template
from transom.services.router.text.tokenizer import Tokenizer
from transom.services.router.tracing import Tracing
from transom.services.server import http, sockets
from transom.services.server.auth import Auth
from transom.services.server.options import ServerOptions
from transom.services.server.serving import Drain, serve

log = logging.getLogger(__name__)

STALLED_CLIENT_SECONDS = 120


def serve_router(
    model_name: str,
    worker_urls: dict[RoleName, list[str]],
    server: ServerOptions,
    options: RouterOptions,
    listener: socket.socket,
) -> None:
    """Run a router on `listener` until it is told to stop. Of the model it reads the configs and the tokenizer."""
    folder = find_checkpoint(model_name, server.revision).folder
    spec = read_spec(folder)
    model = _load_model(
        folder,
        name=server.served_model_name or model_name,
        vocab_size=spec.vocab_size,
        max_model_len=spec.length_limit(server.max_model_len),
        template_file=options.chat_template,
    )
    routing = Routing(Fleet(spec.identity()), spec.windows, options.routing, options.max_local_prefill_length)
    # The kernel then drops a client that takes no bytes, which would keep its request open for ever.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_CLIENT_SECONDS * 1000)
    uvloop.run(_serve(model, routing, worker_urls, server, options, listener))


def _load_model(
    folder: Path, name: str, vocab_size: int, max_model_len: int, template_file: Path | None
) -> ServedModel:
    template = read_template(template_file) if template_file else None
    tokenizer = Tokenizer(folder, max_model_len)
    end_tokens = {*read_stop_tokens(folder), tokenizer.eos_token}
    return ServedModel(
        name=name,
        tokenizer=tokenizer,
        chat_templates=ChatTemplates(tokenizer, template),
        vocab_size=vocab_size,
        max_model_len=max_model_len,
        stop_tokens=tuple(token for token in end_tokens if token is not None and 0 <= token < vocab_size),
    )


async def _serve(
    model: ServedModel,
    routing: Routing,
    worker_urls: dict[RoleName, list[str]],
    server: ServerOptions,
    options: RouterOptions,
    listener: socket.socket,
) -> None:
    drain = Drain(server.drain_timeout)
    async with _worker_session(server, options) as session:
        health = HealthChecker(routing, session, worker_urls)
        client = FleetClient(routing, health, session, options.worker_timeout)
        frontend = Frontend(model, client, options.max_queued_requests)
        metrics = _create_metrics(frontend, routing.fleet)

        def why_unready() -> str | None:
            return "it is draining" if drain.has_begun else health.why_unready()

        app = _create_app(frontend, routing.fleet, metrics, why_unready)
        tls = (options.ssl_certfile, options.ssl_keyfile)
        log.info("listening at %s", sockets.url_of(listener, options.ssl_certfile is not None))
        await serve(_with_middleware(app, metrics, options), listener, health.run(), drain, tls=tls)


def _worker_session(server: ServerOptions, options: RouterOptions) -> aiohttp.ClientSession:
    """Open the HTTP session for all that the router asks of workers. It has no limit on connections."""
    headers = {}
    if server.cluster_token:
        headers["Authorization"] = f"Bearer {server.cluster_token.get_secret_value()}"
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=options.worker_timeout, sock_read=options.worker_timeout),
        headers=headers,
    )


def _create_metrics(frontend: Frontend, fleet: Fleet) -> RouterMetrics:
    metrics = RouterMetrics()
    metrics.queued.set_function(frontend.queued_requests)
    metrics.workers_ready.labels("context").set_function(lambda: len(ready(fleet.contexts)))
    metrics.workers_ready.labels("generation").set_function(lambda: len(ready(fleet.generations)))
    return metrics


def _create_app(
    frontend: Frontend, fleet: Fleet, metrics: RouterMetrics, why_unready: Callable[[], str | None]
) -> FastAPI:
    app = FastAPI(title="Transom", version=__version__, docs_url=None, redoc_url=None)
    http.add_probes(app, metrics.registry, lambda: True, why_unready)
    add_status_routes(app, frontend.model, fleet, why_unready)
    _add_error_handlers(app)
    OpenAIRoutes(frontend).add_to(app)
    return app


def _add_error_handlers(app: FastAPI) -> None:
    """Give every error the shape of an ApiError, whoever raised it."""

    @app.exception_handler(ApiError)
    async def api_error(request: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def unknown_route(request: Request, error: HTTPException) -> Response:
        return ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}").response()

    @app.exception_handler(Exception)
    async def own_fault(request: Request, error: Exception) -> Response:
        return ApiError(500, f"the router failed with {type(error).__name__}; its log has more").response()


def _with_middleware(app: ASGIApp, metrics: RouterMetrics, options: RouterOptions) -> ASGIApp:
    """Wrap the app in what a request passes on its way in: CORS, tracing, auth, and then the bound on its body."""
    too_large = ApiError(413, f"the body is over {MAX_BODY_BYTES} bytes")
    no_key = ApiError(401, "a valid API key is needed, as the header Authorization: Bearer KEY", code="invalid_api_key")
    app = http.RequestGuard(app, MAX_BODY_BYTES, too_large.response())
    app = Auth(app, options.api_key, no_key.response())
    app = Tracing(app, metrics)
    if not options.allowed_origins:
        return app
    # Outermost, since a browser's preflight has no key, and its page must be able to read errors.
    return CORSMiddleware(
        app,
        allow_origins=options.allowed_origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        expose_headers=("Retry-After", "X-Request-Id"),
    )
