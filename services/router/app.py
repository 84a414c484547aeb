"""The router's routes, and the middleware around them."""

from collections.abc import Collection

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from transom import __version__
from transom.proto.reset import RESET_PATH
from transom.services.router.adapters.keeper import Keeper
from transom.services.router.adapters.routes import AdapterRoutes
from transom.services.router.admin.orders import Admin
from transom.services.router.admin.routes import AdminRoutes
from transom.services.router.api.anthropic.errors import error_body
from transom.services.router.api.anthropic.routes import AnthropicRoutes, is_anthropic_path
from transom.services.router.api.frontend import Frontend
from transom.services.router.api.limits import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES
from transom.services.router.api.openai.routes import OpenAIRoutes
from transom.services.router.api.openapi import add_post_routes
from transom.services.router.api.preprocessors.image_memory import ImageMemory
from transom.services.router.errors import ApiError
from transom.services.router.fleet.client import FleetClient
from transom.services.router.fleet.members import Fleet, count_ready_workers
from transom.services.router.images.fetching import Fetcher
from transom.services.router.images.processor import NoImages
from transom.services.router.metrics import RouterMetrics
from transom.services.router.setup import RouterSetup
from transom.services.router.status import add_status_routes
from transom.services.router.tracing import Tracing
from transom.services.server import http
from transom.services.server.auth import Auth, normalize_path
from transom.services.server.reading.guard import RequestGuard
from transom.services.server.reading.limits import ReadLimits
from transom.services.server.serving import Drain

_MOST_QUOTED_CHARACTERS = 200


def create_app(
    setup: RouterSetup,
    client: FleetClient,
    keeper: Keeper,
    admin: Admin,
    drain: Drain,
    metrics: RouterMetrics,
    limits: ReadLimits,
    gather_metrics: http.GatherMetrics | None = None,
) -> ASGIApp:
    def why_unready() -> str | None:
        return "it is draining" if drain.has_begun else keeper.why_unready()

    app = FastAPI(title="Transom", version=__version__, docs_url=None, redoc_url=None)
    http.add_probes(app, metrics.registry, lambda: True, why_unready, gather_metrics)
    add_status_routes(app, setup.model, client.fleet, why_unready)
    _add_error_handlers(app, metrics)
    options = setup.options
    fetcher = Fetcher(options.allowed_media_domains, options.image_fetch_timeout)
    image_memory = ImageMemory(options.max_image_memory)
    frontend = Frontend(setup.model, client, options.max_queued_requests, options.sse_keep_alive, fetcher, image_memory)
    openai_routes = OpenAIRoutes(frontend)
    openai_routes.add_get_routes(app)
    admin_routes = AdminRoutes(frontend, admin)
    admin_routes.add_query_routes(app)
    fleet_routes = AdapterRoutes(frontend, keeper).post_routes() | admin_routes.post_routes()
    add_post_routes(app, openai_routes.post_routes() | AnthropicRoutes(frontend).post_routes() | fleet_routes)
    return _with_middleware(app, metrics, setup, limits, {*fleet_routes, RESET_PATH})


def read_limits(setup: RouterSetup, metrics: RouterMetrics) -> ReadLimits:
    return ReadLimits(
        setup.server.request_read_timeout,
        MAX_BODY_BYTES if isinstance(setup.model.images, NoImages) else MAX_BODY_BYTES_WITH_IMAGES,
        error_response=lambda path, status, message: _error_response(path, ApiError(status, message)),
        on_refusal=lambda reason: metrics.refusals.labels(reason).inc(),
    )


def add_gauges(metrics: RouterMetrics, fleet: Fleet) -> None:
    """Have the gauges read the fleet. They are of the whole router, so only one of its processes may report them."""
    metrics.queued.set_function(lambda: fleet.counts.queued_requests.total)
    metrics.adapters.set_function(lambda: len(fleet.adapters))
    metrics.workers_ready.labels("context").set_function(lambda: count_ready_workers(fleet.contexts))
    metrics.workers_ready.labels("generation").set_function(lambda: count_ready_workers(fleet.generations))


def _error_response(path: str, error: ApiError) -> Response:
    """Put an error in the shape of the API that the path belongs to."""
    body = error_body(error) if is_anthropic_path(normalize_path(path)) else error.body()
    return JSONResponse(body, error.status, error.headers)


def _add_error_handlers(app: FastAPI, metrics: RouterMetrics) -> None:
    """Give every error the shape of an ApiError, whoever raised it."""

    @app.exception_handler(ApiError)
    async def api_error(request: Request, error: ApiError) -> Response:
        metrics.on_error(error.code)
        return _error_response(request.scope["path"], error)

    @app.exception_handler(HTTPException)
    async def unknown_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        message = f"{error.detail}: {request.method} {path[:_MOST_QUOTED_CHARACTERS]}"
        return _error_response(path, ApiError(error.status_code, message))

    @app.exception_handler(Exception)
    async def own_fault(request: Request, error: Exception) -> Response:
        message = f"the router failed with {type(error).__name__}; its log has more"
        return _error_response(request.scope["path"], ApiError(500, message))


def _refusal(error: ApiError) -> ASGIApp:
    async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
        await _error_response(scope["path"], error)(scope, receive, send)

    return refuse


def _with_auth(app: ASGIApp, setup: RouterSetup, fleet_paths: Collection[str]) -> ASGIApp:
    """The routes that change the fleet take the cluster token, and nothing else. All others take an API key."""
    message = "a valid API key is needed, as the header Authorization: Bearer KEY, or x-api-key: KEY"
    without_key = _refusal(ApiError(401, message, code="invalid_api_key"))
    for_clients = Auth(app, setup.options.api_key, without_key, other_header="x-api-key")
    token = setup.server.cluster_token
    if token is None:
        message = "this route changes the fleet, and is off because the router has no --cluster-token"
        for_operators: ASGIApp = _refusal(ApiError(403, message, code="no_cluster_token"))
    else:
        message = "this route changes the fleet, and needs the cluster token, as the header Authorization: Bearer TOKEN"
        for_operators = Auth(app, [token], _refusal(ApiError(401, message, code="invalid_cluster_token")))

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        guarded = for_operators if normalize_path(scope["path"]) in fleet_paths else for_clients
        await guarded(scope, receive, send)

    return choose


def _with_middleware(
    app: ASGIApp, metrics: RouterMetrics, setup: RouterSetup, limits: ReadLimits, fleet_paths: Collection[str]
) -> ASGIApp:
    """Wrap the app in what a request passes on its way in: CORS, tracing, auth, and then the bound on its body."""
    options = setup.options
    app = RequestGuard(app, limits)
    app = _with_auth(app, setup, fleet_paths)
    app = Tracing(app, metrics)
    if not options.allowed_origins:
        return app
    # Outermost, since a browser's preflight has no key, and its page must be able to read errors.
    return CORSMiddleware(
        app,
        allow_origins=options.allowed_origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        expose_headers=("Retry-After", "X-Request-Id", "Request-Id"),
    )
