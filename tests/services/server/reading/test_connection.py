"""Clients of a real router that are silent, slow or endless."""

import asyncio
import json
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from support.fleet import frozen
from support.servers import Forked, free_port, metrics
from support.waiting import PATIENCE_SECONDS, eventually
from transom.services.server.reading.limits import MAX_HEAD_BYTES, MAX_HEADERS, MAX_PIPELINED_REQUESTS

TIMEOUT_SECONDS = 1
GET = b"GET /live HTTP/1.1\r\n\r\n"
POST = b"POST /tokenize HTTP/1.1\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"


@contextmanager
def started(model, timeout_seconds):
    """A router without workers, which can still tokenize."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    options = [f"--generation-url=http://127.0.0.1:{free_port()}", f"--request-read-timeout={timeout_seconds}"]
    with Forked("router", model, "--port=0", *options) as router:
        router.url = router.wait_for(r"listening at (\S+)")[1]
        router.address = ("127.0.0.1", urlsplit(router.url).port)
        httpx.get(f"{router.url}/live", timeout=PATIENCE_SECONDS)
        yield router
        assert "Traceback" not in router.output


@pytest.fixture(scope="module")
def router(tiny):
    with started(tiny("llama"), TIMEOUT_SECONDS) as running:
        yield running


def connect(router, first_bytes=b""):
    connection = socket.create_connection(router.address, PATIENCE_SECONDS)
    connection.sendall(first_bytes)
    return connection


def read_response(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def statuses_until_closed(router, first_bytes, now_and_then=b""):
    """Send some bytes, and then others ten times a second, and return the statuses that came before the end."""
    received = b""
    deadline = time.monotonic() + 60  # less than an idle connection is kept
    with connect(router, first_bytes) as connection, suppress(ConnectionError):
        connection.settimeout(0.1)
        while True:
            assert time.monotonic() < deadline, "the connection stays open"
            try:
                data = connection.recv(1 << 16)
            except TimeoutError:
                connection.sendall(now_and_then)
                continue
            if not data:
                break
            received += data
    return [int(response[:3]) for response in received.split(b"HTTP/1.1 ")[1:]]


def refusals(router, reason):
    return metrics(router.url)["refusals_total", reason]


def test_a_request_that_never_ends_is_ended(router):
    declared = POST + b"Content-Length: 100000\r\n\r\n"
    cases = {
        "nothing": (b"", b"", []),
        "empty lines": (b"", b"\r\n", []),
        "empty lines after a request": (GET, b"\r\n", [200]),
        "half a head": (POST, b"", [408]),
        "a slow head": (POST + b"A: ", b"a", [408]),
        "no body": (declared, b"", [408]),
        "a slow body": (declared, b" ", [408]),
        "slow chunks": (CHUNKED, b"1\r\n \r\n", [408]),
        "slow trailers": (CHUNKED + b"0\r\n", b"A: a\r\n", [408]),
        "half a head behind a request": (GET + POST, b"", [200, 408]),
        "half a body behind two requests": (GET * 2 + declared, b" ", [200, 200, 408]),
        "a slow body after its refusal": (POST + b"Content-Length: 100000000\r\n\r\n", b" ", [413]),
    }
    before = refusals(router, "read_timeout")
    with ThreadPoolExecutor(len(cases)) as threads:
        results = {name: threads.submit(statuses_until_closed, router, *case[:2]) for name, case in cases.items()}
    assert {name: result.result() for name, result in results.items()} == {name: cases[name][2] for name in cases}
    assert refusals(router, "read_timeout") - before == sum(408 in case[2] for case in cases.values())


def test_an_idle_connection_is_kept_and_its_next_request_is_timed(router):
    too_large = POST + b"Content-Length: 17000000\r\n\r\n" + bytes(17_000_000)
    with connect(router, GET) as served, connect(router, too_large) as refused:
        assert (read_response(served)[0], read_response(refused)[0]) == (200, 413)
        assert statuses_until_closed(router, b"") == []  # So the timeout has passed for the two as well.
        for connection in (served, refused):
            connection.sendall(GET)
            assert read_response(connection)[0] == 200
        served.sendall(POST)
        status, body = read_response(served)
    assert status == 408
    assert "within 1 s (--request-read-timeout)" in body["error"]["message"]


def head_of(size):
    start = b"GET /live HTTP/1.1\r\nConnection: close\r\nA: "
    return start + b"a" * (size - len(start) - 4) + b"\r\n\r\n"


def test_a_head_is_bounded(router):
    def with_headers(count):
        return b"GET /live HTTP/1.1\r\nConnection: close\r\n" + b"A: a\r\n" * (count - 1) + b"\r\n"

    for head in (head_of(MAX_HEAD_BYTES), with_headers(MAX_HEADERS)):
        assert statuses_until_closed(router, head) == [200]
    before = refusals(router, "head_too_large")
    heads = [
        head_of(MAX_HEAD_BYTES + 1),
        with_headers(MAX_HEADERS + 1),
        with_headers(999)[:-2],
        b"GET /" + b"a" * 10**7,
    ]
    for head in heads:
        with connect(router, head) as connection:
            status, body = read_response(connection)
        assert status == 431
        assert f"over {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} fields" in body["error"]["message"]
    assert statuses_until_closed(router, CHUNKED + b"0\r\nA: " + b"a" * 2 * MAX_HEAD_BYTES) == []
    assert refusals(router, "head_too_large") - before == len(heads) + 1


def test_pipelined_requests_are_answered_up_to_a_bound(router):
    assert statuses_until_closed(router, GET * 1000) == [200] * (1 + MAX_PIPELINED_REQUESTS)


def test_an_unknown_path_is_quoted_only_in_part(router):
    answer = httpx.get(f"{router.url}/{'a' * 50_000}")
    assert answer.status_code == 404
    assert answer.json()["error"]["message"] == f"Not Found: GET /{'a' * 199}"


@pytest.mark.wide
def test_unfinished_bodies_take_bounded_memory_and_keep_nobody_out(tiny):
    large = bytes(15_000_000)
    floods = [
        (100, POST + b"Content-Length: 15000001\r\n\r\n" + large, 200),
        (100, CHUNKED + b"%x\r\n" % len(large) + large, 200),
        (3000, POST + b"Content-Length: 400001\r\n\r\n" + bytes(400_000), 300),
    ]
    with started(tiny("llama"), PATIENCE_SECONDS) as router:
        process = psutil.Process(router.pid)
        before = process.memory_info().rss

        def tokenize(size):
            body = b'{"prompt": "Hi"}'.ljust(size)
            return httpx.post(f"{router.url}/tokenize", content=body, timeout=PATIENCE_SECONDS).status_code

        for count, request, most_mebibytes in floods:
            with ExitStack() as stack:
                unsent = {stack.enter_context(connect(router)): memoryview(request) for _ in range(count)}
                with frozen(process):  # It then finds bytes on all of them at once.
                    send_some(unsent)
                while send_some(unsent):
                    assert tokenize(100) == 200
                assert [tokenize(size) for size in (100, 200_000, 2_000_000)] == [200] * 3
                assert process.memory_info().rss - before < most_mebibytes << 20
                answers = set(map(status_so_far, unsent))
                assert answers == ({b""} if count == 100 else {b"", b"HTTP/1.1 503"})
            eventually(lambda: process.num_fds() < 50, "the connections are closed")
            assert tokenize(15_000_000) == 200
        assert refusals(router, "bodies_full")


def status_so_far(connection):
    with suppress(BlockingIOError):
        return connection.recv(12)
    return b""


def send_some(unsent):
    """Send what each connection takes without waiting, and return whether any took something."""
    has_sent = False
    for connection, rest in unsent.items():
        connection.setblocking(False)
        with suppress(BlockingIOError):
            count = connection.send(rest)
            unsent[connection] = rest[count:]
            has_sent |= count > 0
    return has_sent


@pytest.mark.wide
@pytest.mark.parametrize(("count", "size"), [(1000, 200 << 10), (12, 15_000_000)])
async def test_a_burst_of_long_bodies_is_served(tiny, count, size):
    request = POST + b"Content-Length: %d\r\n\r\n" % size + b'{"prompt": "Hi"}'.ljust(size)
    with started(tiny("llama"), PATIENCE_SECONDS) as router:
        streams = [await asyncio.open_connection(*router.address) for _ in range(count)]
        # None is complete before all have been sent.
        for part in (request[:-1], request[-1:]):
            for _, writer in streams:
                writer.write(part)
            await asyncio.sleep(0.5)
        lines = {await reader.readline() for reader, _ in streams}
        for _, writer in streams:
            writer.close()
    assert lines == {b"HTTP/1.1 200 OK\r\n"}
