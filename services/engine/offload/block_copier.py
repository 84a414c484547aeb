"""Makes the copies that the cache manager asks for, within the device's pool and to and from other tiers."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor, distributed

from transom.services.engine.offload.disk import DiskStore
from transom.services.kvcache.directory import Tier
from transom.services.kvcache.tiers import Chore, CopyIn, CopyOut, Fetch, Move, Zeroing
from transom.services.models.ranks import Ranks

# A follower holds copies of its pages until the first rank has taken them, and one step can evict most of a pool.
MOST_BYTES_AHEAD = 64 << 20


class BlockCopier:
    """Every rank has one, and is given the same moves."""

    def __init__(self, pool: Tensor, host_pool: Tensor | None, ranks: Ranks) -> None:
        self.disk: DiskStore | None = None
        """Only the first rank has it, and stores every rank's pages."""
        self.on_fetched: Callable[[], None] = lambda: None
        """Called on the disk's thread when a read has ended."""
        self._ranks = ranks
        self._device = pool.device
        self._pages = {Tier.DEVICE: pool}
        if host_pool is not None:
            self._pages[Tier.HOST] = host_pool
        self._given: deque[tuple[distributed.Work, int]] = deque()
        """A follower's latest blocks for the disk or the store, which may still be on their way, with their sizes."""
        self._given_bytes = 0

    def make(self, moves: Sequence[Chore]) -> None:
        """Copies between memories are queued on the compute stream, in order and ahead of the forward pass."""
        # The disk is asked once for all the moves, since a part of a prefix is useless.
        may_write = cache(lambda: self.disk is not None and self.disk.accepts_writes())
        for move in moves:
            if isinstance(move, Fetch):
                self._disk().fetch(move, self.on_fetched)
            elif isinstance(move, Zeroing):
                pages_to_zero = torch.tensor(move.pages, dtype=torch.long).to(self._device, non_blocking=True)
                self._pages[Tier.DEVICE].index_fill_(0, pages_to_zero, 0)
            elif isinstance(move, CopyIn):
                own_pages = torch.from_numpy(move.payload[self._ranks.index])
                _copy_pages(own_pages, range(len(own_pages)), self._pages[Tier.DEVICE], move.pages)
            elif isinstance(move, CopyOut):
                self._copy_out(move)
            elif move.target is None:
                if self.disk is not None:
                    self.disk.delete(move.entry)
            elif move.target is Tier.DISK:
                # Followers take part too, though they never write.
                pages = self._gather_from_all_ranks(move.source, move.source_pages)
                if may_write():
                    self._disk().write(move.entry, self._as_bytes(pages))
            else:
                self._copy(move, self._pages[move.target])

    def _copy(self, move: Move, target_pool: Tensor) -> None:
        source_pages: Sequence[int] = move.source_pages
        if move.payload is None:
            source_pool = self._pages[move.source]
        else:
            source_pool = self._own_pages_in(move.payload)
            source_pages = range(len(source_pool))
        _copy_pages(source_pool, source_pages, target_pool, move.target_pages)

    def _copy_out(self, chore: CopyOut) -> None:
        """Nothing waits for a GPU here, since the copies are read only after the step."""
        pages = self._gather_from_all_ranks(Tier.DEVICE, chore.pages)
        if self._ranks.index == 0:
            by_rank = torch.cat(pages).view(self._ranks.count, len(chore.pages), -1)
            chore.copies = by_rank.to("cpu", non_blocking=True)

    def _disk(self) -> DiskStore:
        assert self.disk is not None
        return self.disk

    def _own_pages_in(self, payload: bytes) -> Tensor:
        page_bytes = self._pages[Tier.DEVICE].shape[1]
        pages_by_rank = np.frombuffer(payload, np.uint8).reshape(self._ranks.count, -1, page_bytes)
        return torch.from_numpy(pages_by_rank[self._ranks.index].copy())

    def _gather_from_all_ranks(self, tier: Tier, pages: Sequence[int]) -> list[Tensor]:
        pool = self._pages[tier]
        own_pages = [pool[first : first + count] for first, _, count in _runs(pages, pages)]
        if self._ranks.count == 1:
            return own_pages
        own_block = torch.cat([page.to(self._device) for page in own_pages])
        if self._ranks.index == 0:
            return self._ranks.gather(own_block)
        self._give_to_first_rank(own_block)
        return []

    def _give_to_first_rank(self, block: Tensor) -> None:
        """An earlier stage goes on if it can, and the first rank finds the block there when it comes to this step."""
        while self._given and self._given_bytes + block.nbytes > MOST_BYTES_AHEAD:
            oldest, size = self._given.popleft()
            oldest.wait()
            self._given_bytes -= size
        self._given.append((self._ranks.start_giving(block), block.nbytes))
        self._given_bytes += block.nbytes

    def _as_bytes(self, pages: list[Tensor]) -> bytes:
        if self._device.type == "cuda":
            # A host page may still be on its way from the device.
            torch.cuda.current_stream(self._device).synchronize()
        return b"".join(page.cpu().numpy().data for page in pages)


def _copy_pages(source_pool: Tensor, sources: Sequence[int], target_pool: Tensor, targets: Sequence[int]) -> None:
    """A state has hundreds of pages, mostly neighbours, so each run of them is one copy."""
    for source, target, count in _runs(sources, targets):
        target_pool[target : target + count].copy_(source_pool[source : source + count], non_blocking=True)


def _runs(sources: Sequence[int], targets: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The first source, the first target and the length of each stretch in which both count up by one."""
    start = 0
    for end in range(1, len(sources) + 1):
        goes_on = end < len(sources) and sources[end] - sources[start] == targets[end] - targets[start] == end - start
        if not goes_on:
            yield sources[start], targets[start], end - start
            start = end
