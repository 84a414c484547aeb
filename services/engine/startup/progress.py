"""Shows how far a long read has come: as a bar on a terminal, and otherwise as a line in the log now and then."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from huggingface_hub.utils.tqdm import tqdm

from transom.services.server.logs import ERASE_LINE, TerminalHandler

log = logging.getLogger(__name__)

BAR_SECONDS = 0.25
LINE_SECONDS = 10.0
_FIGURES = "{n_fmt}B of {total_fmt}B, {rate_noinv_fmt}, {remaining} left"
_BAR = "{desc} {percentage:3.0f}% |{bar}| " + _FIGURES
_LINE = "{desc}: {percentage:.0f}%, " + _FIGURES
_USUAL_COLUMNS = 80


class Work(Protocol):
    @property
    def total_bytes(self) -> int: ...

    @property
    def done_bytes(self) -> int: ...


@contextmanager
def showing_progress(title: str, work: Work, may_draw: bool) -> Iterator[None]:
    """Watch `work` from a thread. Of the workers that share a terminal, only one `may_draw`."""
    started_at = time.monotonic()
    done_before = work.done_bytes

    def meter(form: str, columns: int | None = None) -> str:
        text: str = tqdm.format_meter(
            work.done_bytes,
            work.total_bytes,
            time.monotonic() - started_at,
            columns,
            title,
            ascii=sys.stderr.encoding != "utf-8",
            unit="B",
            unit_scale=True,
            bar_format=form,
            initial=done_before,
        )
        return text

    if not (may_draw and _logs_to_a_terminal()):
        with _repeating(LINE_SECONDS, lambda: log.info("%s", meter(_LINE))):
            yield
        return
    try:
        with _repeating(BAR_SECONDS, lambda: _draw(meter(_BAR, _columns()))):
            yield
    finally:
        _draw("")


def _logs_to_a_terminal() -> bool:
    is_terminal = any(isinstance(handler, TerminalHandler) for handler in logging.root.handlers)
    return is_terminal and log.isEnabledFor(logging.INFO)


def _columns() -> int:
    with suppress(OSError):
        return os.get_terminal_size(sys.stderr.fileno()).columns or _USUAL_COLUMNS
    return _USUAL_COLUMNS


def _draw(bar: str) -> None:
    """A log line replaces the bar. As the bar fills its line, other text, such as an error, wraps to the next."""
    with suppress(OSError):  # The terminal may have been closed.
        sys.stderr.write(ERASE_LINE + bar)
        sys.stderr.flush()


@contextmanager
def _repeating(seconds: float, show: Callable[[], None]) -> Iterator[None]:
    has_ended = threading.Event()

    def repeat() -> None:
        while not has_ended.wait(seconds):
            show()

    thread = threading.Thread(target=repeat, name="progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
