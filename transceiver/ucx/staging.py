"""Preallocated buffers for parts of pages that are not contiguous. A transfer that needs more goes in pieces."""

from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Release = Callable[[], None]
Use = Callable[[Any, Release], None]


class _Waiter(NamedTuple):
    use: Use
    fail: Callable[[str], None]


class StagingBuffers:
    """Lends buffers to the sends and receives that wait for one, in order for each peer.

    Each row of `buffers` has a page's bytes, in the pool's kind of memory. `copy(target, source)` returns when the
    copy has ended.
    """

    def __init__(self, buffers: Any = (), copy: Callable[[Any, Any], None] = np.copyto) -> None:
        self.copy = copy
        self._free = list(buffers)
        self._lent: Counter[bytes] = Counter()
        self._waiting: dict[bytes, deque[_Waiter]] = {}

    def ask(self, peer: bytes, use: Use, fail: Callable[[str], None]) -> None:
        """Queue for a buffer. Later, either `use` gets one and a way to release it, or `fail` gets a reason."""
        self._waiting.setdefault(peer, deque()).append(_Waiter(use, fail))

    def hand_out(self) -> bool:
        """Lend free buffers to those who wait. Returns whether anyone got one."""
        has_served = False
        for peer, queue in list(self._waiting.items()):
            # A peer gets a buffer only while it has fewer than are free, so a frozen one cannot take them all.
            while queue and self._lent[peer] < len(self._free):
                self._lend(peer, queue.popleft().use)
                has_served = True
            if not queue:
                self._waiting.pop(peer, None)
        return has_served

    def abandon(self, peer: bytes, reason: str) -> None:
        """Fail all that wait on behalf of a lost peer."""
        queue = self._waiting.pop(peer, deque())
        # The queue is emptied, not just dropped, since `hand_out` may be in the middle of it.
        while queue:
            queue.popleft().fail(reason)

    def _lend(self, peer: bytes, use: Use) -> None:
        buffer = self._free.pop()
        self._lent[peer] += 1

        def release() -> None:
            self._free.append(buffer)
            self._lent[peer] -= 1
            if not self._lent[peer]:
                del self._lent[peer]

        use(buffer, release)
