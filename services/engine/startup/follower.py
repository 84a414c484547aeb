"""What the ranks after a replica's first do."""

import logging
import os
import threading
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NoReturn

from transom.services.engine.execution.model_runner import LaunchedStep
from transom.services.engine.execution.rank_group import SECONDS_TO_NOTICE_A_DEATH
from transom.services.engine.execution.rendezvous import Rendezvous
from transom.services.engine.startup.loading import load_rank, open_link
from transom.services.engine.startup.task import Task
from transom.services.models.loading.files.fingerprint import Fingerprinter
from transom.transceiver.link import Drained, Expecting, LinkEvent, PagesEnded
from transom.transceiver.ucx.link import UcxLink

log = logging.getLogger(__name__)


def follow(
    task: Task, rendezvous: Rendezvous, fingerprinter: Fingerprinter, step_pipe: Connection, link_pipe: Connection
) -> NoReturn:
    """A follower's main function: load, and then run each step that the first rank sends."""
    with fingerprinter:
        loaded = load_rank(task, rendezvous, fingerprinter)
        fingerprinter.result()
    link = open_link(task, loaded, loaded.mesh.replica.index)
    link.start(partial(_report_events, link_pipe))
    threading.Thread(target=_relay_actions, args=(link_pipe, link), daemon=True).start()
    step_pipe.send(link.address)
    # Another thread waits for each step, so that this one can launch the next behind it.
    launched: SimpleQueue[LaunchedStep] = SimpleQueue()
    threading.Thread(target=_report_steps, args=(launched, step_pipe), daemon=True).start()
    while True:
        forward = loaded.runner.launch_forward(step_pipe.recv())
        launched.put(loaded.runner.launch_sampling(forward))


def _report_steps(launched: SimpleQueue[LaunchedStep], step_pipe: Connection) -> None:
    """Tell the first rank of each step that the device has finished."""
    try:
        with suppress(OSError):
            while True:
                launched.get().wait()
                step_pipe.send(None)
    except RuntimeError:
        time.sleep(SECONDS_TO_NOTICE_A_DEATH)  # If that is the cause, it is what gets reported.
        log.exception("a rank's step has failed")
        os._exit(1)


def _relay_actions(link_pipe: Connection, link: UcxLink) -> None:
    """Pass the first rank's actions to this rank's link."""
    with suppress(EOFError, OSError):
        while True:
            link.perform(link_pipe.recv())


def _report_events(link_pipe: Connection, events: list[LinkEvent] | Exception) -> None:
    if isinstance(events, Exception):
        log.error("a rank's link has failed", exc_info=events)
        os._exit(1)
    # A follower's broken connection shows as failed pages. Only that between first ranks counts as a lost peer.
    about_pages = [event for event in events if isinstance(event, PagesEnded | Expecting | Drained)]
    with suppress(OSError):
        link_pipe.send(about_pages)
