"""The disk tier's files. One thread of their own reads and writes them, in the order asked.

A file is a header and a block's pages, rank by rank. The header is `TRKV`, the format version, the fingerprint of
the model and layout, the block's key, its group, and a SHA-256 digest of all the rest of the file. Numbers are
little-endian u32.
"""

import fcntl
import json
import logging
import os
import re
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from itertools import count
from pathlib import Path
from queue import Queue

from transom import TransomError
from transom.services.kvcache.layout import Layout
from transom.services.kvcache.tiers import DISK_HEADER_BYTES, Entry, Fetch

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MOST_UNWRITTEN_BYTES = 2 << 30
_FIELDS = struct.Struct("<4sI32s32sI")
_FILE_NAME = re.compile(r"(?P<key>[0-9a-f]{64})-(?P<group>[0-9]+)\.kv")


def _fingerprint(scope: bytes, layout: Layout, ranks: int) -> bytes:
    """A digest of the model and of the shape of its blocks. It is part of the format, so its inputs never change."""
    shape = layout.page_shape if ranks == 1 else (ranks, *layout.page_shape)
    shape_text = "(" + ", ".join(map(str, shape)) + ")"
    if layout.kv_element is not None:  # The shape alone does not tell fp8 from int8.
        shape_text += layout.kv_element
    if not layout.is_uniform:  # A page is then only bytes, so its shape says little.
        shape_text += json.dumps([[group.label, group.page_shape] for group in layout.groups])
        shape_text += json.dumps([layout.tokens_per_block, layout.slots])
    shape_text += layout.sharding.announcement  # Equal pages can hold other layers, or other tokens.
    return sha256(scope + shape_text.encode()).digest()


class DiskStore:
    """One worker's folder of blocks. Once it is open, errors are counted and not raised: they cost only cache hits."""

    def __init__(self, path: Path, role: str, scope: bytes, layout: Layout, ranks: int = 1) -> None:
        self.errors = 0
        self._fingerprint = _fingerprint(scope, layout, ranks)
        self._block_bytes = [ranks * group.pages_per_block * layout.page_bytes for group in layout.groups]
        try:
            self.folder = self._claim(path.expanduser() / self._fingerprint.hex()[:16], role)
        except OSError as error:
            raise TransomError(f"--disk-cache-path {path} cannot be used: {error.strerror}") from None
        # Two counters rather than their difference, so that each is changed by one thread only.
        self._queued_bytes = 0
        self._written_bytes = 0
        self._last_problem: str | None = None
        self._jobs: Queue[Callable[[], None]] = Queue()
        threading.Thread(target=self._work, name="disk", daemon=True).start()

    def entries(self) -> list[Entry]:
        """What an earlier run left, oldest first."""
        found = []
        for file in os.scandir(self.folder):
            name = _FILE_NAME.fullmatch(file.name)
            if name is None:
                continue
            entry = Entry(int(name["group"]), bytes.fromhex(name["key"]))
            if entry.group < len(self._block_bytes):
                with suppress(OSError):
                    found.append((file.stat().st_mtime_ns, entry))
        return [entry for _, entry in sorted(found)]

    def accepts_writes(self) -> bool:
        """False while the disk is too far behind. A block that is dropped for that is a miss when it is read."""
        is_behind = self._queued_bytes - self._written_bytes > MOST_UNWRITTEN_BYTES
        if is_behind:
            self._report("the disk is too slow, so blocks are being dropped")
        return not is_behind

    def write(self, entry: Entry, data: bytes) -> None:
        self._queued_bytes += len(data)
        self._jobs.put(lambda: self._write(entry, data))

    def delete(self, entry: Entry) -> None:
        self._jobs.put(lambda: self._file(entry).unlink(missing_ok=True))

    def set_side_file(self, name: str, data: bytes | None) -> None:
        """Write a small file that is not a block, or with None delete it. Its reader must check that it is whole."""
        path = self.folder / name
        if data is None:
            self._jobs.put(lambda: path.unlink(missing_ok=True))
        elif self.accepts_writes():
            self._queued_bytes += len(data)
            self._jobs.put(lambda: self._write_side_file(path, data))

    def fetch(self, fetch: Fetch, on_end: Callable[[], None]) -> None:
        def read_all() -> None:
            results = {entry: self._read(entry) for entry in fetch.entries}
            fetch.payloads = {entry: payload for entry, payload in results.items() if payload is not None}
            on_end()

        self._jobs.put(read_all)

    def wait(self) -> None:
        self._jobs.join()

    def _claim(self, parent: Path, role: str) -> Path:
        """Workers that share a path each lock a folder of their own, and find it again after a restart."""
        for number in count():
            folder = parent / f"{role}-{number}"
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = (folder / "lock").open("w")
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                self._lock.close()
        return folder

    def _work(self) -> None:
        while True:
            job = self._jobs.get()
            try:
                job()
            except OSError as error:
                self._report(f"a file could not be written or removed: {error.strerror}")
            self._jobs.task_done()

    def _file(self, entry: Entry) -> Path:
        return self.folder / f"{entry.key.hex()}-{entry.group}.kv"

    def _header(self, entry: Entry, payload: bytes) -> bytes:
        fields = _FIELDS.pack(b"TRKV", FORMAT_VERSION, self._fingerprint, entry.key, entry.group)
        checksum = sha256(fields)
        checksum.update(payload)
        return fields + checksum.digest()

    def _write(self, entry: Entry, payload: bytes) -> None:
        # Renamed only once it is whole, so that a crash leaves no partial block.
        unfinished = self.folder / "unfinished"
        try:
            with unfinished.open("wb") as file:
                file.writelines([self._header(entry, payload), payload])
            unfinished.replace(self._file(entry))
            self._last_problem = None
        finally:
            self._written_bytes += len(payload)
            unfinished.unlink(missing_ok=True)

    def _write_side_file(self, path: Path, data: bytes) -> None:
        self._written_bytes += len(data)
        path.write_bytes(data)

    def _read(self, entry: Entry) -> bytes | None:
        try:
            with self._file(entry).open("rb") as file:
                header = file.read(DISK_HEADER_BYTES)
                payload = file.read(self._block_bytes[entry.group] + 1)  # The extra byte shows a file that is too long.
                os.utime(file.fileno())  # The times order the blocks for eviction after a restart.
        except OSError as error:
            self._report(f"a block could not be read, and is recomputed: {error.strerror}")
            return None
        if len(payload) != self._block_bytes[entry.group] or header != self._header(entry, payload):
            self._report("a block is damaged or of another format, and is recomputed")
            return None
        return payload

    def _report(self, problem: str) -> None:
        self.errors += 1
        if problem != self._last_problem:
            self._last_problem = problem
            log.warning("disk cache in %s: %s", self.folder, problem)
