"""What runs in a preprocessor process. Both ends of its socket are ours, so that carries pickles.

The router sends a `Job` and then the body, and gets back the result or an exception. Each is preceded by its length.
"""

import ctypes
import os
import pickle
import resource
import select
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, BinaryIO, Generic, TypeVar

from transom.services.router.api.bodies import Strict, parse_body
from transom.services.router.errors import ApiError, LimitError
from transom.services.router.images.tiling import Downloads, HasImages
from transom.services.router.pipeline.served_model import ServedModel

Result = TypeVar("Result")

HEADER_BYTES = 4
_BUDGET_CHECK_SECONDS = 0.005


@dataclass(frozen=True)
class Work(Generic[Result]):
    """What to make of a body. `function` must be defined at the top of a module, so that it can be pickled."""

    body_type: type[Strict]
    function: Callable[[Any, ServedModel], Result]

    def run(self, data: bytes, model: ServedModel) -> Result | HasImages:
        try:
            return self.function(parse_body(self.body_type, data), model)
        except HasImages as images:
            return images.with_traceback(None)


@dataclass(frozen=True)
class Job:
    """One body's work, and its budget."""

    work: Work[Any]
    max_model_len: int
    adapters: tuple[str, ...]
    cpu_seconds: float
    memory_bytes: int
    niceness: int
    downloads: Downloads | None = None
    """With these, even if there are none, it may decode images."""


class OverBudgetError(LimitError):
    """The process has given a job up, and has ended."""


def header_of(data: bytes) -> bytes:
    return len(data).to_bytes(HEADER_BYTES, "little")


def serve_jobs(connection: socket.socket, model: ServedModel) -> None:
    """Answer one job after another, until the router closes the connection."""
    stream = connection.makefile("rb")
    job = pickle.loads(_read(stream))
    # On Linux a thread has the niceness of the one that started it, so this comes before any other.
    os.nice(job.niceness)
    threading.Thread(target=_exit_on_hang_up, args=(connection,), daemon=True).start()
    watcher = _BudgetWatcher(connection)
    while True:
        data = _read(stream)
        with watcher.watching(job):
            outcome = _run(job, data, model)
        _answer(connection, outcome)
        job = pickle.loads(_read(stream))


def _read(stream: BinaryIO) -> bytes:
    size = int.from_bytes(stream.read(HEADER_BYTES), "little")
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data


def _answer(connection: socket.socket, outcome: object) -> None:
    data = pickle.dumps(outcome)
    connection.sendall(header_of(data) + data)


def _exit_on_hang_up(connection: socket.socket) -> None:
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    poll.poll()
    os._exit(0)


def _run(job: Job, data: bytes, model: ServedModel) -> object:
    """Return a job's result or its error."""
    try:
        model = replace(model, max_model_len=job.max_model_len, adapters=job.adapters, downloads=job.downloads)
        return job.work.run(data, model)
    except ApiError as error:
        return error
    except Exception:  # our own fault, which the router logs
        return RuntimeError(f"a preprocessor process failed:\n{traceback.format_exc()}")


class _BudgetWatcher:
    """Answers for a job that exceeds its budget, and ends the process.

    It is a thread, since a signal's handler would not run until the tokenizer had returned.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._budgets: SimpleQueue[tuple[Job, float, int, threading.Event]] = SimpleQueue()
        self._answering = threading.Lock()
        threading.Thread(target=self._watch, daemon=True).start()

    @contextmanager
    def watching(self, job: Job) -> Iterator[None]:
        is_done = threading.Event()
        self._budgets.put((job, time.process_time() + job.cpu_seconds, _resident_bytes() + job.memory_bytes, is_done))
        yield
        with self._answering:
            is_done.set()

    def _watch(self) -> None:
        while True:
            job, last_cpu_second, most_bytes, is_done = self._budgets.get()
            while not is_done.wait(_BUDGET_CHECK_SECONDS):
                if time.process_time() > last_cpu_second:
                    self._give_up(job, f"{job.cpu_seconds:.0f} s of processor time", is_done)
                if _holds_more_than(most_bytes):
                    self._give_up(job, f"{job.memory_bytes >> 20} MiB of memory", is_done)

    def _give_up(self, job: Job, cost: str, is_done: threading.Event) -> None:
        steps = "applying the chat template" if job.downloads is None else "decoding its images"
        message = f"parsing the body, {steps} and tokenizing take more than the limit of {cost}"
        with self._answering:
            if is_done.is_set():
                return
            try:
                _answer(self._connection, OverBudgetError(message))
            finally:
                os._exit(0)


def _holds_more_than(most_bytes: int) -> bool:
    if _resident_bytes() <= most_bytes:
        return False
    # Tokenizing a long text leaves hundreds of megabytes that are free, but that malloc has not given back.
    ctypes.CDLL(None).malloc_trim(0)
    return _resident_bytes() > most_bytes


def _resident_bytes() -> int:
    _, resident_pages, *_ = Path("/proc/self/statm").read_text().split()
    return int(resident_pages) * resource.getpagesize()
