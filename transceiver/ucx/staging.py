"""Preallocated buffers for parts of pages that are not contiguous. A transfer that needs more goes in pieces."""

from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import numpy as np

Release = Callable[[], None]
Use = Callable[[Any, Release], None]


class StagingBuffers:
    def __init__(self, buffers: Any = (), copy: Callable[[Any, Any], None] = np.copyto) -> None:
        """Each row of `buffers` has a page's bytes, in the pool's kind of memory. `copy` returns when it has ended."""
        self.copy = copy
        self._free = list(buffers)
        self._held: Counter[bytes] = Counter()
        self._waiting: dict[bytes, deque[tuple[Use, Callable[[str], None]]]] = {}

    def ask(self, peer: bytes, use: Use, fail: Callable[[str], None]) -> None:
        self._waiting.setdefault(peer, deque()).append((use, fail))

    def hand_out(self) -> bool:
        """Returns whether anyone got one."""
        has_served = False
        for peer, queue in list(self._waiting.items()):
            # Each peer leaves as many as it takes, so a frozen one does not hold up the others.
            while queue and self._held[peer] < len(self._free):
                has_served, (use, _) = True, queue.popleft()
                self._lend(peer, use)
            if not queue:
                self._waiting.pop(peer, None)
        return has_served

    def abandon(self, peer: bytes, reason: str) -> None:
        queue = self._waiting.pop(peer, deque())
        while queue:
            queue.popleft()[1](reason)

    def _lend(self, peer: bytes, use: Use) -> None:
        buffer = self._free.pop()
        self._held[peer] += 1

        def release() -> None:
            self._free.append(buffer)
            self._held -= Counter([peer])

        use(buffer, release)
