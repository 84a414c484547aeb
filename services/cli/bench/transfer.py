"""The transfer alone, beside what the same bytes take without UCX."""

import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from transom.services.cli.bench.link import time_transfer
from transom.services.cli.bench.report import Figures

_SAMPLES = 7


def measure_transfer(pages: int, page_bytes: int, repeats: int) -> list[list[Figures]]:
    """Transom's runs, and the baselines'."""
    ours, theirs, size = list[Figures](), list[Figures](), pages * page_bytes
    for _ in range(repeats):
        direct, transport = time_transfer(pages, page_bytes, repeats=_SAMPLES)
        source, target = np.ones((2, size), np.uint8)
        copied = _median_seconds(lambda: np.copyto(target, source))  # noqa: B023
        with _only_tcp():
            over_tcp, _ = time_transfer(pages, page_bytes, repeats=_SAMPLES)
        names = (f"on one host ({transport}) against memcpy, GB/s", "over TCP against a plain socket, GB/s")
        ours.append({name: size / each / 1e9 for name, each in zip(names, (direct, over_tcp), strict=True)})
        theirs.append(
            {
                name: size / each / 1e9
                for name, each in zip(names, (copied, _socket_seconds(pages, page_bytes)), strict=True)
            }
        )
    return [ours, theirs]


@contextmanager
def _only_tcp() -> Iterator[None]:
    before, os.environ["UCX_TLS"] = os.environ.get("UCX_TLS", "all"), "tcp"
    try:
        yield
    finally:
        os.environ["UCX_TLS"] = before


def _median_seconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(_SAMPLES + 1):
        started_at = time.perf_counter()
        run()
        times.append(time.perf_counter() - started_at)
    return statistics.median(times[1:])


def _send_when_asked(address: tuple[str, int], pages: int, page_bytes: int) -> None:
    pool = np.ones((pages, page_bytes), np.uint8)
    with socket.create_connection(address) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        while connection.recv(1):
            for page in pool:
                connection.sendall(page.data)


def _socket_seconds(pages: int, page_bytes: int) -> float:
    pool = np.ones((pages, page_bytes), np.uint8)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = (listener.getsockname(), pages, page_bytes)
        multiprocessing.get_context("spawn").Process(target=_send_when_asked, args=arguments, daemon=True).start()
        listener.settimeout(60)
        connection, _ = listener.accept()

    def receive() -> None:
        connection.sendall(b"?")
        for page in pool:
            connection.recv_into(page.data, page_bytes, socket.MSG_WAITALL)

    with connection:
        return _median_seconds(receive)
