"""Reads a request's body within the limits, before its handler runs."""

import asyncio
from collections.abc import Collection

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from transom.services.server.reading.budget import LARGE_BODY_BYTES, BodiesFullError, HeldBody
from transom.services.server.reading.limits import ReadLimits, Reason


class _DisconnectedError(Exception):
    pass


class RequestGuard:
    """ASGI middleware that bounds bodies in size, time and sum, and cancels a handler if its client disconnects.

    A body counts until its handler calls `scope["release_body"]()`, or else until the response begins. The handlers
    of `duplex_paths`, whose bodies have no end, must see to all this themselves.
    """

    def __init__(self, app: ASGIApp, limits: ReadLimits, duplex_paths: Collection[str] = ()) -> None:
        self._app = app
        self._limits = limits
        self._duplex_paths = duplex_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in self._duplex_paths:
            await self._app(scope, receive, send)
            return
        # A request without a deadline has arrived whole, behind another on its connection.
        timer = asyncio.timeout_at(scope.get("read_deadline"))
        body = HeldBody(self._limits.budget, interrupt=lambda: None if timer.expired() else timer.reschedule(0))
        try:
            reason = await self._read(scope, receive, body, timer)
            if reason is None:
                await self._handle_until_disconnect(scope, body, receive, send)
        except _DisconnectedError:
            return
        finally:
            body.release()
        if reason is not None:
            await self._limits.refuse(reason, scope["path"])(scope, receive, send)

    async def _read(self, scope: Scope, receive: Receive, body: HeldBody, timer: asyncio.Timeout) -> Reason | None:
        """Fill `body`, or return why the request is refused."""
        most_bytes = self._limits.max_body_bytes
        declared_bytes = int(dict(scope["headers"]).get(b"content-length", 0))
        if declared_bytes > most_bytes:
            return "body_too_large"
        try:
            async with timer:
                has_more = True
                while has_more:
                    if max(declared_bytes, body.size) > LARGE_BODY_BYTES and not body.has_reservation:
                        # The other half of the time is for sending it, after which its client can read a refusal.
                        await body.reserve(declared_bytes or most_bytes, self._limits.timeout_seconds / 2)
                    has_more = await _receive_into(body, receive)
                    if body.size > most_bytes:
                        return "body_too_large"
        except BodiesFullError:
            return "bodies_full"
        except TimeoutError:
            return "bodies_full" if body.is_given_up else "read_timeout"
        return "bodies_full" if body.is_given_up else None

    async def _handle_until_disconnect(self, scope: Scope, body: HeldBody, receive: Receive, send: Send) -> None:
        async def release_and_send(message: Message) -> None:
            body.release()
            await send(message)

        # The handler reads the body from a queue. All that `receive` can still bring is the disconnect.
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body.finish()})
        scope["release_body"] = body.release
        handler = asyncio.ensure_future(self._app(scope, replay.get, release_and_send))
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([handler, disconnect], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            pass  # The server is stopping, and would log a traceback for each open request.
        finally:
            disconnect.cancel()
            handler.cancel()
        if handler.done():
            handler.result()  # Raises the handler's exception, if it had one.


async def _receive_into(body: HeldBody, receive: Receive) -> bool:
    """Return whether more is to come."""
    message = await receive()
    if message["type"] == "http.disconnect":
        raise _DisconnectedError
    if message.get("body"):
        body.add(message["body"])
    return bool(message.get("more_body"))
