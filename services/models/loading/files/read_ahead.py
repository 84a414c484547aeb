"""Brings the bytes that a rank is about to copy into the page cache, many at once.

A mapped file is otherwise read one page fault at a time, and each fault also reads what lies around it, which belongs
to other ranks. Nothing here decides what is loaded: bytes that it misses are read by those faults.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from torch import Tensor

from transom.services.models.loading.files.tensors import WORTH_MAPPING_BYTES, Extent

_THREADS = 8
_PIECE_BYTES = 4 << 20
# Enough to keep the threads busy, and few enough to stay in the page cache until their turn.
_TURNS_AHEAD = 32
# Less than this is read sooner than threads are started.
_WORTH_THREADS_BYTES = 1 << 20


@dataclass(frozen=True)
class Footprint:
    """Where a matrix's bytes lie. A cut of its columns has the same footprint, since it has a bit of every page."""

    by_row: tuple[Extent, ...] = ()
    """The tensors that have a run of bytes for each of `stored_rows`, and are read only where rows are kept."""
    whole: tuple[Extent, ...] = ()
    stored_rows: int = 0
    kept_rows: range = range(0)

    def take_rows(self, rows: slice | Tensor) -> Self:
        if isinstance(rows, slice):
            return replace(self, kept_rows=self.kept_rows[rows])
        # Indices mostly reorder a run of rows. A later cut of them is not followed.
        around = self.take_rows(slice(int(rows.min()), int(rows.max()) + 1))
        return type(self)(whole=tuple(around.extents()))

    def extents(self) -> Iterator[Extent]:
        yield from self.whole
        if self.kept_rows:
            for extent in self.by_row:
                is_copied_whole = extent.size < WORTH_MAPPING_BYTES
                kept = extent.part(self.kept_rows[0], self.kept_rows[-1] + 1, self.stored_rows)
                yield extent if is_copied_whole else kept


def read_now(footprints: Iterable[Footprint]) -> None:
    with reading_ahead([footprints]) as wait_for:
        wait_for(0)


@contextmanager
def reading_ahead(turns: Sequence[Iterable[Footprint]]) -> Iterator[Callable[[int], None]]:
    """Yield a function that waits for the bytes of one turn, such as an expert's, while those of the next are read."""
    extents = [{extent for footprint in turn for extent in footprint.extents()} for turn in turns]
    if sum(extent.size for turn in extents for extent in turn) < _WORTH_THREADS_BYTES:
        yield lambda _: None
        return

    threads = ThreadPoolExecutor(_THREADS, "read-ahead")
    started: list[list[Future[None]]] = []

    def wait_for(index: int) -> None:
        for turn in extents[len(started) : index + _TURNS_AHEAD]:
            started.append([threads.submit(_cache, piece) for extent in turn for piece in _pieces(extent)])
        wait(started[index])

    try:
        yield wait_for
    finally:
        threads.shutdown(cancel_futures=True)


def _pieces(extent: Extent) -> list[Extent]:
    count = -(-extent.size // _PIECE_BYTES)
    return [extent.part(index, index + 1, count) for index in range(count)]


def _cache(extent: Extent) -> None:
    """Sending bytes to nowhere reads them without a copy. Unlike advice to the kernel, no file system ignores it."""
    with suppress(OSError), extent.path.open("rb", buffering=0) as file, Path(os.devnull).open("wb") as nowhere:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # so that the kernel reads no further
        os.sendfile(nowhere.fileno(), file.fileno(), extent.start, extent.size)
