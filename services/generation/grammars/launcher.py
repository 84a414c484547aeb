"""Starts grammar processes for a worker, and the fork server when they need one."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import msgpack

# Each takes a few megabytes and a descriptor. Further grammars wait for one to end.
MAX_PROCESSES = 256
_FORK_SERVER = "transom.services.generation.grammars.fork_server"
_READ_BYTES = 1 << 20


class Connection:
    """A worker's end of the socket to a grammar process. `messages.py` says what travels on it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._received = msgpack.Unpacker()

    def send(self, *messages: tuple[object, ...]) -> None:
        if not self._writer.is_closing():
            self._writer.write(b"".join(map(msgpack.packb, messages)))

    async def receive(self) -> Any:
        """Return the next message. Raises ConnectionError if the process has ended."""
        while True:
            for message in self._received:
                return message
            data = await self._reader.read(_READ_BYTES)
            if not data:
                raise ConnectionResetError
            self._received.feed(data)


class Launcher:
    """A worker that never sees a grammar has no fork server, and never loads the tokenizer."""

    def __init__(self, folder: Path, end_tokens: Sequence[int]) -> None:
        self._arguments = [str(folder), *map(str, end_tokens)]
        self._places = asyncio.Semaphore(MAX_PROCESSES)
        self._fork_server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    @asynccontextmanager
    async def launch(self) -> AsyncIterator[Connection]:
        """Start a grammar process, which ends soon after the block does, whatever it is doing."""
        async with self._places:
            ours, theirs = socket.socketpair()
            with ours:
                with theirs:
                    socket.send_fds(self._control_socket(), [b"."], [theirs.fileno()])
                reader, writer = await asyncio.open_unix_connection(sock=ours, limit=_READ_BYTES)
                try:
                    yield Connection(reader, writer)
                finally:
                    writer.transport.abort()

    def close(self) -> None:
        """End the fork server, and with it all grammar processes."""
        if self._fork_server is not None:
            process, control = self._fork_server
            self._fork_server = None
            control.close()
            process.kill()
            process.wait()

    def _control_socket(self) -> socket.socket:
        if self._fork_server is None or self._fork_server[0].poll() is not None:
            self.close()
            self._fork_server = self._start_fork_server()
        return self._fork_server[1]

    def _start_fork_server(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        """The kernel kills the server when the calling thread ends, so that must be the event loop's."""
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        command = [sys.executable, "-P", "-m", _FORK_SERVER, str(os.getpid()), str(theirs.fileno()), *self._arguments]
        # The server and its forks inherit the blocked signals, and so keep serving while the worker drains.
        blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
        try:
            with theirs:
                return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]), ours
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)
