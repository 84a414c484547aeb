"""Shares a rank's few staging buffers among the messages that wait for one. It does no I/O.

Theory of operation
-------------------

A buffer that is lent for a frozen peer stays lent until that peer is given up. So a peer gets another buffer only while
it has fewer than are free: of 8, one frozen peer holds at most 4, and a second one 2 more.

A send holds its buffer until the peer has one to receive into, so two workers that send to each other could deadlock.
A receive waits for nothing more, since it starts only once the sender has packed. So the last buffer is for receives.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

Release = Callable[[], None]
Use = Callable[[Any, Release], None]


class Direction(Enum):
    SEND = auto()
    RECEIVE = auto()


class _Borrower(NamedTuple):
    peer: bytes
    direction: Direction


class _Waiter(NamedTuple):
    use: Use
    fail: Callable[[str], None]


class StagingBuffers:
    """Lends two or more buffers. Each peer's sends are served in order, and so are its receives."""

    def __init__(self, buffers: Iterable[Any]) -> None:
        self._free = list(buffers)  # A stack, since the buffer that was used last is likeliest to be in a cache.
        self._lent: Counter[_Borrower] = Counter()
        self._waiting: dict[_Borrower, deque[_Waiter]] = {}

    def ask(self, peer: bytes, direction: Direction, use: Use, fail: Callable[[str], None]) -> None:
        """Queue for a buffer. Later, either `use` gets one and a way to release it, or `fail` gets a reason."""
        self._waiting.setdefault(_Borrower(peer, direction), deque()).append(_Waiter(use, fail))

    def hand_out(self) -> bool:
        """Lend one buffer to each borrower that may have it, and return whether there was any.

        Only one, so that UCX gets a turn between two copies.
        """
        has_served = False
        for borrower in list(self._waiting):
            # A send that fails at once abandons its peer's other waiters.
            if borrower in self._waiting and self._may_borrow(borrower):
                self._lend(borrower)
                has_served = True
        return has_served

    def abandon(self, peer: bytes, reason: str) -> None:
        """Fail all that wait on behalf of a lost peer."""
        for direction in Direction:
            for waiter in self._waiting.pop(_Borrower(peer, direction), ()):
                waiter.fail(reason)

    def _may_borrow(self, borrower: _Borrower) -> bool:
        kept_for_receives = 1 if borrower.direction is Direction.SEND else 0
        return self._lent[borrower] < len(self._free) - kept_for_receives

    def _lend(self, borrower: _Borrower) -> None:
        queue = self._waiting.pop(borrower)
        waiter = queue.popleft()
        if queue:
            self._waiting[borrower] = queue  # It goes to the back, so that borrowers take turns.
        buffer = self._free.pop()
        self._lent[borrower] += 1

        def release() -> None:
            self._free.append(buffer)
            self._lent[borrower] -= 1
            if not self._lent[borrower]:
                del self._lent[borrower]

        waiter.use(buffer, release)
