"""TCP connections between a worker's machines. Each begins with both ends proving that they know the cluster token.

    called:  greeting, its nonce                       a proof of both nonces, or zeros if the caller's was wrong
    caller:                       its nonce, a proof of both

The token never travels, and a proof is of no use for another call or in the other direction.
"""

import asyncio
import hmac
import logging
import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import NoReturn

from transom import TransomError
from transom.proto.codec import M, Message, ProtocolError, decode, encode

log = logging.getLogger(__name__)

ANSWER_SECONDS = 20.0
CALL_ERRORS = (OSError, ProtocolError)
"""What a call raises if its other end is absent, silent or not a worker."""

_GREETING = b"transom ranks 1\n"
_NONCE_BYTES = 32
_PROOF_BYTES = 32
_LENGTH_BYTES = 4
_MAX_MESSAGE_BYTES = 4 << 20
_ACCEPT_AGAIN_SECONDS = 0.1


class WrongTokenError(TransomError):
    pass


def frame(message: Message) -> bytes:
    body = encode(message)
    return len(body).to_bytes(_LENGTH_BYTES, "little") + body


async def send(connection: socket.socket, message: Message) -> None:
    await asyncio.get_running_loop().sock_sendall(connection, frame(message))


async def receive(connection: socket.socket, *kinds: type[M]) -> M:
    """It reads nothing beyond the message, so the socket can then be handed on."""
    length = int.from_bytes(await _read(connection, _LENGTH_BYTES), "little")
    if length > _MAX_MESSAGE_BYTES:
        raise ProtocolError(f"the message has {length} bytes; the limit is {_MAX_MESSAGE_BYTES}")
    return decode(await _read(connection, length), *kinds)


async def call(host: str, port: int, secret: bytes) -> socket.socket:
    loop = asyncio.get_running_loop()
    connection = await asyncio.to_thread(socket.create_connection, (host, port), ANSWER_SECONDS)
    with ExitStack() as on_failure:
        on_failure.callback(connection.close)
        _prepare(connection)
        async with asyncio.timeout(ANSWER_SECONDS):
            if await _read(connection, len(_GREETING)) != _GREETING:
                raise ProtocolError("what listens there is not a Transom worker's first machine")
            theirs = await _read(connection, _NONCE_BYTES)
            ours = secrets.token_bytes(_NONCE_BYTES)
            await loop.sock_sendall(connection, ours + _proof(secret, b"caller", theirs, ours))
            proof = await _read(connection, _PROOF_BYTES)
        if not hmac.compare_digest(proof, _proof(secret, b"called", theirs, ours)):
            raise WrongTokenError(f"the machine at {host} has another --cluster-token; give all machines the same")
        on_failure.pop_all()
    return connection


async def answer_calls(
    listener: socket.socket, secret: bytes, kind: type[M], on_call: Callable[[socket.socket, M], None]
) -> NoReturn:
    """Pass on each caller that knows the secret, with its first message. No caller holds up another."""

    async def answer(connection: socket.socket, host: str) -> None:
        with ExitStack() as on_failure:
            on_failure.callback(connection.close)
            try:
                async with asyncio.timeout(ANSWER_SECONDS):
                    await _check_caller(connection, secret)
                    message = await receive(connection, kind)
            except (WrongTokenError, ProtocolError) as error:
                log.warning("refused a call from %s: %s", host, error)
                return
            except OSError:
                return
            on_failure.pop_all()
        on_call(connection, message)

    listener.setblocking(False)
    async with asyncio.TaskGroup() as tasks:
        while True:
            try:
                connection, address = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # Such as a lack of descriptors, which silent callers give back in time.
                await asyncio.sleep(_ACCEPT_AGAIN_SECONDS)
            else:
                tasks.create_task(answer(connection, address[0]))
    raise AssertionError("unreachable")


async def _check_caller(connection: socket.socket, secret: bytes) -> None:
    loop = asyncio.get_running_loop()
    _prepare(connection)
    ours = secrets.token_bytes(_NONCE_BYTES)
    await loop.sock_sendall(connection, _GREETING + ours)
    theirs = await _read(connection, _NONCE_BYTES)
    proof = await _read(connection, _PROOF_BYTES)
    if not hmac.compare_digest(proof, _proof(secret, b"caller", ours, theirs)):
        await loop.sock_sendall(connection, bytes(_PROOF_BYTES))
        raise WrongTokenError("it does not have this machine's --cluster-token")
    await loop.sock_sendall(connection, _proof(secret, b"called", ours, theirs))


def _proof(secret: bytes, side: bytes, nonce_of_called: bytes, nonce_of_caller: bytes) -> bytes:
    return hmac.digest(secret, _GREETING + side + nonce_of_called + nonce_of_caller, "sha256")


def _prepare(connection: socket.socket) -> None:
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


async def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = await asyncio.get_running_loop().sock_recv(connection, size - len(data))
        if not more:
            raise ConnectionResetError("the connection was closed")
        data += more
    return data
