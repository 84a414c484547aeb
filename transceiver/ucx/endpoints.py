"""Keeps an endpoint to each peer: opens it on first use, and closes it when the peer is lost.

UCX pairs our nth endpoint to a peer with its nth to us, and gives one that has no partner a hidden one. A hidden
endpoint cannot be closed, so its sockets leak and a stuck receive on it never ends. Each message therefore says which
of its sender's endpoints it came by, and a side that is behind opens endpoints until the two counts agree.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from transom.proto.codec import ProtocolError
from transom.transceiver.link import LinkEvent, PeerLost
from transom.transceiver.ucx import framing
from transom.transceiver.ucx.direct_reads import Offers
from transom.transceiver.ucx.driver import Driver, OnEnd
from transom.transceiver.ucx.staging import StagingBuffers
from transom.transceiver.ucx.transports import Transports, fastest_lane

_MOST_ENDPOINTS_SKIPPED = 64


class Endpoints:
    """Sends to peers by their address, and reports a PeerLost for each that cannot be reached."""

    def __init__(
        self, driver: Driver, staging: StagingBuffers, offers: Offers, report: Callable[[LinkEvent], None]
    ) -> None:
        self.transports = Transports(driver)
        self._driver = driver
        self._staging = staging
        self._offers = offers
        self._report = report
        self._send_errors: tuple[type[Exception], ...] = (*driver.errors, ProtocolError)
        self._open: dict[bytes, Any] = {}
        self._times_opened: Counter[bytes] = Counter()
        self._other_ranks: defaultdict[bytes, set[bytes]] = defaultdict(set)

    def send(self, peer: bytes, buffer: Any, tag: int, on_end: OnEnd) -> None:
        """Post a send. `on_end` is called even if the peer cannot be reached."""
        try:
            if peer not in self._open:
                self._reopen(peer)
            self._driver.send(self._open[peer], buffer, tag, on_end)
        except self._send_errors as error:
            on_end(str(error))
            self.disconnect(peer, f"the peer cannot be reached: {error}")

    def connection_number(self, peer: bytes) -> int:
        """Return which of our endpoints to the peer, counting from 1, the next send will use."""
        if peer in self._open:
            return self._times_opened[peer]
        return self._times_opened[peer] + 1

    def catch_up(self, peer: bytes, connection_number: int) -> None:
        """Open endpoints to the peer until we have opened as many as it has to us."""
        behind = connection_number - self._times_opened[peer]
        for _ in range(min(behind, _MOST_ENDPOINTS_SKIPPED)):
            error = self._driver.error_of(lambda: self._reopen(peer))
            if error:
                self.disconnect(peer, f"the peer cannot be reached: {error}")
                return

    def add_rank(self, peer: bytes, rank_address: bytes) -> None:
        """Note that an address is another rank of the peer's worker, and so is to be disconnected with it."""
        self._other_ranks[peer].add(rank_address)

    def is_on_this_host(self, peer: bytes) -> bool:
        """Whether UCX would copy host memory directly between this process and the peer's."""
        return self._lane_for_host_memory(peer) == "cma"

    def is_over_tcp(self, peer: bytes) -> bool:
        """Whether UCX has nothing better than TCP for host memory."""
        return self._lane_for_host_memory(peer) == "tcp"

    def watch_transport(self, peer: bytes, size_bytes: int, on_end: OnEnd) -> OnEnd:
        """Learn the peer's transport from a message of pages. Returns what to call at its end, for `on_end`."""
        endpoint = self._open.get(peer)
        if endpoint is None or not endpoint.alive:
            return on_end
        return self.transports.watch(peer, endpoint.handle, size_bytes, on_end)

    def disconnect(self, peer: bytes, reason: str) -> None:
        """End all that is waiting for the peer or in flight with it, at any of its ranks."""
        self._staging.abandon(peer, reason)
        self._close(peer)
        for rank_address in self._other_ranks.pop(peer, ()):
            self._close(rank_address)
        self._report(PeerLost(peer, reason))

    def disconnect_broken(self) -> None:
        for peer, endpoint in list(self._open.items()):
            if not endpoint.alive:
                error = self._driver.error_of(endpoint.raise_on_error)
                self.disconnect(peer, f"the connection broke: {error}")

    def disconnect_all(self, reason: str) -> None:
        for peer in list(self._open):
            self.disconnect(peer, reason)

    def _lane_for_host_memory(self, peer: bytes) -> str | None:
        endpoint = self._open.get(peer)
        if endpoint is None or not endpoint.alive:
            return None
        return fastest_lane(endpoint.handle, is_device_memory=False)

    def _reopen(self, peer: bytes) -> None:
        self._close(peer)
        self._open[peer] = self._driver.connect(framing.unseal_address(peer))
        self._times_opened[peer] += 1

    def _close(self, peer: bytes) -> None:
        endpoint = self._open.pop(peer, None)
        if endpoint is not None:
            self._driver.disconnect(endpoint)
            self.transports.forget(peer)
            self._offers.abandon(peer)
