"""Times pages going from one process's pool to another's, with the workers' own plan, state machines and link."""

import multiprocessing
import statistics
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np
import torch

from transom import TransomError
from transom.proto.transfer import PACKED_MESSAGE_BYTES, RequestInfo
from transom.services.engine.startup.link_memory import link_memory
from transom.services.engine.startup.sizing import staging_for
from transom.transceiver import link
from transom.transceiver.cache_specs import KvSpec
from transom.transceiver.incoming import IncomingTransfer
from transom.transceiver.outgoing import OutgoingTransfer
from transom.transceiver.parts import Geometry, KvPart
from transom.transceiver.plan import Plan, Side
from transom.transceiver.sharding import Sharding
from transom.transceiver.spans import Span
from transom.transceiver.ucx.link import UcxLink

TIMEOUT_SECONDS = 60
_ONE_TOKEN_BLOCKS = Sharding(tensor_ranks=1, tokens_per_block=1)


class Workload(NamedTuple):
    """The sender has the pages in a random order."""

    pages: int
    page_bytes: int
    into_run: bool = False
    """Whether they land in one run, as they do in a pool with room. Otherwise they are scattered there too."""


class LinkResult(NamedTuple):
    seconds: float
    transport: str


class _End:
    """One side of the transfer: a pool of pages, and a link whose events can be waited for."""

    def __init__(self, workload: Workload, device: str, is_sender: bool) -> None:
        self._workload = workload
        self._side = Side(is_sender, peer_addresses=())
        self._block_table = np.arange(workload.pages)
        if is_sender or not workload.into_run:
            np.random.default_rng(int(is_sender)).shuffle(self._block_table)

        # As in a worker, the link has the pool before anything is written to it.
        self._pool = torch.empty(workload.pages, workload.page_bytes, dtype=torch.uint8, device=device)
        staging = staging_for(workload.page_bytes, workload.pages * workload.page_bytes)
        self.link = UcxLink(link_memory(self._pool, staging), loopback_only=True)
        self._pool.zero_()
        if is_sender:
            self._pool[self._block_table] = self._content()
        if self._pool.is_cuda:
            torch.cuda.synchronize(device)  # The link does not wait for this stream.

        self._batches: SimpleQueue[list[link.LinkEvent] | Exception] = SimpleQueue()
        self.link.start(self._batches.put)
        self.events = self._read_events()

    def has_the_content(self) -> bool:
        return torch.equal(self._pool[self._block_table], self._content())

    def plan_spans(self) -> tuple[Span, ...]:
        blocks = range(self._workload.pages)
        page_bytes = self._workload.page_bytes
        page = KvPart(caches=1, slice_caches=1, caches_per_page=1, sides=1, tokens_per_block=1, token_bytes=page_bytes)
        geometry = Geometry(KvSpec(heads=1, head_size=page_bytes), (0,), page_bytes, (page,))
        plan = Plan([geometry], _ONE_TOKEN_BLOCKS, _ONE_TOKEN_BLOCKS, [blocks], len(blocks))
        return tuple(plan.spans(self._side, 0, blocks, self._block_table[:, None]))

    def see_through(self, transfer: IncomingTransfer | OutgoingTransfer) -> None:
        """Pass the link's events to a transfer, and its actions back, until it has closed."""
        while not transfer.closed:
            self.link.perform(transfer.on_event(next(self.events), now=0))
            if transfer.error:
                raise TransomError(f"the transfer failed: {transfer.error}")

    def _content(self) -> torch.Tensor:
        """The same pages on both sides, no two of them alike."""
        pages, page_bytes, _ = self._workload
        # A page of random bytes, shifted by one more for each page, is quicker to make than that many random pages.
        random_bytes = np.random.default_rng(0).integers(256, size=page_bytes + pages - 1, dtype=np.uint8)
        return torch.from_numpy(random_bytes).to(self._pool.device).unfold(0, page_bytes, 1)

    def _read_events(self) -> Iterator[link.LinkEvent]:
        while True:
            try:
                batch = self._batches.get(timeout=TIMEOUT_SECONDS)
            except Empty:
                raise TransomError(f"the transfer was silent for {TIMEOUT_SECONDS} s") from None
            if isinstance(batch, Exception):
                raise batch
            yield from batch


def time_transfer(workload: Workload, devices: tuple[str, str] = ("cpu", "cpu"), repeats: int = 5) -> LinkResult:
    """Start a sending process, and return the median time from planning a transfer until the receiver has closed it.

    `devices` are the sender's and the receiver's. One more transfer comes first, which connects and is not counted.
    """
    sender_device, receiver_device = devices
    receiver = _End(workload, receiver_device, is_sender=False)
    processes = multiprocessing.get_context("spawn")
    our_pipe, their_pipe = processes.Pipe()
    sender = processes.Process(target=_send_when_asked, args=(their_pipe, workload, sender_device), daemon=True)
    sender.start()
    their_pipe.close()
    try:
        address = our_pipe.recv()
        routes = [link.Route(address, transfer_id) for transfer_id in range(repeats + 1)]
        times = [_time_one_transfer(receiver, route, workload) for route in routes]
        [transport] = receiver.link.transports.values()
    except EOFError:
        raise TransomError("the sending process could not start") from None
    finally:
        sender.kill()
        receiver.link.close()
    if not receiver.has_the_content():
        raise TransomError("the pages arrived with other bytes than were sent")
    return LinkResult(statistics.median(times[1:]), transport)


def _time_one_transfer(receiver: _End, route: link.Route, workload: Workload) -> float:
    started_at = time.perf_counter()
    request = RequestInfo(
        tokens=b"",
        scope=b"",
        tokens_per_block=1,
        page_bytes=workload.page_bytes,
        windows={},
        message_bytes=PACKED_MESSAGE_BYTES,
    )
    transfer = IncomingTransfer(route, receiver.plan_spans(), TIMEOUT_SECONDS, now=0)
    receiver.link.perform(transfer.start(request))
    receiver.see_through(transfer)
    return time.perf_counter() - started_at


def _send_when_asked(pipe: Connection, workload: Workload, device: str) -> None:
    """Run the sending process, which answers each request with all its pages."""
    sender = _End(workload, device, is_sender=True)
    pipe.send(sender.link.address)
    for event in sender.events:
        if not (isinstance(event, link.MessageReceived) and isinstance(event.message, RequestInfo)):
            break
        transfer = OutgoingTransfer(event.route, workload.pages, event.message.message_bytes, TIMEOUT_SECONDS, now=0)
        sender.link.perform(transfer.send(sender.plan_spans(), now=0))
        sender.see_through(transfer)
