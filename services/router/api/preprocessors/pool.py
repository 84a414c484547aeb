"""Chooses where a body is preprocessed: on a thread, in a quick lane of processes, the slow one, or that for images."""

import asyncio
import pickle
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, cast

from transom.services.router.api import limits
from transom.services.router.api.bodies import count_opening_brackets
from transom.services.router.api.preprocessors.fork_server import ForkServer
from transom.services.router.api.preprocessors.image_memory import ImageMemory
from transom.services.router.api.preprocessors.line import Line
from transom.services.router.api.preprocessors.process import (
    HEADER_BYTES,
    Job,
    OverBudgetError,
    Result,
    Work,
    header_of,
)
from transom.services.router.errors import ApiError
from transom.services.router.images.processor import ImageProcessor
from transom.services.router.images.tiling import Downloads, HasImages
from transom.services.router.pipeline.served_model import ServedModel

# Brackets bound the number of messages, in which some templates are quadratic. Quotes bound that of prompts, and
# commas that of all other values.
_THREAD_BYTES = 64 << 10
_THREAD_OPENING_BRACKETS = 24
_THREAD_QUOTES = 256
_THREAD_COMMAS = 1024
# Tokenizing releases the GIL, so with this many a short prompt need not wait for longer ones.
_THREADS = 32
# One quick lane is for ordinary conversations, and one for long ones and long prompts. A body that takes longer there
# starts again in the slow lane, where it keeps none of those waiting, and yields the processor to the workers.
_SMALL_LANE_BYTES = 64 << 10
QUICK_LANE_BYTES = 512 << 10
_QUICK_LANE_SECONDS = 0.5
_SLOW_LANE_NICENESS = 10
_PROCESSES_PER_LANE = 2


class Preprocessors:
    """Runs the work on each body. Create it before the router has started any thread."""

    def __init__(self, model: ServedModel, image_memory: ImageMemory) -> None:
        self._memory_bytes = limits.PREPROCESSING_BYTES + limits.PREPROCESSING_BYTES_PER_TOKEN * model.max_model_len
        self._threads = ThreadPoolExecutor(_THREADS, "preprocessor")
        forks = ForkServer(model)
        self._small_lane = _Lane(forks, reuses_processes=True)
        self._quick_lane = _Lane(forks, reuses_processes=True)
        # Only the end of a process gives all of a large body's memory back.
        self._slow_lane = _Lane(forks, reuses_processes=False)
        self._image_lane = _Lane(forks, reuses_processes=False, until_room=image_memory.until_room_for_tiles)

    async def run(self, work: Work[Result], data: bytes, model: ServedModel) -> Result | ApiError | HasImages:
        """Return the result, or why the body is refused. Cancelling this stops the work.

        A refusal is not raised, since its traceback would keep the body in memory.
        """
        if _is_surely_cheap(data):
            return await asyncio.get_running_loop().run_in_executor(self._threads, work.run, data, model)
        return cast(Result | ApiError | HasImages, await self._run_in_process(work, data, model))

    async def run_with_images(
        self, work: Work[Result], data: bytes, model: ServedModel, downloads: Downloads
    ) -> Result | ApiError:
        """Do the same for a body that has images. These have processes of their own, and keep no text waiting."""
        assert isinstance(model.images, ImageProcessor)
        seconds = _seconds_for(data) + limits.IMAGE_SECONDS
        image_bytes = limits.IMAGE_BYTES + limits.IMAGE_BYTES_PER_PIXEL * model.images.limits.pixels
        job = _job(work, model)(seconds, self._memory_bytes + image_bytes, _SLOW_LANE_NICENESS, downloads)
        return cast(Result | ApiError, await _run_for_the_last_time(self._image_lane, job, data))

    async def _run_in_process(self, work: Work[Any], data: bytes, model: ServedModel) -> object:
        if len(data) <= QUICK_LANE_BYTES:
            job = _job(work, model)(_QUICK_LANE_SECONDS, self._memory_bytes, niceness=0)
            lane = self._small_lane if len(data) <= _SMALL_LANE_BYTES else self._quick_lane
            with suppress(ConnectionError):
                outcome = await lane.run(job, data)
                if not isinstance(outcome, OverBudgetError):
                    return outcome

        job = _job(work, model)(_seconds_for(data), self._memory_bytes, _SLOW_LANE_NICENESS)
        return await _run_for_the_last_time(self._slow_lane, job, data)


def _job(work: Work[Any], model: ServedModel) -> Callable[..., Job]:
    """A job but for its budget. A process has its own copy of the model, and is sent only what may have changed."""
    return partial(Job, work, model.max_model_len, tuple(model.adapters))


def _seconds_for(data: bytes) -> int:
    return limits.PREPROCESSING_SECONDS + limits.PREPROCESSING_SECONDS_PER_MIB * (len(data) >> 20)


async def _run_for_the_last_time(lane: "_Lane", job: Job, data: bytes) -> object:
    try:
        return await lane.run(job, data)
    except ConnectionError:
        return ApiError(500, "the process that was preprocessing the body has died")


def _is_surely_cheap(data: bytes) -> bool:
    return (
        len(data) <= _THREAD_BYTES
        and count_opening_brackets(data) <= _THREAD_OPENING_BRACKETS
        and data.count(b'"') <= _THREAD_QUOTES
        and data.count(b",") <= _THREAD_COMMAS
    )


class _Lane:
    """A few processes, and the jobs that wait for one. A job whose turn has come also waits for `until_room`."""

    def __init__(
        self, forks: ForkServer, reuses_processes: bool, until_room: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        self._until_room = until_room
        self._forks = forks
        self._reuses_processes = reuses_processes
        self._line = Line(_PROCESSES_PER_LANE)
        self._idle: list[socket.socket] = []

    async def run(self, job: Job, data: bytes) -> object:
        """Return the process's answer. Raises ConnectionError if it dies."""
        async with self._line.place(len(data)):
            if self._until_room is not None:
                await self._until_room()
            connection = self._idle.pop() if self._idle else self._forks.start_process()
            is_reusable = False
            try:
                outcome = await _ask(connection, job, data)
                is_reusable = self._reuses_processes and not isinstance(outcome, OverBudgetError)
                if isinstance(outcome, Exception) and not isinstance(outcome, ApiError | HasImages):
                    raise outcome
                return outcome
            finally:
                if is_reusable:
                    self._idle.append(connection)
                else:
                    _hang_up(connection)


def _hang_up(connection: socket.socket) -> None:
    # The event loop may hold on to the descriptor of a cancelled call, which would put off a plain close.
    connection.shutdown(socket.SHUT_RDWR)
    connection.close()


async def _ask(connection: socket.socket, job: Job, data: bytes) -> object:
    loop = asyncio.get_running_loop()
    pickled_job = pickle.dumps(job)
    await loop.sock_sendall(connection, header_of(pickled_job) + pickled_job + header_of(data))
    await loop.sock_sendall(connection, data)
    size = int.from_bytes(await _receive(connection, HEADER_BYTES), "little")
    return pickle.loads(await _receive(connection, size))


async def _receive(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    unfilled = memoryview(data)
    while unfilled:
        count = await asyncio.get_running_loop().sock_recv_into(connection, unfilled)
        if not count:
            raise ConnectionResetError
        unfilled = unfilled[count:]
    return data
