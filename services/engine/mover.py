"""Makes the copies that the cache manager asks for, within the device's pool and to and from the lower tiers."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from transom.services.engine.disk import DiskStore
from transom.services.kvcache.directory import Tier
from transom.services.kvcache.tiers import Fetch, Move


class Mover:
    def __init__(self, pool: Tensor, host_pool: Tensor | None = None, disk: DiskStore | None = None) -> None:
        self.disk = disk
        self.on_fetched: Callable[[], None] = lambda: None
        """Called on the disk's thread."""
        pools = {Tier.DEVICE: pool, Tier.HOST: host_pool}
        self._pages = {tier: each.view(torch.uint8).flatten(1) for tier, each in pools.items() if each is not None}

    def make(self, moves: Sequence[Move | Fetch]) -> None:
        """Copies between memories are queued on the compute stream, in order and ahead of the forward pass."""
        may_write = cache(lambda: self._disk().accepts_writes())
        for move in moves:
            if isinstance(move, Fetch):
                self._disk().fetch(move, self.on_fetched)
            elif move.target is None:
                self._disk().delete(move.entry)
            elif move.target is Tier.DISK:
                if may_write():
                    self._disk().write(move.entry, self._bytes_of(move))
            else:
                for page, source in zip(move.target_pages, self._sources(move), strict=True):
                    self._pages[move.target][page].copy_(source, non_blocking=True)

    def _disk(self) -> DiskStore:
        assert self.disk is not None
        return self.disk

    def _sources(self, move: Move) -> list[Tensor]:
        if move.payload is None:
            return [self._pages[move.source][page] for page in move.source_pages]
        return list(torch.from_numpy(np.frombuffer(move.payload, np.uint8).copy()).chunk(len(move.target_pages)))

    def _bytes_of(self, move: Move) -> bytes:
        if (device := self._pages[Tier.DEVICE].device).type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # a host page may still be on its way from the device
        return b"".join(page.cpu().numpy().data for page in self._sources(move))
