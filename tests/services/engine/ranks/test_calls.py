"""The connections between a worker's machines, on loopback."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

from transom.proto.codec import ProtocolError
from transom.services.engine.ranks.calls import WrongTokenError, answer_calls, call, send
from transom.services.engine.ranks.meeting import WireCall

SECRET = b"a cluster token"


@asynccontextmanager
async def answering():
    """Yields the address, and a queue of the messages that have been let through."""
    messages = asyncio.Queue()

    def take(connection, message):
        connection.close()
        messages.put_nowait(message)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(answer_calls(listener, SECRET, WireCall, take))
        yield listener.getsockname(), messages
        task.cancel()
        await asyncio.wait([task])


async def assert_first_to_get_through(address, messages):
    with await call(*address, SECRET) as connection:
        await send(connection, WireCall(index=7))
        assert await messages.get() == WireCall(index=7)


@pytest.mark.parametrize("secret", [b"another", b""])
async def test_a_caller_with_another_token_is_told_so_and_the_next_gets_through(secret, caplog):
    async with answering() as (address, messages):
        with pytest.raises(WrongTokenError, match="has another --cluster-token"):
            await call(*address, secret)
        await assert_first_to_get_through(address, messages)
    assert "refused a call from 127.0.0.1: it does not have this machine's --cluster-token" in caplog.text


async def test_clients_of_other_protocols_and_silent_ones_hold_up_nobody():
    async with answering() as (address, messages):
        with socket.create_connection(address), socket.create_connection(address) as browser:
            browser.sendall(b"GET / HTTP/1.1\r\n" * 10)
            await assert_first_to_get_through(address, messages)


async def test_another_kind_of_server_on_the_port_is_not_taken_for_a_machine():
    def greet(_, writer):
        writer.write(b"220 this is a mail server\r\n")
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
        with pytest.raises(ProtocolError, match="not a Transom worker"):
            await call(*server.sockets[0].getsockname(), SECRET)
