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
from transom.services.engine.startup import loading, progress, weights
from transom.services.engine.startup.progress import showing_progress
from transom.services.server.logs import set_up_logging

FIGURES = r"250GB of 1.00TB, [\d.]+\w?B/s, [\d:]+ left"


@pytest.fixture(autouse=True)
def often(monkeypatch, caplog):
    monkeypatch.setattr(progress, "BAR_SECONDS", 0.01)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.01)
    caplog.set_level(logging.INFO, "transom")


def shown_on_a_terminal(log_format="text", may_draw=True, term="xterm"):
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
        patch.setattr(logging.root, "handlers", [])
        patch.setattr(logging, "captureWarnings", lambda _: None)
        patch.setattr(sys, "stderr", terminal)
        patch.setenv("TERM", term)
        set_up_logging("context", log_format, "info")

        def has_shown(text):
            shown.extend(screen.read() or b"")
            return text in shown

        with showing_progress("loading weights", work, may_draw):
            work.done_bytes = 250 * 10**9
            eventually(lambda: has_shown(b"250GB"), "the progress is shown")
        progress.log.info("the end")
        eventually(lambda: has_shown(b"the end"), "all is shown")
    return shown.decode()


def test_a_terminal_has_a_bar_that_fills_its_width_and_is_erased():
    *_, bar, erased, line = shown_on_a_terminal().split("\r\x1b[K")
    assert re.fullmatch(rf"loading weights  25% \|█+.? +\| {FIGURES}", bar)
    assert len(bar) == 100
    assert not erased
    assert re.match(r"[\d:]+ context +the end", line)


def test_a_second_worker_has_lines_that_erase_the_bar_of_the_first():
    assert re.search(rf"\r\x1b\[K[\d:]+ context +loading weights: 25%, {FIGURES}", shown_on_a_terminal(may_draw=False))


@pytest.mark.parametrize("choice", [{"log_format": "json"}, {"term": "dumb"}])
def test_a_json_log_and_a_dumb_terminal_have_plain_lines(choice):
    shown = shown_on_a_terminal(**choice)
    assert re.search(f"loading weights: 25%, {FIGURES}", shown)
    assert "\x1b" not in shown


def test_a_worker_counts_all_of_its_weights_and_hashes_them_meanwhile(tiny, caplog, monkeypatch):
    load_decoder = weights.load_decoder
    start = loading.Fingerprinter.start
    started = []

    def load_and_linger(*arguments):
        eventually(lambda: started[-1].done_bytes == started[-1].total_bytes, "the files are hashed")
        decoder = load_decoder(*arguments)
        if decoder.head is not None:
            eventually(lambda: "loading weights: 100%" in caplog.text, "the progress is logged")
        return decoder

    monkeypatch.setattr(loading.Fingerprinter, "start", lambda *given: started.append(given[0]) or start(*given))
    monkeypatch.setattr(weights, "load_decoder", load_and_linger)
    Pair(tiny("llama"), backend="torch")
    assert re.search(r"loading weights: 100%, (\S+) of \1,", caplog.text)
