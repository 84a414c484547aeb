"""The limit on how many requests may wait for their first token."""

import weakref

from transom.services.router.errors import ApiError
from transom.services.router.fleet.counts import Count, Counts


class QueuePlace:
    """Counts one request until `leave` is first called, or, for a response that was never sent, until it is dropped."""

    def __init__(self, queued: Count) -> None:
        queued.add(1)
        self._uncount = weakref.finalize(self, queued.add, -1)

    def leave(self) -> None:
        self._uncount()


def join_queue(counts: Counts, limit: int) -> QueuePlace:
    with counts.exclusive():
        if counts.queued_requests.total >= limit:
            message = f"the queue is full: {limit} requests are waiting for their first token"
            raise ApiError(429, message, code="queue_full")
        return QueuePlace(counts.queued_requests)
