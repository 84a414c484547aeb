"""Times pages going from one process's pool to another's, over the real link."""

import multiprocessing
import statistics
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from transom import TransomError
from transom.proto.transfer import Commit, Heartbeat
from transom.transceiver import link
from transom.transceiver.ucx.link import UcxLink

SILENCE_SECONDS = 60


class LinkResult(NamedTuple):
    seconds: float
    transport: str


class _End:
    def __init__(self, pages: int, page_bytes: int, device: str, is_sender: bool) -> None:
        self.content = np.random.default_rng(0).integers(256, size=(pages, page_bytes), dtype=np.uint8)
        self.pool: Any = self.content * np.uint8(is_sender)
        if device == "cpu":
            self.link = UcxLink(self.pool, loopback_only=True)
        else:
            import torch

            from transom.services.engine.startup.devices import enter_device

            self.pool = torch.from_numpy(self.pool).to(device)
            self.link = UcxLink(self.pool, True, lambda: enter_device(self.pool.device))
        self._batches: SimpleQueue[list[link.LinkEvent] | Exception] = SimpleQueue()
        self.link.start(self._batches.put)
        self.events = self._events()

    def wait_for_pages(self, messages: int) -> None:
        missing = len(self.pool) + messages
        while missing:
            match next(self.events):
                case link.PagesEnded(numbers=numbers, error=None):
                    missing -= len(numbers)
                case link.MessageReceived():
                    missing -= 1
                case link.PagesEnded(error=reason) | link.PeerLost(reason=reason):
                    raise TransomError(f"the transfer failed: {reason}")

    def _events(self) -> Iterator[link.LinkEvent]:
        try:
            while not isinstance(batch := self._batches.get(timeout=SILENCE_SECONDS), Exception):
                yield from batch
        except Empty:
            raise TransomError(f"the transfer was silent for {SILENCE_SECONDS} s") from None
        raise batch


def _send_when_asked(pipe: Connection, pages: int, page_bytes: int, device: str) -> None:
    sender = _End(pages, page_bytes, device, is_sender=True)
    pipe.send(sender.link.address)
    while isinstance(event := next(sender.events), link.MessageReceived):
        sender.link.perform([link.SendPages(event.route, {page: link.Part(page) for page in range(pages)})])
        sender.wait_for_pages(messages=0)
        sender.link.perform([link.SendMessage(event.route, Commit())])


def time_transfer(
    pages: int, page_bytes: int, devices: tuple[str, str] = ("cpu", "cpu"), repeats: int = 5
) -> LinkResult:
    """The median time from asking to the commit, after one transfer that connects. `devices` are from and to."""
    receiver, processes = _End(pages, page_bytes, devices[1], is_sender=False), multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    sender = processes.Process(target=_send_when_asked, args=(theirs, pages, page_bytes, devices[0]), daemon=True)
    sender.start()
    theirs.close()
    try:
        address, times = ours.recv(), []
        for transfer_id in range(repeats + 1):
            route, started_at = link.Route(address, transfer_id), time.perf_counter()
            asking = link.SendMessage(route, Heartbeat(is_reply=False))
            receiver.link.perform([link.ExpectPages(route, tuple(map(link.Part, reversed(range(pages))))), asking])
            receiver.wait_for_pages(messages=1)
            times.append(time.perf_counter() - started_at)
        [transport] = receiver.link.transports.values()
    except EOFError:
        raise TransomError("the sending process could not start") from None
    finally:
        sender.kill()
        receiver.link.close()
    if not np.array_equal(
        (receiver.pool if devices[1] == "cpu" else receiver.pool.cpu().numpy())[::-1], receiver.content
    ):
        raise TransomError("the pages arrived with other bytes than were sent")
    return LinkResult(statistics.median(times[1:]), transport)
