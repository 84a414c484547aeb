"""A load client that takes next to no processor time, for measurements in which it shares the servers' cores."""

import json
import socket
import time
from contextlib import ExitStack
from functools import partial
from urllib.parse import urlsplit

from support.checkpoints import random_prompt
from support.waiting import PATIENCE_SECONDS

# A read costs the same for one event as for ten, so they are left to gather in the kernel for this long.
SWEEP_SECONDS = 0.1
READ_BYTES = 1 << 16


def stream_completions(url, streams, tokens, prompt_tokens=8, **fields):
    """Stream `streams` greedy completions of `tokens` tokens at once, and return when all have ended.

    `fields` are added to each request's body. It fails unless every stream has an event for each token.
    """
    address = urlsplit(url)
    body = {"max_tokens": tokens, "temperature": 0, "stream": True, "ignore_eos": True} | fields
    requests = [_post(address, body | {"prompt": random_prompt(prompt_tokens, seed)}) for seed in range(streams)]
    with ExitStack() as stack:
        # All connect first, as from a pool: a busy server accepts one connection in each turn of its event loop.
        connect = partial(socket.create_connection, (address.hostname, address.port))
        connections = [stack.enter_context(connect()) for _ in requests]
        time.sleep(SWEEP_SECONDS)
        for connection, request in zip(connections, requests, strict=True):
            connection.sendall(request)
        readers = list(map(_EventCounter, connections))

        unfinished = readers
        while unfinished:
            time.sleep(SWEEP_SECONDS)
            for reader in unfinished:
                reader.read()
            unfinished = [reader for reader in unfinished if not reader.has_ended]

    for reader in readers:
        # The last event is [DONE].
        assert reader.events == tokens + 1, f"{reader.events} events, ending in {reader.last_read[-500:]}"


def _post(address, body):
    content = json.dumps(body)
    headers = f"Host: {address.netloc}\r\nContent-Length: {len(content)}\r\nConnection: close\r\n"
    return f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n{content}".encode()


class _EventCounter:
    """Counts the events of a response without parsing it. HTTP ends its lines in CR LF, and an event in LF LF."""

    def __init__(self, connection):
        connection.setblocking(False)
        self.has_ended = False
        self.last_read = b""
        self._connection = connection
        self._bare_line_feeds = 0
        self._heard_at = time.monotonic()

    @property
    def events(self):
        return self._bare_line_feeds // 2

    def read(self):
        """Take all that has arrived."""
        while True:
            try:
                data = self._connection.recv(READ_BYTES)
            except BlockingIOError:
                assert time.monotonic() - self._heard_at < PATIENCE_SECONDS, "a stream has gone silent"
                return
            self.has_ended = not data
            self.last_read = data or self.last_read
            self._heard_at = time.monotonic()
            self._bare_line_feeds += data.count(b"\n") - data.count(b"\r")
            if len(data) < READ_BYTES:
                return
