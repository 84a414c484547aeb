"""The HTTP shell of all three servers: the common routes, and responses that stream."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Receive, Scope, Send

# The buckets of every latency histogram.
LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)

GatherMetrics = Callable[[], Awaitable[list[Metric]]]


class _Gathered(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def add_probes(
    app: FastAPI,
    registry: CollectorRegistry,
    is_live: Callable[[], bool],
    unready: Callable[[], str | None],
    gather_metrics: GatherMetrics | None = None,
) -> None:
    """Add the liveness probe /live, the readiness probe /health, and /metrics.

    `unready` returns the reason why the server cannot take requests, or None if it can. A server of several
    processes gives `gather_metrics`, and /metrics then reports that instead of this process's registry.
    """
    ProcessCollector(registry=registry)

    @app.get("/live")
    async def live() -> Response:
        if not is_live():
            return JSONResponse({"status": "stalled"}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/health")
    async def health() -> Response:
        reason = unready()
        if reason:
            return JSONResponse({"status": reason}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        collector = _Gathered(await gather_metrics()) if gather_metrics else registry
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)


def with_direct_send(app: ASGIApp) -> ASGIApp:
    """Let a GeneratorResponse send its chunks past all middleware, each layer of which would cost them a call."""

    async def outermost(scope: Scope, receive: Receive, send: Send) -> None:
        scope["direct_send"] = send
        await app(scope, receive, send)

    return outermost


class GeneratorResponse(StreamingResponse):
    """A streaming response that closes its generator however it ends, so that the work behind it stops at once.

    It then closes `cleanup`, if it is given one. Middleware sees the start and the end of the response, but no chunk.
    """

    def __init__(self, chunks: AsyncGenerator[bytes], media_type: str, cleanup: AsyncExitStack | None = None) -> None:
        super().__init__(chunks, media_type=media_type)
        self._chunks = chunks
        self._cleanup = cleanup or AsyncExitStack()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        direct_send = scope["direct_send"]
        async with self._cleanup, aclosing(self._chunks):
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            async for chunk in self._chunks:
                await direct_send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})


class DuplexResponse(Response):
    """A response that begins while its request's body is still coming. `converse` reads the one and writes the other.

    Its path must be among the `duplex_paths` of the RequestGuard.
    """

    def __init__(self, converse: Callable[[Receive, Send], Awaitable[None]], media_type: str) -> None:
        super().__init__(media_type=media_type)
        self._converse = converse
        # The request may be unfinished when the response ends, so no other can follow it.
        self.raw_headers = [(b"content-type", media_type.encode()), (b"connection", b"close")]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await self._converse(receive, send)
