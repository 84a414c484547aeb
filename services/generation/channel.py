"""A generation worker's end of a channel from a router. `proto/channel.py` pictures the protocol."""

import asyncio
import logging
import time
from collections.abc import Callable

from starlette.types import Receive, Send

from transom.proto.channel import CancelStream, MoveStream, OpenStream, PackedTokens, StepOutputs, StreamOutput
from transom.proto.codec import Message, ProtocolError, decode
from transom.proto.generate import (
    KEEP_ALIVE_SECONDS,
    Failure,
    FrameSplitter,
    KeepAlive,
    Output,
    ends_stream,
    frame,
)
from transom.services.engine.loop import StepLoop
from transom.services.generation.generator import TokenGenerator
from transom.services.generation.opening import Opening, StreamHandle
from transom.services.generation.outlet import PlainTokens
from transom.services.generation.validation import RejectedError
from transom.services.server.serving import Drain

log = logging.getLogger(__name__)

MAX_UNSENT_BYTES = 32 << 20
_TICK_SECONDS = 0.1

ReadRequest = Callable[[bytes], Opening]
"""Decodes and checks a request, and starts to compile its grammar. It raises ProtocolError or RejectedError."""


class Channel:
    """Opens and cancels streams as a router asks, and is the `Outlet` of them all.

    The outputs of one turn of the event loop, and so of one step, leave as one frame.
    """

    def __init__(self, generator: TokenGenerator, loop: StepLoop, drain: Drain, read_request: ReadRequest) -> None:
        self._generator = generator
        self._loop = loop
        self._drain = drain
        self._read_request = read_request
        # A stream is in the first while its request is being read, and then in the second.
        self._openings: dict[int, asyncio.Task[None]] = {}
        self._streams: dict[int, StreamHandle] = {}
        self._to_offer: set[int] = set()
        """Of the first, those that the router has asked to move."""
        self._parts: list[PackedTokens | StreamOutput] = []
        self._unsent = bytearray()
        self._has_unsent = asyncio.Event()
        self._last_frame_at = time.monotonic()
        self._is_closed = False

    async def serve(self, receive: Receive, send: Send) -> None:
        """Read the request's body and write the response's, until either side closes the channel."""
        try:
            async with asyncio.TaskGroup() as tasks:
                reading = tasks.create_task(self._read(receive, tasks))
                ticking = tasks.create_task(self._tick())
                await self._write(send)
                reading.cancel()
                ticking.cancel()
        finally:
            self._close()

    def send(self, stream_id: int, output: Output) -> None:
        if ends_stream(output):
            self._streams.pop(stream_id, None)
        self._add_part(StreamOutput(stream_id=stream_id, output=output))

    def send_plain(self, tokens: PlainTokens) -> None:
        self._add_part(PackedTokens.pack(tokens.stream_ids, tokens.ids, tokens.logprobs))

    async def _read(self, receive: Receive, tasks: asyncio.TaskGroup) -> None:
        splitter = FrameSplitter()
        try:
            while True:
                event = await receive()
                if self._is_closed:
                    return
                for data in splitter.split(event.get("body", b"")):
                    self._on_message(decode(data, OpenStream, CancelStream, MoveStream), tasks)
                if not event.get("more_body"):
                    self._close()
                    return
        except ProtocolError as error:
            self._close(str(error))

    def _on_message(self, message: Message, tasks: asyncio.TaskGroup) -> None:
        match message:
            case OpenStream(stream_id=stream_id, request=request):
                if stream_id in self._openings or stream_id in self._streams:
                    raise ProtocolError(f"stream {stream_id} is already open")
                self._openings[stream_id] = tasks.create_task(self._open(stream_id, request))
            case CancelStream(stream_id=stream_id):
                self._cancel(stream_id)
            case MoveStream(stream_id=stream_id) if stream_id in self._streams:
                self._streams[stream_id].offer()
            case MoveStream(stream_id=stream_id) if stream_id in self._openings:
                self._to_offer.add(stream_id)

    async def _open(self, stream_id: int, data: bytes) -> None:
        """Submit a request, or refuse it. This is a task, since a grammar can take long to compile."""
        try:
            opening = self._read_request(data)
            del data  # It has a copy of the grammar's text.
            await self._accept(stream_id, opening)
        except RejectedError as error:
            self.send(stream_id, error.failure())
        except ProtocolError as error:
            self.send(stream_id, Failure(reason=str(error), is_requests_fault=True))
        except Exception as error:  # one request must not take the channel's others with it
            log.exception("a request could not be read")
            self.send(stream_id, Failure(reason=f"the worker failed with {type(error).__name__}; its log has more"))
        else:
            self._streams[stream_id] = opening.submit(self._generator, self._loop, self, stream_id)
            if stream_id in self._to_offer:
                self._streams[stream_id].offer()
            self._loop.notify()
        del self._openings[stream_id]
        self._to_offer.discard(stream_id)

    async def _accept(self, stream_id: int, opening: Opening) -> None:
        try:
            await opening.until_ready()
            self._add_part(StreamOutput(stream_id=stream_id, output=None))
            # The acceptance leaves first. Should the request kill this worker, the router then knows that it ran.
            await asyncio.sleep(0)
        except BaseException:
            opening.abandon()
            raise

    def _cancel(self, stream_id: int) -> None:
        """Stop a stream, unless it has just ended by itself."""
        if stream_id in self._openings:
            self._openings.pop(stream_id).cancel()
            self._to_offer.discard(stream_id)
        elif stream_id in self._streams:
            self._streams.pop(stream_id).end()
            self._loop.notify()

    def _add_part(self, part: PackedTokens | StreamOutput) -> None:
        if not self._parts:
            asyncio.get_running_loop().call_soon(self._flush)
            self._has_unsent.set()  # so the writer runs right after the flush, and not a turn later
        self._parts.append(part)

    def _flush(self) -> None:
        parts, self._parts = self._parts, []
        if len(self._unsent) > MAX_UNSENT_BYTES:
            # Pausing its streams instead would keep their blocks from other routers.
            self._close(f"the router reads too slowly: it is over {MAX_UNSENT_BYTES} bytes behind")
        else:
            self._queue_frame(StepOutputs(parts=tuple(parts)))

    def _queue_frame(self, message: Message) -> None:
        if not self._is_closed:
            self._unsent += frame(message)
            self._last_frame_at = time.monotonic()
            self._has_unsent.set()

    async def _write(self, send: Send) -> None:
        has_more = True
        while has_more:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            body = bytes(self._unsent)
            self._unsent.clear()
            has_more = not self._is_closed
            await send({"type": "http.response.body", "body": body, "more_body": has_more})

    async def _tick(self) -> None:
        while not self._is_closed:
            await asyncio.sleep(_TICK_SECONDS)
            is_idle = not (self._openings or self._streams or self._parts)
            is_silent = time.monotonic() - self._last_frame_at >= KEEP_ALIVE_SECONDS
            if is_idle and self._drain.has_given_notice:
                self._close()
            # A stalled worker stays silent, so that the router fails its streams over.
            elif is_silent and self._loop.is_live:
                self._queue_frame(KeepAlive())

    def _close(self, fault: str | None = None) -> None:
        """End all streams at once, and the response as soon as the router has read what is queued."""
        if self._is_closed:
            return
        if fault is not None:
            log.warning("closing a router's channel: %s", fault)
            self._queue_frame(Failure(reason=fault))
        self._is_closed = True
        self._has_unsent.set()
        for stream_id in [*self._openings, *self._streams]:
            self._cancel(stream_id)
