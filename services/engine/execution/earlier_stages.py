"""The first rank's end of the stages before its own, which run ahead of it by up to a step each."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from typing import NamedTuple


class StageFinished(NamedTuple):
    """All ranks of a stage have a step's KV in their pools."""

    stage: int
    step_number: int


class EarlierStage:
    """It has threads of its own, since a stage that is busy reads no steps, and must not hold up the others'.

    They ignore broken pipes. The end of any rank is noticed elsewhere, and ends the worker.
    """

    def __init__(self, index: int, step_pipes: list[Connection]) -> None:
        self._index = index
        self._step_pipes = step_pipes
        self._writer = ThreadPoolExecutor(1, "stage")
        self._finished_steps = threading.Semaphore(0)

    def watch(self, report: Callable[[StageFinished], None]) -> None:
        threading.Thread(target=self._listen, args=(report,), daemon=True).start()

    def launch(self, pickled_step: bytes) -> None:
        for pipe in self._step_pipes:
            self._writer.submit(pipe.send_bytes, pickled_step)

    def wait(self) -> None:
        """Wait until the stage has finished the oldest step that has not been waited for."""
        self._finished_steps.acquire()

    def _listen(self, report: Callable[[StageFinished], None]) -> None:
        with suppress(EOFError, OSError):
            for step_number in count():
                for pipe in self._step_pipes:
                    pipe.recv()
                report(StageFinished(self._index, step_number))
                self._finished_steps.release()
