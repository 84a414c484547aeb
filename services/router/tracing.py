"""Gives each request for a completion an id, and counts and logs how it ended."""

import logging
import re
import secrets
import time
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from transom.services.router.metrics import HUNG_UP, ROUTES, RouterMetrics
from transom.services.server.auth import tidy_path

log = logging.getLogger(__name__)


@dataclass
class Trace:
    request_id: str
    metrics: RouterMetrics
    arrived_at: float = field(default_factory=time.monotonic)
    error_status: int | None = None
    """Of an error that came after the stream had begun."""


class Tracing:
    def __init__(self, app: ASGIApp, metrics: RouterMetrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (route := ROUTES.get(tidy_path(scope["path"]))) is None:
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        trace = Trace(given if re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", given) else secrets.token_hex(8), self._metrics)
        status, has_ended = HUNG_UP, False

        async def noting(message: Message) -> None:
            nonlocal status, has_ended
            if message["type"] == "http.response.start":
                status = message["status"]
                message = {**message, "headers": [*message["headers"], (b"x-request-id", trace.request_id.encode())]}
            else:
                has_ended = not message.get("more_body")
            await send(message)

        try:
            await self._app({**scope, "trace": trace}, receive, noting)
        finally:
            status, seconds = (
                trace.error_status or (status if has_ended else HUNG_UP),
                time.monotonic() - trace.arrived_at,
            )
            self._metrics.requests.labels(route, status).inc()
            if status == 200:
                self._metrics.duration.observe(seconds)
            log.info("%s ended with %d after %.3f s", route, status, seconds, extra={"request_id": trace.request_id})
