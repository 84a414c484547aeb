"""Makes the copies that the cache manager asks for, within the device's pool and to and from the lower tiers."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from transom.services.engine.offload.disk import DiskStore
from transom.services.kvcache.directory import Tier
from transom.services.kvcache.tiers import Fetch, Move
from transom.services.models.ranks import Ranks


class BlockCopier:
    def __init__(self, pool: Tensor, host_pool: Tensor | None, ranks: Ranks) -> None:
        self.disk: DiskStore | None = None
        """Only the first rank has it, and stores every rank's pages."""
        self._ranks = ranks
        self.on_fetched: Callable[[], None] = lambda: None
        """Called on the disk's thread."""
        pools = {Tier.DEVICE: pool, Tier.HOST: host_pool}
        self._pages = {tier: each.view(torch.uint8).flatten(1) for tier, each in pools.items() if each is not None}

    def make(self, moves: Sequence[Move | Fetch]) -> None:
        """Copies between memories are queued on the compute stream, in order and ahead of the forward pass."""
        may_write = cache(lambda: self.disk is not None and self.disk.accepts_writes())
        for move in moves:
            if isinstance(move, Fetch):
                self._disk().fetch(move, self.on_fetched)
            elif move.target is None:
                if self.disk is not None:
                    self.disk.delete(move.entry)
            elif move.target is Tier.DISK:
                pages = self._pages_of_all_ranks(move)
                if may_write():
                    self._disk().write(move.entry, self._as_bytes(pages))
            else:
                for page, source in zip(move.target_pages, self._sources(move), strict=True):
                    self._pages[move.target][page].copy_(source, non_blocking=True)

    def _disk(self) -> DiskStore:
        assert self.disk is not None
        return self.disk

    def _sources(self, move: Move) -> list[Tensor]:
        if move.payload is None:
            return [self._pages[move.source][page] for page in move.source_pages]
        pages = np.frombuffer(move.payload, np.uint8).reshape(self._ranks.count, len(move.target_pages), -1)
        return list(torch.from_numpy(pages[self._ranks.index].copy()))

    def _pages_of_all_ranks(self, move: Move) -> list[Tensor]:
        if self._ranks.count == 1:
            return self._sources(move)
        device = self._pages[Tier.DEVICE].device
        return list(self._ranks.gather(torch.cat([page.to(device) for page in self._sources(move)])))

    def _as_bytes(self, pages: list[Tensor]) -> bytes:
        if (device := self._pages[Tier.DEVICE].device).type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # a host page may still be on its way from the device
        return b"".join(page.cpu().numpy().data for page in pages)
