"""Carries attempts to generation workers: all on one channel, or each in a request if the worker has no channels."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator

import aiohttp

from transom.proto.capabilities import Capability
from transom.proto.channel import (
    CHANNEL_PATH,
    CancelStream,
    MoveStream,
    OpenStream,
    PackedTokens,
    StepOutputs,
    StreamOutput,
)
from transom.proto.codec import MAX_MESSAGE_BYTES, ProtocolError, decode, encode
from transom.proto.generate import Failure, FrameSplitter, GenerateRequest, KeepAlive, PromptScores, Token, frame
from transom.services.router.fleet.attempt import Attempt
from transom.services.router.fleet.health import WORKER_FAULTS
from transom.services.router.fleet.members import Member

# A worker that has left the fleet may live on, and would keep its channel alive for ever.
IDLE_CHANNEL_SECONDS = 60.0


class Connections:
    """Opens a channel to a worker when an attempt first needs one, and again whenever it has closed."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._channels: dict[str, Channel] = {}
        self._attempts: set[Attempt] = set()

    async def run(self, attempt: Attempt) -> None:
        """Send the attempt's request, and return when it is over. Cancelling this cancels it on the worker."""
        worker = attempt.worker
        self._attempts.add(attempt)
        try:
            if attempt.request.can_move or (worker.info is not None and worker.info.can(Capability.CHANNEL)):
                await self._channel_to(worker.address).run(attempt)
            else:
                await _post_generate(self._session, attempt)
        finally:
            self._attempts.remove(attempt)

    def move_streams_off(self, member: Member) -> None:
        """Ask a worker that is leaving to offer its streams. Those that it has yet to accept are asked for then."""
        if member.address in self._channels:
            self._channels[member.address].ask_for_offers()

    def stop_streams_on(self, member: Member) -> None:
        """End the attempts on a worker that has left, so that they go on at others."""
        for attempt in self._attempts:
            if attempt.worker is member:
                attempt.is_over.set()

    def _channel_to(self, address: str) -> "Channel":
        if address not in self._channels or self._channels[address].is_closed:
            self._channels = {known: channel for known, channel in self._channels.items() if not channel.is_closed}
            self._channels[address] = Channel(self._session, address)
        return self._channels[address]


