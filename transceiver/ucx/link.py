"""The link on UCX: pages go from pool to pool, on a thread that sleeps when nothing moves.

Receives are posted only for messages that have already announced themselves. That lets each length
be checked before it touches memory, and leaves no unmatched receive, which UCXX could not cancel.
UCXX's public progress modes spin a core, so this file, and no other, uses its private module.
"""

import logging
import os
import re
import select
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, get_args

import numpy as np

from transom import TransomError
from transom.proto.codec import MAX_MESSAGE_BYTES, ProtocolError, decode, encode
from transom.proto.transfer import Heartbeat, TransferMessage
from transom.transceiver.link import (
    Disconnect,
    Drained,
    Expecting,
    ExpectPages,
    LinkAction,
    LinkEvent,
    MessageReceived,
    MessageUnreadable,
    PagesEnded,
    Part,
    PeerLost,
    Route,
    SendMessage,
    SendPages,
    StopExpecting,
)
from transom.transceiver.ucx import framing
from transom.transceiver.ucx.staging import Release, StagingBuffers
from transom.transceiver.ucx.transports import transport_of

log = logging.getLogger(__name__)

_ENVIRONMENT_DEFAULTS = {
    "UCX_TCP_TX_SEG_SIZE": "1M",
    "UCX_TCP_RX_SEG_SIZE": "1M",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    # Selects direct copies between processes of one host. Safe only because pages wait for a Commit.
    "UCX_CMA_MEMORY_INVALIDATE": "y",
}
# Peers that differ in these can crash each other.
_SHARED_SETTINGS = ("UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE")
_MOST_ENDPOINTS_SKIPPED = 64


@dataclass
class _Operation:
    """A posted request, and what to do when it ends. It keeps UCX's buffer alive until then."""

    request: Any
    buffer: Any
    on_end: Callable[[str | None], None]


@dataclass
class _Expected:
    route: Route
    pages: dict[int, Part]
    in_flight: int = 0
    stopping: bool = False


def describe_ucx() -> tuple[str, list[str]]:
    """Its version and transports. Call this only once a link has been made, which sets UCX's environment."""
    from ucxx._lib import libucxx

    transports = re.findall(r"resource \d+ .* (\w+)/", libucxx.UCXContext().info)
    return ".".join(map(str, libucxx.get_ucx_version())), list(dict.fromkeys(transports))


