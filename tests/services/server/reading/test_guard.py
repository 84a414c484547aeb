"""Which bodies are read, wait or are refused, and for how long they count."""

import asyncio
import tracemalloc

import pytest
from fastapi import Response

from transom.services.server.reading.budget import LARGE_BODY_BYTES, MAX_HELD_BYTES
from transom.services.server.reading.guard import RequestGuard
from transom.services.server.reading.limits import ReadLimits

LARGEST = bytes(16 << 20)
MEDIUM = bytes(LARGE_BODY_BYTES)
TOO_MANY = MAX_HELD_BYTES // len(MEDIUM)


class Client:
    """One request. Its handler reads the body, and then waits for ever."""

    def __init__(self, guard, body, is_finished, is_declared):
        self.inbox = asyncio.Queue()
        self.inbox.put_nowait({"type": "http.request", "body": body, "more_body": not is_finished})
        self.scope = {"type": "http", "path": "/", "headers": [(b"content-length", b"%d" % len(body))] * is_declared}
        self.sent = []
        self.task = asyncio.create_task(guard(self.scope, self.inbox.get, self._send))

    async def _send(self, message):
        self.sent.append(message)

    @property
    def state(self):
        if self.sent:
            return self.sent[0]["status"]
        if "send" in self.scope:
            return "handled"
        return "reading" if self.inbox.empty() else "waiting"


class Server:
    def __init__(self, timeout_seconds=1000):
        self.refusals = []
        self.clients = []
        limits = ReadLimits(
            timeout_seconds, len(LARGEST), lambda _, code, text: Response(text, code), self.refusals.append
        )
        self.guard = RequestGuard(self._handle, limits)

    async def _handle(self, scope, receive, send):
        await receive()
        scope["send"] = send
        await asyncio.Future()

    async def send(self, body, count=1, is_finished=True, is_declared=True):
        clients = [Client(self.guard, body, is_finished, is_declared) for _ in range(count)]
        self.clients += clients
        await settle()
        return clients


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def states(clients):
    return [client.state for client in clients]


async def test_large_bodies_wait_their_turn_and_smaller_ones_pass():
    server = Server()
    large = await server.send(LARGEST, 6, is_finished=False)
    assert states(large) == ["reading"] * 4 + ["waiting"] * 2
    for size in (10, 4 << 20):
        assert states(await server.send(bytes(size))) == ["handled"]
    server.clients[-1].scope["release_body"]()
    large[0].inbox.put_nowait({"type": "http.disconnect"})
    await settle()
    assert states(large[4:]) == ["reading", "waiting"]


async def test_a_body_of_unstated_length_waits_once_it_is_large():
    server = Server()
    clients = await server.send(MEDIUM + b" ", 5, is_finished=False, is_declared=False)
    for client in clients:
        client.inbox.put_nowait({"type": "http.request"})
    await settle()
    assert states(clients) == ["handled"] * 4 + ["waiting"]


async def test_a_large_body_that_gets_no_turn_is_told_to_try_again():
    server = Server(timeout_seconds=0.02)
    *_, last = await server.send(LARGEST, 5)
    await last.task
    assert (last.state, server.refusals) == (503, ["bodies_full"])
    assert (b"retry-after", b"1") in last.sent[0]["headers"]


async def test_the_oldest_unfinished_bodies_make_room_for_new_ones():
    server = Server()
    unfinished = await server.send(MEDIUM, TOO_MANY, is_finished=False)
    refused = len(server.refusals)
    assert 0 < refused < TOO_MANY / 10
    assert states(unfinished) == [503] * refused + ["reading"] * (TOO_MANY - refused)
    assert states(await server.send(MEDIUM)) == ["handled"]
    assert unfinished[refused].state == 503


@pytest.mark.parametrize("how", ["release_body", "the response begins", "the client leaves"])
async def test_a_body_counts_until_it_is_released_and_small_ones_pass_meanwhile(how):
    server = Server()
    first, *_, last = await server.send(MEDIUM, TOO_MANY)
    assert states([first, last, *await server.send(bytes(2000))]) == ["handled", 503, "handled"]
    if how == "release_body":
        first.scope["release_body"]()
        first.scope["release_body"]()
    elif how == "the response begins":
        await first.scope["send"]({"type": "http.response.start", "status": 200})
    else:
        first.inbox.put_nowait({"type": "http.disconnect"})
    await settle()
    assert states(await server.send(MEDIUM, 2)) == ["handled", 503]


async def test_no_copy_of_a_body_is_kept_while_its_handler_runs():
    tracemalloc.start()
    try:
        assert states(await Server().send(LARGEST)) == ["handled"]
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held_bytes < len(LARGEST) / 10
