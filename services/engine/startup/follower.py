"""The processes of a worker's ranks after the first: how the first rank starts them, and what they then do."""

import logging
import os
import socket
import sys
import threading
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

from transom.services.engine.execution.model_runner import LaunchedStep
from transom.services.engine.execution.rank_group import SECONDS_TO_NOTICE_A_DEATH, Follower, RankGroup
from transom.services.engine.execution.rendezvous import Rendezvous
from transom.services.engine.startup.devices import choose_device
from transom.services.engine.startup.loading import Task, load_rank, open_link
from transom.services.models.config import read_spec
from transom.services.models.ranks import Ranks
from transom.services.server.processes import spawn
from transom.transceiver.link import Drained, Expecting, LinkEvent, PagesEnded
from transom.transceiver.ucx.link import UcxLink

log = logging.getLogger(__name__)


def start_rank_group(task: Task, log_format: str) -> RankGroup:
    """Start the followers, which go on to load their shares of the model while the first rank loads its own."""
    degrees = task.options.degrees
    count = degrees.ranks
    if count == 1:
        return RankGroup(Rendezvous(), [])

    # Checked here, so that a wrong size is reported once and not by every rank.
    read_spec(task.checkpoint.folder).check_ranks(degrees.tensor)
    choose_device(task.options.device, task.share, Ranks(0, count))

    # A file without a name, since ranks are often killed, and could then not remove it.
    rendezvous = os.memfd_create("transom-ranks")
    rendezvous_file = Path(f"/proc/self/fd/{rendezvous}")
    followers = []
    for index in range(1, count):
        follower = _start_follower(log_format, rendezvous)
        follower.step_pipe.send((task, Rendezvous(index, degrees, rendezvous_file)))
        followers.append(follower)
    return RankGroup(Rendezvous(0, degrees, rendezvous_file), followers)


def _start_follower(log_format: str, rendezvous: int) -> Follower:
    our_steps, their_steps = socket.socketpair()
    our_link, their_link = socket.socketpair()
    with their_steps, their_link:
        inherited = [their_steps.fileno(), their_link.fileno()]
        command = [sys.executable, "-P", "-m", "transom", "rank", log_format, *map(str, inherited)]
        process = spawn(command, pass_fds=[*inherited, rendezvous])
    return Follower(process, Connection(our_steps.detach()), Connection(our_link.detach()))


def follow(step_pipe: Connection, link_pipe: Connection) -> None:
    """A follower's main function: load, and then run each step that the first rank sends."""
    task, rendezvous = step_pipe.recv()
    opened_link: SimpleQueue[UcxLink] = SimpleQueue()
    relay = threading.Thread(target=_relay_actions, args=(link_pipe, opened_link), daemon=True)
    relay.start()
    try:
        loaded = load_rank(task, rendezvous)
        link = open_link(task, loaded, loaded.mesh.replica.index)
        opened_link.put(link)
        link.start(partial(_report_events, link_pipe))
        step_pipe.send(link.address)
        # Another thread waits for each step, so that this one can launch the next behind it.
        launched: SimpleQueue[LaunchedStep] = SimpleQueue()
        threading.Thread(target=_report_steps, args=(launched, step_pipe), daemon=True).start()
        while True:
            forward = loaded.runner.launch_forward(step_pipe.recv())
            launched.put(loaded.runner.launch_sampling(forward))
    except (EOFError, OSError, RuntimeError):
        # If the cause is the first rank's end, the relay exits quietly before this error is reported.
        relay.join(SECONDS_TO_NOTICE_A_DEATH)
        raise


def _report_steps(launched: SimpleQueue[LaunchedStep], step_pipe: Connection) -> None:
    """Tell the first rank of each step that the device has finished."""
    try:
        with suppress(OSError):
            while True:
                launched.get().wait()
                step_pipe.send(None)
    except RuntimeError:
        log.exception("a rank's step has failed")
        os._exit(1)


def _relay_actions(link_pipe: Connection, opened_link: SimpleQueue[UcxLink]) -> None:
    """Pass the first rank's actions to this rank's link, and exit once the first rank has gone."""
    with suppress(EOFError, OSError):
        actions = link_pipe.recv()
        link = opened_link.get()
        while True:
            link.perform(actions)
            actions = link_pipe.recv()
    os._exit(0)


def _report_events(link_pipe: Connection, events: list[LinkEvent] | Exception) -> None:
    if isinstance(events, Exception):
        log.error("a rank's link has failed", exc_info=events)
        os._exit(1)
    # A follower's broken connection shows as failed pages. Only that between first ranks counts as a lost peer.
    about_pages = [event for event in events if isinstance(event, PagesEnded | Expecting | Drained)]
    with suppress(OSError):
        link_pipe.send(about_pages)
