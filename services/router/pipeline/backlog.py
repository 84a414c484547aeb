"""What workers have sent for a request, and its reply has not yet been written from."""

import asyncio
from typing import Generic, TypeVar

Item = TypeVar("Item")

MAX_UNREAD_TOKENS = 16384
MAX_UNREAD_LOGPROBS = 5 * MAX_UNREAD_TOKENS
"""A token with many alternatives takes kilobytes."""
MAX_TOKENS_PER_TURN = 512


class Backlog(Generic[Item]):
    """A queue for one reader, whose writers never wait: they are told when it is full, and are trusted to stop.

    The reader takes all that has gathered, so that the further behind it is, the fewer writes its tokens need.
    """

    def __init__(self, logprobs_per_token: int) -> None:
        self._capacity = min(MAX_UNREAD_TOKENS, MAX_UNREAD_LOGPROBS // max(1, logprobs_per_token))
        self._items: list[Item] = []
        self._arrival: asyncio.Future[None] | None = None
        self._emptied: asyncio.Event | None = None
        self._loop = asyncio.get_running_loop()

    def put(self, item: Item) -> bool:
        """Add an item, and return whether there is room for more."""
        self._items.append(item)
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)
        return len(self._items) < self._capacity

    def wake(self) -> None:
        """Let a `take` that is waiting return without items."""
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    async def take(self) -> list[Item]:
        """Wait for items, and return the oldest. Other requests get their turn before each call returns."""
        if self._items:
            await asyncio.sleep(0)
        else:
            self._arrival = self._loop.create_future()
            await self._arrival
        taken = self._items[:MAX_TOKENS_PER_TURN]
        del self._items[:MAX_TOKENS_PER_TURN]
        if self._emptied is not None and not self._items:
            self._emptied.set()
            self._emptied = None
        return taken

    async def until_empty(self) -> None:
        if self._items:
            self._emptied = self._emptied or asyncio.Event()
            await self._emptied.wait()
