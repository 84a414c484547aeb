"""For the few calls into a plug-in that somebody has to wait for, and that may never return."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

Result = TypeVar("Result")


def run_aside(function: Callable[[], Result]) -> Future[Result]:
    """Unlike an executor's thread, this one does not keep the process from ending."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, name="kv-store", daemon=True).start()
    return future
