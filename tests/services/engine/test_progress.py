"""A start shows its progress: as a bar on a terminal, and as lines anywhere else."""

import logging
import os
import re
import sys
import termios
from types import SimpleNamespace

import pytest

from support.pair import Pair
from support.waiting import eventually
from transom.services.engine.startup import loading, progress
from transom.services.engine.startup.progress import showing_progress
from transom.services.server.logs import JsonFormatter, TextFormatter

FIGURES = r"250GB of 1.00TB, [\d.]+\w?B/s, [\d:]+ left"


@pytest.fixture(autouse=True)
def often(monkeypatch, caplog):
    monkeypatch.setattr(progress, "BAR_SECONDS", 0.01)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.01)
    caplog.set_level(logging.INFO, "transom")


def shown_on_a_terminal(formatter, may_draw):
    reader, writer = os.openpty()
    termios.tcsetwinsize(writer, (24, 100))
    os.set_blocking(reader, False)
    work = SimpleNamespace(total_bytes=10**12, done_bytes=0)
    shown = bytearray()
    with (
        os.fdopen(reader, "rb", 0) as screen,
        os.fdopen(writer, "w", 1, "utf-8") as terminal,
        pytest.MonkeyPatch.context() as patch,
    ):
        handler = logging.StreamHandler(terminal)
        handler.setFormatter(formatter("context"))
        patch.setattr(logging.root, "handlers", [handler])
        patch.setattr(sys, "stderr", terminal)
        patch.setenv("TERM", "xterm")

        def has_shown(text):
            shown.extend(screen.read() or b"")
            return text in shown

        with showing_progress("loading weights", work, may_draw):
            work.done_bytes = 250 * 10**9
            eventually(lambda: has_shown(b"250GB"), "the progress is shown")
        terminal.write("end")
        terminal.flush()
        eventually(lambda: has_shown(b"end"), "all is shown")
    return shown.decode()


def test_a_terminal_has_a_bar_that_fits_its_width_and_is_erased():
    *_, bar, erased, _ = shown_on_a_terminal(TextFormatter, may_draw=True).split("\x1b[K\r")
    assert re.fullmatch(rf"loading weights  25% \|█+.? +\| {FIGURES}", bar)
    assert len(bar) == 99
    assert not erased


@pytest.mark.parametrize(("formatter", "may_draw"), [(TextFormatter, False), (JsonFormatter, True)])
def test_a_second_worker_and_a_json_log_have_lines(formatter, may_draw):
    shown = shown_on_a_terminal(formatter, may_draw)
    assert re.search(f"loading weights: 25%, {FIGURES}", shown)
    assert "\x1b" not in shown


def test_a_worker_counts_all_of_its_weights_and_hashes_them_meanwhile(tiny, caplog, monkeypatch):
    load_decoder = loading.load_decoder
    start = loading.Fingerprinter.start
    started = []

    def load_and_linger(*arguments):
        eventually(lambda: started[-1].done_bytes == started[-1].total_bytes, "the files are hashed")
        decoder = load_decoder(*arguments)
        if decoder.head is not None:
            eventually(lambda: "loading weights: 100%" in caplog.text, "the progress is logged")
        return decoder

    monkeypatch.setattr(loading.Fingerprinter, "start", lambda *given: started.append(given[0]) or start(*given))
    monkeypatch.setattr(loading, "load_decoder", load_and_linger)
    Pair(tiny("llama"), backend="torch")
    assert re.search(r"loading weights: 100%, (\S+) of \1,", caplog.text)
