"""Keeps the claims in the disk's share across a restart, each in a file `KEY.claim` beside the blocks.

A claim decides only what is evicted. So a file that is lost or damaged can cost a cache hit, but no answer.
"""

import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import Field, FiniteFloat, NonNegativeInt

from transom.proto.codec import Message, ProtocolError, decode, encode
from transom.proto.retention import MAX_PRIORITY, MAX_SECONDS
from transom.services.engine.offload.disk import DiskStore
from transom.services.kvcache.claims import Claim
from transom.services.kvcache.manager import CacheManager

_SUFFIX = ".claim"


class SavedClaim(Message):
    keys: tuple[bytes, ...] = Field(min_length=1)
    first_positions: tuple[NonNegativeInt, ...]
    resumes_from: NonNegativeInt | None
    priority: Annotated[int, Field(ge=0, le=MAX_PRIORITY)]
    seconds: Annotated[float, Field(ge=0, le=MAX_SECONDS)]
    expires_at_unix: FiniteFloat
    """The engine's own clock does not outlast the machine's uptime."""


class ClaimFiles:
    def __init__(self, disk: DiskStore, cache: CacheManager) -> None:
        self._disk = disk
        self._cache = cache

    def restore(self, now: float) -> None:
        """Take over an earlier run's claims, once the cache has adopted its blocks, and keep the files up to date."""
        paths = list(self._disk.folder.glob("*" + _SUFFIX))
        found = [claim for path in paths if (claim := self._read(path, now)) is not None]
        for claim in sorted(found, key=lambda claim: claim.expires_at - claim.seconds):
            self._cache.tiers.adopt_claim(claim)

        share = self._cache.tiers.retained_on_disk
        kept = set(map(_name, share.claims))
        for path in paths:
            if path.name not in kept:
                self._disk.set_side_file(path.name, None)
        share.on_change = self._save

    def _read(self, path: Path, now: float) -> Claim | None:
        """None if it has expired, or is not sound."""
        with suppress(OSError, ProtocolError):
            saved = decode(path.read_bytes(), SavedClaim)
            positions = list(saved.first_positions)
            suits_layout = len(positions) == len(self._cache.layout.groups) and max(positions) <= len(saved.keys)
            seconds_left = min(saved.seconds, saved.expires_at_unix - time.time())
            if path.name == _name(saved.keys[-1]) and suits_layout and seconds_left > 0:
                keys = list(saved.keys)
                return Claim(keys, positions, saved.resumes_from, saved.priority, saved.seconds, now + seconds_left)
        return None

    def _save(self, key: bytes, claim: Claim | None) -> None:
        if claim is None:
            self._disk.set_side_file(_name(key), None)
            return
        saved = SavedClaim(
            keys=tuple(claim.keys),
            first_positions=tuple(claim.first_positions),
            resumes_from=claim.resumes_from,
            priority=claim.priority,
            seconds=claim.seconds,
            expires_at_unix=time.time() + claim.expires_at - self._cache.retainer.now,
        )
        self._disk.set_side_file(_name(key), encode(saved))


def _name(key: bytes) -> str:
    return key.hex() + _SUFFIX