class Channel:
    """The router's end of a channel, which `proto/channel.py` pictures. Its loss is that of all its attempts."""

    def __init__(self, session: aiohttp.ClientSession, address: str) -> None:
        self.is_closed = False
        self._session = session
        self._url = address + CHANNEL_PATH
        self._stream_ids = itertools.count()
        self._attempts: dict[int, Attempt] = {}
        self._last_used_at = time.monotonic()
        # At most three frames for each attempt, and only until the worker has been silent for too long.
        self._unsent = bytearray()
        # Those with tiles are encoded one at a time, when the socket has room. Other frames pass between them.
        self._unopened: dict[int, Attempt] = {}
        self._has_unsent = asyncio.Event()
        self._task = asyncio.create_task(self._keep_open())

    async def run(self, attempt: Attempt) -> None:
        stream_id = next(self._stream_ids)
        if attempt.request.tiles:
            self._unopened[stream_id] = attempt
            self._has_unsent.set()
        else:
            try:
                self._send(_opening_frame(stream_id, attempt.request))
            except ProtocolError as error:
                attempt.on_output(_too_large(error))
                return
        self._attempts[stream_id] = attempt
        try:
            await attempt.is_over.wait()
        finally:
            del self._attempts[stream_id]
            self._last_used_at = time.monotonic()
            is_opened = self._unopened.pop(stream_id, None) is None
            if is_opened and not attempt.is_ended_by_worker:
                self._send(frame(CancelStream(stream_id=stream_id)))

    def ask_for_offers(self) -> None:
        for stream_id, attempt in self._attempts.items():
            if attempt.is_accepted:
                self._ask_for_offer_if_leaving(stream_id, attempt)

    def _ask_for_offer_if_leaving(self, stream_id: int, attempt: Attempt) -> None:
        if attempt.request.can_move and attempt.worker.is_leaving:
            self._send(frame(MoveStream(stream_id=stream_id)))

    def _send(self, data: bytes) -> None:
        self._unsent += data
        self._has_unsent.set()

    async def _request_body(self) -> AsyncGenerator[bytes]:
        while True:
            if not self._unopened:
                await self._has_unsent.wait()
            self._has_unsent.clear()
            if self._unsent:
                data = bytes(self._unsent)
                self._unsent.clear()
                yield data
            if self._unopened:
                stream_id = next(iter(self._unopened))
                attempt = self._unopened.pop(stream_id)
                try:
                    yield await asyncio.to_thread(_opening_frame, stream_id, attempt.request)
                except ProtocolError as error:
                    attempt.on_output(_too_large(error))
                del attempt  # or its tiles would stay until the next one with any

    async def _keep_open(self) -> None:
        fault: Exception = aiohttp.ServerDisconnectedError()
        try:
            await self._read_until_idle()
        except WORKER_FAULTS as error:
            fault = error
        finally:
            self.is_closed = True
            for attempt in self._attempts.values():
                attempt.on_fault(fault)

    async def _read_until_idle(self) -> None:
        # The session's own limit on silence starts only when a request's body has ended, and this one never does.
        silence_seconds = self._session.timeout.sock_read
        async with asyncio.timeout(silence_seconds):
            response = await self._session.post(self._url, data=self._request_body(), allow_redirects=False)
        try:
            if response.status != 200:
                raise ProtocolError(decode(await response.read(), Failure).reason)
            splitter = FrameSplitter()
            while self._attempts or time.monotonic() - self._last_used_at < IDLE_CHANNEL_SECONDS:
                async with asyncio.timeout(silence_seconds):
                    data = await _read_some(response)
                for message in splitter.split(data):
                    self._on_frame(message)
        finally:
            response.close()

    def _on_frame(self, data: bytes) -> None:
        match decode(data, StepOutputs, KeepAlive, Failure):
            case StepOutputs(parts=parts):
                for part in parts:
                    if isinstance(part, PackedTokens):
                        self._on_tokens(part)
                    else:
                        self._on_output(part)
            case Failure(reason=reason):
                raise ProtocolError(reason)

    def _on_tokens(self, tokens: PackedTokens) -> None:
        for stream_id, token_id, logprob in tokens.unpack():
            attempt = self._attempts.get(stream_id)
            if attempt is not None:
                attempt.on_plain_token(token_id, logprob)

    def _on_output(self, part: StreamOutput) -> None:
        attempt = self._attempts.get(part.stream_id)
        if attempt is None:
            return
        if part.output is None:
            attempt.on_accepted()
            self._ask_for_offer_if_leaving(part.stream_id, attempt)
        else:
            attempt.on_output(part.output)


def _opening_frame(stream_id: int, request: GenerateRequest) -> bytes:
    data = frame(OpenStream(stream_id=stream_id, request=encode(request)))
    # The worker would close the channel over it, under all the other streams.
    if len(data) > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"its message has {len(data)} bytes; the limit is {MAX_MESSAGE_BYTES}")
    return data


def _too_large(error: ProtocolError) -> Failure:
    return Failure(reason=f"the request is too large for a worker: {error}", is_requests_fault=True)


async def _post_generate(session: aiohttp.ClientSession, attempt: Attempt) -> None:
    """Run an attempt as a `POST /generate`, which closing the connection cancels."""
    try:
        url = f"{attempt.worker.address}/generate"
        async with session.post(url, data=encode(attempt.request), allow_redirects=False) as response:
            if response.status == 200:
                attempt.on_accepted()
                await _read_outputs(response, attempt)
                return
            reason = decode(await response.read(), Failure).reason
            if response.status not in (400, 413):
                raise ProtocolError(reason)
            attempt.on_output(Failure(reason=reason, is_requests_fault=True))
    except WORKER_FAULTS as error:
        attempt.on_fault(error)


async def _read_outputs(response: aiohttp.ClientResponse, attempt: Attempt) -> None:
    splitter = FrameSplitter()
    while not attempt.is_over.is_set():
        for data in splitter.split(await _read_some(response)):
            output = decode(data, Token, PromptScores, Failure, KeepAlive)
            if isinstance(output, Token | PromptScores | Failure):
                attempt.on_output(output)
    if attempt.is_finished:
        await response.read()  # to its end, so that the connection can be used again


async def _read_some(response: aiohttp.ClientResponse) -> bytes:
    """Read what has arrived of a response that must not end yet."""
    data = await response.content.readany()
    if not data:
        raise aiohttp.ServerDisconnectedError
    return data
