"""A worker's port while it loads."""

import socket

import httpx

from support.waiting import PATIENCE_SECONDS
from transom.proto.codec import decode
from transom.proto.generate import Failure
from transom.services.server.sockets import listen, url_of
from transom.services.server.unavailable import unavailable_while_loading


def test_a_silent_client_holds_up_no_other_and_is_answered_when_loading_ends():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()) as silent:
        with unavailable_while_loading(listener, PATIENCE_SECONDS):
            answer = httpx.post(url_of(listener), content=bytes(10**7), timeout=PATIENCE_SECONDS)
        assert (answer.status_code, decode(answer.content, Failure).reason) == (503, "it is loading")
        assert silent.recv(12) == b"HTTP/1.1 503"


def test_a_silent_client_is_ended_after_the_timeout():
    with (
        listen("127.0.0.1", 0) as listener,
        unavailable_while_loading(listener, 0.05),
        socket.create_connection(listener.getsockname(), PATIENCE_SECONDS) as silent,
    ):
        assert silent.recv(1) == b""
