"""Sends pages from the pool and receives them into it.

A whole page, or a contiguous cut of one, moves in place. Any other cut is copied through a staging buffer.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from transom.transceiver.link import Drained, LinkEvent, PagesEnded, Part, Route
from transom.transceiver.ucx import framing
from transom.transceiver.ucx.driver import Driver, OnEnd
from transom.transceiver.ucx.endpoints import Endpoints
from transom.transceiver.ucx.staging import Release, StagingBuffers


@dataclass
class _Expected:
    """What this rank is receiving of one transfer."""

    route: Route
    pages: dict[int, Part]
    """Those that have not arrived yet, by their number."""
    in_flight: int = 0
    stopping: bool = False


class PageExchange:
    """Moves the pages of one rank's pool, and keeps track of which UCX is still touching."""

    def __init__(self, pool: Any, driver: Driver, endpoints: Endpoints, staging: StagingBuffers) -> None:
        self._pool = pool
        self._driver = driver
        self._endpoints = endpoints
        self._staging = staging
        self._expected: dict[int, _Expected] = {}
        # Numbers of pages, by transfer and error, so that one event reports many.
        self._ended: defaultdict[tuple[Route, str | None], list[int]] = defaultdict(list)

    def send(self, route: Route, number: int, part: Part) -> None:
        view = self._pool[part.page][part.cut]
        peer = part.peer or route.peer
        tag = framing.page_tag(route.transfer_id, number)
        on_end = partial(self._end_send, route, number)
        if not part.cut or self._driver.is_contiguous(view):
            self._endpoints.send(peer, view, tag, on_end)
        else:
            self._staging.ask(route.peer, use=partial(self._send_staged, peer, view, tag, on_end), fail=on_end)

    def expect(self, route: Route, pages: dict[int, Part]) -> None:
        self._expected[route.transfer_id] = _Expected(route, pages)

    def stop_expecting(self, route: Route) -> None:
        expected = self._expected[route.transfer_id]
        expected.pages.clear()
        expected.stopping = True

    def accept(self, arrival: Any, transfer_id: int, number: int) -> None:
        """Receive a page that has announced itself. One that is late, unknown or repeated is dropped."""
        expected = self._expected.get(transfer_id)
        if expected is None or number not in expected.pages:
            self._driver.discard(arrival)
            return
        part = expected.pages.pop(number)
        view = self._pool[part.page][part.cut]
        expected.in_flight += 1
        on_end = partial(self._end_receive, expected, number)
        if arrival.length != view.nbytes:
            self._reject(arrival, on_end, f"the page has {arrival.length} bytes, not {view.nbytes}")
        elif not part.cut or self._driver.is_contiguous(view):
            self._driver.receive(arrival, view, on_end)
        else:
            receive = partial(self._receive_staged, arrival, view, on_end)
            self._staging.ask(expected.route.peer, use=receive, fail=partial(self._reject, arrival, on_end))

    def report_ended(self, report: Callable[[LinkEvent], None]) -> None:
        """Report the pages that have ended since the last call, and then the transfers that have drained."""
        for (route, error), numbers in self._ended.items():
            report(PagesEnded(route, tuple(numbers), error))
            if error is None:
                self._endpoints.note_transport(route.peer)
        self._ended.clear()
        for transfer_id, expected in list(self._expected.items()):
            if expected.stopping and not expected.in_flight:
                del self._expected[transfer_id]
                report(Drained(expected.route))

    def _send_staged(self, peer: bytes, view: Any, tag: int, on_end: OnEnd, buffer: Any, release: Release) -> None:
        def on_sent(error: str | None) -> None:
            release()
            on_end(error)

        staged = _shaped_like(view, buffer)
        self._staging.copy(staged, view)
        self._endpoints.send(peer, staged, tag, on_sent)

    def _receive_staged(self, arrival: Any, view: Any, on_end: OnEnd, buffer: Any, release: Release) -> None:
        staged = _shaped_like(view, buffer)

        def on_received(error: str | None) -> None:
            if error is None:
                self._staging.copy(view, staged)
            release()
            on_end(error)

        self._driver.receive(arrival, staged, on_received)

    def _reject(self, arrival: Any, on_end: OnEnd, reason: str) -> None:
        self._driver.discard(arrival)
        on_end(reason)

    def _end_send(self, route: Route, number: int, error: str | None) -> None:
        self._ended[route, error].append(number)

    def _end_receive(self, expected: _Expected, number: int, error: str | None) -> None:
        expected.in_flight -= 1
        self._ended[expected.route, error].append(number)


def _shaped_like(view: Any, buffer: Any) -> Any:
    """Return the start of a staging buffer as a contiguous array of the view's shape."""
    return buffer[: view.nbytes].reshape(view.shape)
