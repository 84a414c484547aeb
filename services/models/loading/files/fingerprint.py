"""The fingerprint of a model's weights, for which a file is hashed only once as long as it does not change.

A file's digest is remembered in a record, together with a seal: a hash of the digest and of the file's stamp. The stamp
changes whenever the file does. So a record counts only if it is intact and the file is as it was, and a record that is
stale, corrupt or half written by another worker just has the file hashed again.
"""

import hashlib
import mmap
import os
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from transom import TransomError

# File systems keep times as coarsely as 2 s, so a file that is younger than this could change and keep its times.
SETTLED_AFTER_SECONDS = 3.0

_THREADS = 16
# Between chunks a thread needs the interpreter's lock, which it takes from the thread that loads.
_CHUNK_BYTES = 4 << 20
_DIGEST_BYTES = 32
_SAMPLES = 64
_SAMPLE_BYTES = 4096
# A smaller file is hashed in about the time that its stamp takes.
_WORTH_REMEMBERING_BYTES = 1 << 20


class _Version(NamedTuple):
    """Unlike a stamp it has no inode or ctime, which a new link or a network mount may change under the same bytes."""

    size: int
    mtime_ns: int


class Fingerprinter:
    """Makes a digest of every byte of the weights, which does not depend on the folder that they are in.

    It works in the background until its `with` block ends. So hashing and loading share one read of the disk.
    """

    def __init__(self) -> None:
        self._versions: dict[Path, _Version] = {}
        self._done_bytes: list[int] = []
        """Of each file."""
        self._digests: list[Future[bytes]] = []
        self._threads = ThreadPoolExecutor(_THREADS, "fingerprint")
        self._is_abandoned = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_abandoned = True
        self._threads.shutdown(cancel_futures=True)

    @property
    def total_bytes(self) -> int:
        return sum(version.size for version in self._versions.values())

    @property
    def done_bytes(self) -> int:
        return sum(self._done_bytes)

    def start(self, paths: list[Path]) -> None:
        self._versions = {path: _version_of(path) for path in paths}
        self._done_bytes = [0] * len(paths)
        self._digests = [self._threads.submit(self._digest_of, index, path) for index, path in enumerate(paths)]

    def result(self) -> str:
        """Ask once the weights are loaded. If a file has changed since `start`, they may be of both its versions."""
        digests = b"".join(digest.result() for digest in self._digests)
        for path, version in self._versions.items():
            if _version_of(path) != version:
                raise TransomError(f"{path} changed while it was being loaded; start again once it is complete")
        return hashlib.sha256(digests).hexdigest()[:32]

    def _digest_of(self, index: int, path: Path) -> bytes:
        with _reading(path), path.open("rb") as file:
            stamp = _stamp(file)
            digest = _recall(path, stamp)
            if digest is not None:
                self._done_bytes[index] = os.fstat(file.fileno()).st_size
                return digest

            may_remember = _is_large_and_settled(file)
            if may_remember:
                # A write through a memory map moves the file's times only if its page is clean.
                with suppress(OSError):
                    os.fdatasync(file)
            digest = self._hash(index, file)
            if may_remember and _stamp(file) == stamp:
                _remember(path, stamp, digest)
            return digest

    def _hash(self, index: int, file: BufferedReader) -> bytes:
        digest = hashlib.sha256()
        # Unlike the heap's memory, a mapping of its own is given back when it is closed.
        with mmap.mmap(-1, _CHUNK_BYTES, mmap.MAP_PRIVATE) as chunk:
            while size := file.readinto(chunk):
                if self._is_abandoned:
                    raise CancelledError
                digest.update(memoryview(chunk)[:size])
                self._done_bytes[index] += size
        return digest.digest()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransomError(f"cannot read {path}: {error.strerror}") from None


def _version_of(path: Path) -> _Version:
    with _reading(path):
        status = path.stat()
    return _Version(status.st_size, status.st_mtime_ns)


def _stamp(file: BinaryIO) -> bytes:
    """Describe a file's present version, without reading more than a little of it.

    Every write moves the ctime, which no program can set back. The samples are for images and object stores, whose
    inode numbers and times may be made up. The device is left out, since its number changes from mount to mount.
    """
    status = os.fstat(file.fileno())
    metadata = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    offsets = [status.st_size * index // _SAMPLES for index in range(_SAMPLES)]
    samples = [os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in offsets]
    return repr(metadata).encode() + b"".join(samples)


def _is_large_and_settled(file: BinaryIO) -> bool:
    status = os.fstat(file.fileno())
    age_seconds = time.time() - status.st_ctime
    return status.st_size >= _WORTH_REMEMBERING_BYTES and age_seconds >= SETTLED_AFTER_SECONDS


def _recall(path: Path, stamp: bytes) -> bytes | None:
    try:
        record = _record_path(path).read_bytes()
    except (OSError, RuntimeError):  # the latter for a user without a home
        return None
    digest = record[:_DIGEST_BYTES]
    return digest if record == _sealed(digest, stamp) else None


def _remember(path: Path, stamp: bytes, digest: bytes) -> None:
    # Where nothing can be written, each start hashes.
    with suppress(OSError, RuntimeError):
        record_path = _record_path(path)
        record_path.parent.mkdir(parents=True, exist_ok=True)
        record_path.write_bytes(_sealed(digest, stamp))


def _sealed(digest: bytes, stamp: bytes) -> bytes:
    return digest + hashlib.sha256(digest + stamp).digest()


def _record_path(path: Path) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    name = hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]
    return Path(cache, "transom", "fingerprints", name)
