"""The HTTP shell of all three servers: the socket, the common routes, and clients that hang up."""

import asyncio
import ipaddress
import os
import socket
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from transom import TransomError

SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


def listen(host: str, port: int) -> socket.socket:
    """Take the port before anything slow happens, so that a clash shows at once."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise TransomError(f"cannot listen on {host} port {port}: {os_cause(error)}") from None


def os_cause(error: Exception) -> str:
    """The system's own words for an error, which Python's wrappers tend to bury."""
    number = getattr(error, "errno", None) or 0
    return os.strerror(number) if number > 0 else str(error)


def url_of(listener: socket.socket, has_tls: bool = False) -> str:
    """A URL at which this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if has_tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def add_probes(
    app: FastAPI, registry: CollectorRegistry, is_live: Callable[[], bool], unready: Callable[[], str | None]
) -> None:
    """Add /live, /health and /metrics. `unready` says why the server cannot serve, if it cannot."""
    ProcessCollector(registry=registry)

    @app.get("/live")
    async def live() -> Response:
        return JSONResponse({"status": "ok"}) if is_live() else JSONResponse({"status": "stalled"}, 503)

    @app.get("/health")
    async def health() -> Response:
        reason = unready()
        return JSONResponse({"status": reason or "ok"}, 503 if reason else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


class GeneratorResponse(StreamingResponse):
    """Closes its generator however the response ends, so that the work behind it stops at once."""

    def __init__(self, chunks: AsyncGenerator[bytes], media_type: str) -> None:
        super().__init__(chunks, media_type=media_type)
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._chunks):
            await self.stream_response(send)


class RequestGuard:
    """Bounds a request's body, and cancels its handler when the client hangs up."""

    def __init__(self, app: ASGIApp, max_body_bytes: int, too_large: Response) -> None:
        self._app, self._max_body_bytes, self._too_large = app, max_body_bytes, too_large

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if int(dict(scope["headers"]).get(b"content-length", 0)) > self._max_body_bytes:
            return await self._too_large(scope, receive, send)
        body, more = bytearray(), True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > self._max_body_bytes:
                return await self._too_large(scope, receive, send)
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": bytes(body)})
        handler = asyncio.ensure_future(self._app(scope, replay.get, send))
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([handler, hang_up], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            pass  # The server is stopping, and would log a traceback for each open request.
        finally:
            hang_up.cancel()
            handler.cancel()
        if handler.done():
            handler.result()
        return None