class UcxLink:
    """`pool` is a contiguous byte array of pages, in host or CUDA memory. Only the parts of `rank` concern this link.

    `enter_device` makes the pool's CUDA context current on the calling thread. The link knows no compute stream: a
    page must be written before it is sent, and a PagesEnded comes only once UCX's own copy has ended.
    """

    def __init__(
        self,
        pool: Any,
        loopback_only: bool,
        enter_device: Callable[[], None] = lambda: None,
        secret: bytes = b"",
        rank: int = 0,
        staging: StagingBuffers | None = None,
    ) -> None:
        enter_device()
        self._enter_device, self._secret, self._rank = enter_device, secret, rank
        self._staging = staging or StagingBuffers()
        # UCX reads its environment when it is first imported.
        for name, value in _ENVIRONMENT_DEFAULTS.items():
            os.environ.setdefault(name, value)
        if loopback_only:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        from ucxx._lib import arr, libucxx

        self._ucx, self._as_array = libucxx, arr.Array
        if not self._as_array(pool).c_contiguous:
            raise ValueError("the pool must be contiguous: UCX would send the wrong bytes of a strided one")
        try:
            context = libucxx.UCXContext(feature_flags=(libucxx.Feature.TAG, libucxx.Feature.WAKEUP))
            self._worker = libucxx.UCXWorker(context)
        except (libucxx.UCXError, RuntimeError) as error:
            raise TransomError(f"UCX could not start ({error}); check UCX_NET_DEVICES and UCX_TLS") from None
        if self._as_array(pool).cuda and not context.cuda_support:
            raise TransomError("UCX has no CUDA transport; add cuda_copy and cuda_ipc to UCX_TLS, or unset it")
        self._worker.init_blocking_progress_mode()
        self.address = framing.seal_address(self._worker.address.tobytes())
        self.settings = {name: os.environ[name] for name in _SHARED_SETTINGS}
        self.settings["cluster_token"] = "set" if secret else "unset"
        self.transports: dict[bytes, str] = {}
        """By peer, once pages have moved. The link's thread replaces it whole, so any thread may read it."""
        self._pool = pool
        self._endpoints: dict[bytes, Any] = {}
        self._opened: Counter[bytes] = Counter()
        self._ranks_of: defaultdict[bytes, set[bytes]] = defaultdict(set)
        self._expected: dict[int, _Expected] = {}
        self._operations: list[_Operation] = []
        self._events: list[LinkEvent] = []
        self._ended_pages: defaultdict[tuple[Route, str | None], list[int]] = defaultdict(list)
        self._actions: SimpleQueue[LinkAction | None] = SimpleQueue()
        self._wake_up = os.eventfd(0, os.EFD_NONBLOCK)

    def start(self, deliver: Callable[[list[LinkEvent] | Exception], None]) -> None:
        """Start the link's thread. It calls `deliver` with events, or with the exception that ended it."""

        def run() -> None:
            try:
                self._enter_device()
                self._run(deliver)
            except Exception as error:
                deliver(error)

        self._thread = threading.Thread(target=run, name="ucx", daemon=True)
        self._thread.start()

    def perform(self, actions: list[LinkAction]) -> None:
        for action in actions:
            self._actions.put(action)
        if actions:
            os.eventfd_write(self._wake_up, 1)

    def close(self) -> None:
        self._actions.put(None)
        os.eventfd_write(self._wake_up, 1)
        self._thread.join()
        os.close(self._wake_up)

    def _run(self, deliver: Callable[[list[LinkEvent]], None]) -> None:
        sleeper = select.poll()
        sleeper.register(self._worker.epoll_file_descriptor, select.POLLIN)
        sleeper.register(self._wake_up, select.POLLIN)
        while True:
            while not self._actions.empty():
                if (action := self._actions.get()) is None:
                    for peer in list(self._endpoints):
                        self._disconnect(peer, "the link was closed")
                    return
                self._perform(action)
            self._worker.progress()
            accepted = self._accept_arrivals()
            self._reap()
            accepted |= self._staging.hand_out()
            if self._events:
                events, self._events = self._events, []
                deliver(events)
            elif not accepted and self._worker.arm() and self._wake_up in dict(sleeper.poll()):
                os.eventfd_read(self._wake_up)

    def _perform(self, action: LinkAction) -> None:
        match action:
            case SendMessage(route, message):
                connection = self._opened[route.peer] + (route.peer not in self._endpoints)
                signed = framing.join_message(
                    self.address, connection, encode(message), route.transfer_id, self._secret
                )
                data = np.frombuffer(signed, np.uint8)
                self._send(route.peer, data, framing.message_tag(route.transfer_id), lambda error: None)
            case SendPages(route, pages):
                for number, part in self._own_parts(route, pages.items()).items():
                    self._send_part(route, number, part)
            case ExpectPages(route, pages):
                self._expected[route.transfer_id] = _Expected(route, self._own_parts(route, enumerate(pages)))
                if self._rank:
                    self._events.append(Expecting(route))
            case StopExpecting(route):
                self._expected[route.transfer_id].pages.clear()
                self._expected[route.transfer_id].stopping = True
            case Disconnect(peer, reason):
                self._disconnect(peer, reason)

    def _own_parts(self, route: Route, parts: Iterable[tuple[int, Part]]) -> dict[int, Part]:
        own = {number: part for number, part in parts if part.rank == self._rank}
        # Any message will do: it keeps the two ranks' endpoints paired.
        for peer in {part.peer for part in own.values() if part.peer}:
            self._ranks_of[route.peer].add(peer)
            self._perform(SendMessage(route._replace(peer=peer), Heartbeat(is_reply=True)))
        return own

    def _send_part(self, route: Route, number: int, part: Part) -> None:
        view, tag = self._pool[part.page][part.cut], framing.page_tag(route.transfer_id, number)
        peer, end_page = part.peer or route.peer, self._page_ender(route, number)
        if not part.cut or self._as_array(view).c_contiguous:
            return self._send(peer, view, tag, end_page)

        def send_from(buffer: Any, release: Release) -> None:
            def on_end(error: str | None) -> None:
                release()
                end_page(error)

            self._staging.copy(staged := buffer[: view.nbytes].reshape(view.shape), view)
            self._send(peer, staged, tag, on_end)

        self._staging.ask(route.peer, send_from, end_page)

    def _send(self, peer: bytes, buffer: Any, tag: int, on_end: Callable[[str | None], None]) -> None:
        try:
            if peer not in self._endpoints:
                self._open_endpoint(peer)
            request = self._endpoints[peer].tag_send(self._as_array(buffer), self._ucx.UCXXTag(tag))
        except (self._ucx.UCXError, RuntimeError, ProtocolError) as error:
            on_end(str(error))
            self._disconnect(peer, f"the peer cannot be reached: {error}")
        else:
            self._operations.append(_Operation(request, buffer, on_end))

    def _open_endpoint(self, peer: bytes) -> None:
        self._close_endpoint(peer)
        address = self._ucx.UCXAddress.create_from_buffer(framing.unseal_address(peer))
        self._endpoints[peer] = self._worker.create_endpoint_from_worker_address(address, True)
        self._opened[peer] += 1

    def _close_endpoint(self, peer: bytes) -> None:
        if (endpoint := self._endpoints.pop(peer, None)) is not None:
            endpoint.close_blocking()
            self.transports = {other: name for other, name in self.transports.items() if other != peer}

    def _catch_up(self, peer: bytes, connection: int) -> None:
        """UCX pairs our nth endpoint to a peer with its nth to us, and gives one that has no partner a hidden one.

        A hidden endpoint cannot be closed, so its sockets leak and a stuck receive on it never ends.
        """
        for _ in range(min(connection - self._opened[peer], _MOST_ENDPOINTS_SKIPPED)):
            if error := self._error_of(lambda: self._open_endpoint(peer)):
                return self._disconnect(peer, f"the peer cannot be reached: {error}")

    def _page_ender(self, route: Route, number: int) -> Callable[[str | None], None]:
        return lambda error: self._ended_pages[route, error].append(number)

    def _accept_arrivals(self) -> bool:
        accepted = False
        any_tag = (self._ucx.UCXXTag(0), self._ucx.UCXXTagMask(0))
        while (arrival := self._worker.tag_probe(*any_tag, remove=True)).matched:
            accepted = True
            transfer_id, number = framing.split_tag(arrival.sender_tag.value)
            if number is None:
                self._accept_message(arrival, transfer_id)
            else:
                self._accept_page(arrival, transfer_id, number)
        return accepted

    def _accept_message(self, arrival: Any, transfer_id: int) -> None:
        if arrival.length > MAX_MESSAGE_BYTES:
            log.warning("dropped a peer message of %d bytes: the limit is %d", arrival.length, MAX_MESSAGE_BYTES)
            self._discard(arrival)
            return
        buffer = np.empty(arrival.length, np.uint8)

        def on_end(error: str | None) -> None:
            if error is None:
                self._read_message(transfer_id, buffer.tobytes())

        self._receive(arrival, buffer, on_end)

    def _read_message(self, transfer_id: int, data: bytes) -> None:
        route = None
        try:
            peer, connection, payload = framing.split_message(data, transfer_id, self._secret)
            self._catch_up(peer, connection)
            route = Route(peer, transfer_id)
            self._events.append(MessageReceived(route, decode(payload, *get_args(TransferMessage))))
        except ProtocolError as error:
            log.warning("unreadable peer message: %s", error)
            if route is not None:
                self._events.append(MessageUnreadable(route, str(error)))

    def _accept_page(self, arrival: Any, transfer_id: int, number: int) -> None:
        expected = self._expected.get(transfer_id)
        if expected is None or number not in expected.pages:
            self._discard(arrival)
            return
        part = expected.pages.pop(number)
        view = self._pool[part.page][part.cut]
        expected.in_flight += 1

        def end_page(error: str | None) -> None:
            expected.in_flight -= 1
            self._ended_pages[expected.route, error].append(number)

        def fail(reason: str) -> None:
            self._discard(arrival)
            end_page(reason)

        def receive_into(buffer: Any, release: Release) -> None:
            def on_end(error: str | None) -> None:
                if error is None:
                    self._staging.copy(view, staged)
                release()
                end_page(error)

            self._receive(arrival, staged := buffer[: view.nbytes].reshape(view.shape), on_end)

        if arrival.length != view.nbytes:
            fail(f"the page has {arrival.length} bytes, not {view.nbytes}")
        elif not part.cut or self._as_array(view).c_contiguous:
            self._receive(arrival, view, end_page)
        else:
            self._staging.ask(expected.route.peer, receive_into, fail)

    def _discard(self, arrival: Any) -> None:
        # Too small a buffer ends the message on both sides without moving its bytes.
        self._receive(arrival, np.empty(1, np.uint8), lambda error: None)

    def _receive(self, arrival: Any, buffer: Any, on_end: Callable[[str | None], None]) -> None:
        request = self._worker.tag_recv_with_handle(self._as_array(buffer), arrival)
        self._operations.append(_Operation(request, buffer, on_end))

    def _reap(self) -> None:
        operations, self._operations = self._operations, []
        for operation in operations:
            if operation.request.completed:
                operation.on_end(self._error_of(operation.request.check_error))
            else:
                self._operations.append(operation)
        for (route, error), numbers in self._ended_pages.items():
            self._events.append(PagesEnded(route, tuple(numbers), error))
            if error is None and route.peer in self._endpoints.keys() - self.transports.keys():
                transport = transport_of(self._endpoints[route.peer].handle, self._as_array(self._pool).cuda)
                self.transports = self.transports | {route.peer: transport}
        self._ended_pages.clear()
        for transfer_id, expected in list(self._expected.items()):
            if expected.stopping and not expected.in_flight:
                del self._expected[transfer_id]
                self._events.append(Drained(expected.route))
        for peer, endpoint in list(self._endpoints.items()):
            if not endpoint.alive:
                self._disconnect(peer, f"the connection broke: {self._error_of(endpoint.raise_on_error)}")

    def _error_of(self, check: Callable[[], None]) -> str | None:
        try:
            check()
        except (self._ucx.UCXError, RuntimeError) as error:
            return str(error)
        return None

    def _disconnect(self, peer: bytes, reason: str) -> None:
        self._staging.abandon(peer, reason)
        for address in (peer, *self._ranks_of.pop(peer, ())):
            self._close_endpoint(address)
        self._events.append(PeerLost(peer, reason))
