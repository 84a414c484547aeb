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

TIMEOUT_SECONDS = 60


class LinkResult(NamedTuple):
    seconds: float
    transport: str


class _Endpoint:
    """One side of the transfer: a pool of pages, and a link whose events can be waited for.

    Both sides make the same random `content`. The sender's pool starts with it, and the receiver's with zeros.
    """

    def __init__(self, pages: int, page_bytes: int, device: str, is_sender: bool) -> None:
        self.content = np.random.default_rng(0).integers(256, size=(pages, page_bytes), dtype=np.uint8)
        self._pool: Any = self.content.copy()
        if not is_sender:
            self._pool.fill(0)
        self._is_on_cpu = device == "cpu"
        if self._is_on_cpu:
            self.link = UcxLink(self._pool, loopback_only=True)
        else:
            import torch

            from transom.services.engine.startup.devices import enter_device

            self._pool = torch.from_numpy(self._pool).to(device)
            self.link = UcxLink(self._pool, True, lambda: enter_device(self._pool.device))
        self._batches: SimpleQueue[list[link.LinkEvent] | Exception] = SimpleQueue()
        self.link.start(self._batches.put)
        self.events = self._read_events()

    def pool_on_host(self) -> Any:
        return self._pool if self._is_on_cpu else self._pool.cpu().numpy()

    def wait_for_pages(self, messages: int) -> None:
        """Wait until every page of the pool has been sent or received, and that many messages have come too."""
        missing = len(self._pool) + messages
        while missing:
            match next(self.events):
                case link.PagesEnded(numbers=numbers, error=None):
                    missing -= len(numbers)
                case link.MessageReceived():
                    missing -= 1
                case link.PagesEnded(error=reason) | link.PeerLost(reason=reason):
                    raise TransomError(f"the transfer failed: {reason}")

    def _read_events(self) -> Iterator[link.LinkEvent]:
        while True:
            try:
                batch = self._batches.get(timeout=TIMEOUT_SECONDS)
            except Empty:
                raise TransomError(f"the transfer was silent for {TIMEOUT_SECONDS} s") from None
            if isinstance(batch, Exception):
                raise batch
            yield from batch


def time_transfer(
    pages: int, page_bytes: int, devices: tuple[str, str] = ("cpu", "cpu"), repeats: int = 5
) -> LinkResult:
    """Start a sending process, and return the median time from asking it for its pages to its commit.

    `devices` are the sender's and the receiver's. One more transfer comes first, which connects and is not counted.
    """
    sender_device, receiver_device = devices
    receiver = _Endpoint(pages, page_bytes, receiver_device, is_sender=False)
    processes = multiprocessing.get_context("spawn")
    our_pipe, their_pipe = processes.Pipe()
    arguments = (their_pipe, pages, page_bytes, sender_device)
    sender = processes.Process(target=_send_when_asked, args=arguments, daemon=True)
    sender.start()
    their_pipe.close()
    try:
        address = our_pipe.recv()
        routes = [link.Route(address, transfer_id) for transfer_id in range(repeats + 1)]
        times = [_time_one_transfer(receiver, route, pages) for route in routes]
        [transport] = receiver.link.transports.values()
    except EOFError:
        raise TransomError("the sending process could not start") from None
    finally:
        sender.kill()
        receiver.link.close()
    if not np.array_equal(receiver.pool_on_host()[::-1], receiver.content):
        raise TransomError("the pages arrived with other bytes than were sent")
    return LinkResult(statistics.median(times[1:]), transport)


def _time_one_transfer(receiver: _Endpoint, route: link.Route, pages: int) -> float:
    started_at = time.perf_counter()
    # The pages land in reverse order, so that each must be placed by itself.
    destinations = tuple(link.Part(page) for page in reversed(range(pages)))
    request = link.SendMessage(route, Heartbeat(is_reply=False))
    receiver.link.perform([link.ExpectPages(route, destinations), request])
    receiver.wait_for_pages(messages=1)
    return time.perf_counter() - started_at


def _send_when_asked(pipe: Connection, pages: int, page_bytes: int, device: str) -> None:
    """Run the sending process, which answers each message with all its pages and then a commit."""
    sender = _Endpoint(pages, page_bytes, device, is_sender=True)
    pipe.send(sender.link.address)
    for event in sender.events:
        if not isinstance(event, link.MessageReceived):
            break
        parts = {page: link.Part(page) for page in range(pages)}
        sender.link.perform([link.SendPages(event.route, parts)])
        sender.wait_for_pages(messages=0)
        sender.link.perform([link.SendMessage(event.route, Commit())])
