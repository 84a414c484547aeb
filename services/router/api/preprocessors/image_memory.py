"""Bounds the memory that a process's requests hold for images. A file of 100 bytes can make megabytes of tiles."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from transom.services.router.errors import ApiError

MAX_WAITING_BYTES = 512 << 20
"""Of the bodies and downloads whose images have yet to be decoded."""


class ImageMemory:
    """Images are decoded only while the tiles of running requests take less than `most_tile_bytes`."""

    def __init__(self, most_tile_bytes: int) -> None:
        self._most_tile_bytes = most_tile_bytes
        self._tile_bytes = 0
        self._waiting_bytes = 0
        self._has_more_room = asyncio.Event()

    @contextmanager
    def holding_files(self) -> Iterator[Callable[[int], None]]:
        """Give a function that counts more bytes for one request, or raises a 503."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            if self._waiting_bytes + size > MAX_WAITING_BYTES:
                raise ApiError(503, "the server holds too many images that wait to be decoded; try again")
            held += size
            self._waiting_bytes += size

        try:
            yield hold
        finally:
            self._waiting_bytes -= held

    async def until_room_for_tiles(self) -> None:
        while self._tile_bytes >= self._most_tile_bytes:
            self._has_more_room.clear()
            await self._has_more_room.wait()

    @contextmanager
    def holding_tiles(self, size: int) -> Iterator[None]:
        self._tile_bytes += size
        try:
            yield
        finally:
            self._tile_bytes -= size
            self._has_more_room.set()
