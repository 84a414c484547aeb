"""A pipe between two processes of one router or worker. Both ends are ours, so it carries pickles."""

import asyncio
import itertools
import logging
import pickle
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple, Self

log = logging.getLogger(__name__)

# Room for snapshots of the caches of many large workers.
MAX_UNSENT_BYTES = 1 << 30
_HEADER_BYTES = 4


class _Question(NamedTuple):
    number: int
    arguments: tuple[object, ...]


class _Answer(NamedTuple):
    number: int
    content: Any


class Pipe:
    """One end. It sends messages in order, and can ask the other end for something, such as its metrics."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._question_numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        connect = asyncio.open_unix_connection if end.family == socket.AF_UNIX else asyncio.open_connection
        return cls(*await connect(sock=end))

    def send(self, message: object) -> None:
        """Send without waiting. If the other end has long stopped reading, this breaks the pipe."""
        transport = self._writer.transport
        if transport.is_closing():
            return
        if transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            log.error("another of this server's processes has stopped reading")
            transport.abort()
            return
        data = pickle.dumps(message)
        transport.write(len(data).to_bytes(_HEADER_BYTES, "little") + data)

    async def ask(self, *arguments: object) -> Any:
        """Return the other end's `answer` to these. If that end has gone, this waits until it is cancelled."""
        number = next(self._question_numbers)
        self._answers[number] = asyncio.get_running_loop().create_future()
        self.send(_Question(number, arguments))
        try:
            return await self._answers[number]
        finally:
            del self._answers[number]

    async def listen(self, on_message: Callable[[Any], None], answer: Callable[..., Awaitable[object]]) -> None:
        """Handle what the other end sends, until the pipe breaks."""

        async def reply(number: int, arguments: tuple[object, ...]) -> None:
            self.send(_Answer(number, await answer(*arguments)))

        async with asyncio.TaskGroup() as replies:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    match await self._receive():
                        case _Question(number, arguments):
                            replies.create_task(reply(number, arguments))
                        case _Answer(number, content):
                            self._deliver(number, content)
                        case message:
                            on_message(message)

    async def _receive(self) -> Any:
        header = await self._reader.readexactly(_HEADER_BYTES)
        data = await self._reader.readexactly(int.from_bytes(header, "little"))
        return pickle.loads(data)

    def _deliver(self, number: int, content: Any) -> None:
        waiting = self._answers.get(number)
        if waiting is not None and not waiting.done():
            waiting.set_result(content)
