"""Gives each request for a completion an id, and counts and logs how it ended."""

import logging
import re
import secrets
import time
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from transom.services.router.metrics import CLIENT_DISCONNECTED, ROUTE_LABELS, RouterMetrics
from transom.services.server.auth import normalize_path

log = logging.getLogger(__name__)

_VALID_REQUEST_ID = re.compile(r"[A-Za-z0-9_.-]{1,64}")


@dataclass
class Trace:
    """Goes with one request, so that each stage can log and count under it. Handlers find it in `scope["trace"]`."""

    request_id: str
    metrics: RouterMetrics
    arrived_at: float = field(default_factory=time.monotonic)
    error: tuple[int, str | None] | None = None
    """The status and code of its error, which may have come after its stream had begun with the status 200."""


class Tracing:
    """The ASGI middleware that starts each `Trace`, returns its id in `X-Request-Id`, and records the outcome."""

    def __init__(self, app: ASGIApp, metrics: RouterMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = ROUTE_LABELS.get(normalize_path(scope["path"]))
        if route is None:
            await self._app(scope, receive, send)
            return
        trace = Trace(_request_id(scope), self._metrics)
        id_headers = [(b"x-request-id", trace.request_id.encode())]
        if route == "messages":
            id_headers.append((b"request-id", trace.request_id.encode()))  # Anthropic's SDK reads this one.
        sent_status = CLIENT_DISCONNECTED
        is_complete = False

        async def send_traced(message: Message) -> None:
            nonlocal sent_status, is_complete
            if message["type"] == "http.response.start":
                sent_status = message["status"]
                message = {**message, "headers": [*message["headers"], *id_headers]}
            else:
                is_complete = not message.get("more_body")
            await send(message)

        try:
            await self._app({**scope, "trace": trace}, receive, send_traced)
        finally:
            status = sent_status if is_complete else CLIENT_DISCONNECTED
            if trace.error is not None:
                status, code = trace.error
                if sent_status == 200:  # Otherwise the app's error handler has counted it.
                    self._metrics.on_error(code)
            self._record(route, trace, status)

    def _record(self, route: str, trace: Trace, status: int) -> None:
        seconds = time.monotonic() - trace.arrived_at
        self._metrics.requests.labels(route, status).inc()
        if status == 200:
            self._metrics.duration.observe(seconds)
        log.info("%s ended with %d after %.3f s", route, status, seconds, extra={"request_id": trace.request_id})


def _request_id(scope: Scope) -> str:
    """Take the client's id if it is safe to log and to send on, and otherwise draw one."""
    given = Headers(scope=scope).get("x-request-id", "")
    if _VALID_REQUEST_ID.fullmatch(given):
        return given
    return secrets.token_hex(8)
