"""A load client that takes next to no processor time, for measurements in which it shares the servers' cores."""

import json
import socket
import time
from contextlib import ExitStack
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
    with ExitStack() as stack:
        readers = []
        for index in range(streams):
            body = {"prompt": random_prompt(prompt_tokens, seed=index), "max_tokens": tokens, "temperature": 0}
            body |= {"stream": True, "ignore_eos": True} | fields
            connection = stack.enter_context(_post(url, "/v1/completions", body))
            readers.append(_EventCounter(connection))

        unfinished = readers
        while unfinished:
            time.sleep(SWEEP_SECONDS)
            for reader in unfinished:
                reader.read()
            unfinished = [reader for reader in unfinished if not reader.has_ended]

    for reader in readers:
        # The last event is [DONE].
        assert reader.events == tokens + 1, f"{reader.events} events, ending in {reader.last_read[-500:]}"


def _post(url, path, body):
    address = urlsplit(url)
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(content)}\r\nConnection: close\r\n"
    connection = socket.create_connection((address.hostname, address.port))
    connection.sendall(f"{head}\r\n{content}".encode())
    connection.setblocking(False)
    return connection


class _EventCounter:
    """Counts the events of a response without parsing it. HTTP ends its lines in CR LF, and an event in LF LF."""

    def __init__(self, connection):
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
