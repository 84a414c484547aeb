"""The transfer alone, beside what the same bytes take without UCX."""

import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from transom.services.cli.bench.link import Workload, time_transfer
from transom.services.cli.bench.report import Figures

_SAMPLES = 25  # One transfer over loopback TCP can take twice as long as the next.


def measure_transfer(pages: int, page_bytes: int, into_run: bool, repeats: int) -> list[list[Figures]]:
    """Return Transom's runs and the baselines': UCX's best transport against memcpy, and its TCP against a socket."""
    workload = Workload(pages, page_bytes, into_run)
    gigabytes = pages * page_bytes / 1e9
    transom_runs = []
    baseline_runs = []
    for _ in range(repeats):
        best = time_transfer(workload, repeats=_SAMPLES)
        memcpy_seconds = _time_memcpy(pages * page_bytes)
        with _only_tcp():
            over_tcp = time_transfer(workload, repeats=_SAMPLES)
        socket_seconds = _time_socket(pages, page_bytes)

        best_key = f"on one host ({best.transport}) against memcpy, GB/s"
        tcp_key = "over TCP against a plain socket, GB/s"
        transom_runs.append({best_key: gigabytes / best.seconds, tcp_key: gigabytes / over_tcp.seconds})
        baseline_runs.append({best_key: gigabytes / memcpy_seconds, tcp_key: gigabytes / socket_seconds})
    return [transom_runs, baseline_runs]


@contextmanager
def _only_tcp() -> Iterator[None]:
    """Keep the links that are opened inside the block, also by child processes, to UCX's TCP transport."""
    before = os.environ.get("UCX_TLS", "all")
    os.environ["UCX_TLS"] = "tcp"
    try:
        yield
    finally:
        os.environ["UCX_TLS"] = before


def _median_seconds(run: Callable[[], object]) -> float:
    """Time `run` several times, after one warm-up."""
    run()
    times = []
    for _ in range(_SAMPLES):
        started_at = time.perf_counter()
        run()
        times.append(time.perf_counter() - started_at)
    return statistics.median(times)


def _time_memcpy(size_bytes: int) -> float:
    source, target = np.ones((2, size_bytes), np.uint8)
    return _median_seconds(lambda: np.copyto(target, source))


def _time_socket(pages: int, page_bytes: int) -> float:
    """Time the pages coming from another process over a plain TCP socket, from asking to the last byte."""
    pool = np.ones((pages, page_bytes), np.uint8)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = (listener.getsockname(), pages, page_bytes)
        sender = multiprocessing.get_context("spawn").Process(target=_send_when_asked, args=arguments, daemon=True)
        sender.start()
        listener.settimeout(60)
        connection, _ = listener.accept()

    def receive() -> None:
        connection.sendall(b"?")
        for page in pool:
            connection.recv_into(page.data, page_bytes, socket.MSG_WAITALL)

    with connection:
        return _median_seconds(receive)


def _send_when_asked(address: tuple[str, int], pages: int, page_bytes: int) -> None:
    """Run the sending process, which answers each byte that it gets with all its pages."""
    pool = np.ones((pages, page_bytes), np.uint8)
    with socket.create_connection(address) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        while connection.recv(1):
            for page in pool:
                connection.sendall(page.data)
