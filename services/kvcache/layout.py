"""How a model's caches map onto equal pages, and how many pages a sequence needs.

Most layers keep one cache, and those with sparse or compressed attention keep several. Caches with the same spec form a
group. A page holds one block's tokens for a few caches of one group. Where all KV has one shape, that is as many as the
greatest common divisor of the groups' sizes, so that no page has unused room. For six layers, of which 2 and 5 have
full attention, a page holds two:

                           column 0        column 1
                       +---------------+---------------+
    a windowed block   | layers 0 and 1| layers 3 and 4|      2 pages
                       +---------------+---------------+
    a full block       | layers 2 and 5|                      1 page
                       +---------------+

Where shapes differ, or there is a state or a drafter, pages have about the size that wastes least. groups.py says how
they are filled.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from math import gcd
from typing import Self

from transom.services.kernels.quantization.kv_format import KvFormat, NarrowKv
from transom.services.kvcache.groups import Group, Slot, Storage, group_of
from transom.transceiver.cache_specs import CacheSpec, KvSpec, Window, have_one_shape, labelled
from transom.transceiver.parts import Geometry, JoinedPart, slice_caches_for
from transom.transceiver.sharding import Sharding

_PAGE_ALIGNMENT = 16  # so that a kernel can read vectors of any type from any page
_TYPICAL_TOKENS = 8192  # Waste is weighed for a sequence of this length.
_SPARSE_SLACK = 1.02  # Every step copies the numbers of its sequences' pages, so fewer are worth this much memory.
_DRAFT_SLACK = 1.05  # A head has one layer, so the page that wastes least would have one of the target's too.


class Layout:
    """The shape of a model's cache on one rank. All groups draw pages of one size, so none owns a share of the pool.

    `windows` has each layer's window, or None for full attention. With `is_latent` (MLA), a head has one row for each
    token rather than K and V. With a `kv_format`, a row is that format's bytes, and `item_bytes` is not used.
    """

    def __init__(
        self,
        windows: Sequence[Window],
        kv_heads: int,
        head_size: int,
        item_bytes: int,
        tokens_per_block: int,
        *,
        is_latent: bool = False,
        kv_format: KvFormat | None = None,
    ) -> None:
        sliding_windows = {window for window in windows if window is not None}
        if not windows or min(kv_heads, head_size, item_bytes, tokens_per_block, *sliding_windows) < 1:
            raise ValueError("a layout needs a layer, and its sizes and windows must be positive")
        if kv_format is not None and kv_format.head_size != head_size:
            raise ValueError(f"the KV format is for heads of {kv_format.head_size}, not {head_size}")
        element, rope_size = (None, 0) if kv_format is None else (kv_format.element, kv_format.wide_tail)
        caches = [KvSpec(kv_heads, head_size, window, is_latent=is_latent, rope_size=rope_size) for window in windows]
        self._arrange(caches, Sharding(1, tokens_per_block), item_bytes, element)

    @classmethod
    def for_sharding(
        cls, caches: Sequence[CacheSpec | None], sharding: Sharding, item_bytes: int, kv_element: NarrowKv | None = None
    ) -> Self:
        """The layout that all ranks of a replica have, given the layers' caches in a row.

        A group's block has room for the stage that has most of it. `kv_element` narrows only KV and entries.
        """
        layout = cls.__new__(cls)
        layout._arrange(caches, sharding, item_bytes, kv_element)
        return layout

    def _arrange(
        self, caches: Sequence[CacheSpec | None], sharding: Sharding, item_bytes: int, kv_element: NarrowKv | None
    ) -> None:
        storage = Storage(
            sharding.tensor_ranks, item_bytes, sharding.tokens_per_block, kv_element, sharding.context_ranks
        )
        stages = range(sharding.degrees.pipeline)
        by_stage = [[caches[index] for index in sharding.caches_of(stage, len(caches))] for stage in stages]
        self.sharding = sharding
        self.tokens_per_block = storage.tokens_per_block
        self.kv_element = storage.kv_element

        unpaged = _form_groups(by_stage, storage)
        self.page_bytes = _choose_page_bytes(unpaged, storage.tokens_per_block)
        self.groups = tuple(replace(group, page_bytes=self.page_bytes) for group in unpaged)
        """The target's come before a drafter's. Of each, those that read the fewest tokens come first."""
        self.target_groups = _of_model(self.groups, is_draft=False)
        self.slots = [slot for of_stage in by_stage for slot in self._place_caches(of_stage)]
        """Where each cache is within its group's blocks, in its own stage. None for a layer that keeps nothing."""

        self.fixed_groups = [group for group in self.groups if not group.spec.can_rewind]
        """Those of which a sequence has one block, whatever its length."""
        self.fixed_pages = sum(group.pages_per_block for group in self.fixed_groups)

        self.is_uniform = not self.fixed_groups and not _has_drafter(self.groups) and _have_one_shape(self.groups)
        """Whether all groups fill their pages, with KV of one shape."""
        self.page_shape = self.groups[0].page_shape if self.is_uniform else (self.page_bytes,)
        """In bytes, unless the layout is uniform."""
        self.geometries = _geometries(self.groups, caches)
        """Each group's blocks as a transfer sees them."""

        self._windowed_specs = [group.spec for group in self.groups if _has_window(group)]
        self.windows = [spec.most_live_tokens for spec in self._windowed_specs if spec.most_live_tokens]
        """Those of the groups that leave blocks behind, whether they slide or are chunks."""

    def _place_caches(self, caches: Sequence[CacheSpec | None]) -> list[Slot | None]:
        index_of = {group.spec: index for index, group in enumerate(self.groups)}
        placed: Counter[CacheSpec] = Counter()
        slots: list[Slot | None] = []
        for spec in caches:
            if spec is None:
                slots.append(None)
                continue
            index = index_of[spec]
            slots.append(self.groups[index].slot(index, placed[spec]))
            placed[spec] += 1
        return slots

    @property
    def growth_pages(self) -> int:
        """How many more pages a long sequence has after each block of tokens."""
        return sum(group.pages_per_block for group in self.groups if group.spec.keeps_all)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.tokens_per_block)

    def live_blocks(self, cached_tokens: int) -> list[range]:
        """For each group, the positions of the blocks that the next token reads."""
        return [group.spec.live_blocks(cached_tokens, self.tokens_per_block) for group in self.groups]

    def all_blocks(self, cached_tokens: int) -> list[range]:
        """For each group, the positions of all blocks, whether or not they are in its window."""
        return [group.spec.all_blocks(cached_tokens, self.tokens_per_block) for group in self.groups]

    def pages_in(self, blocks: Sequence[Sequence[int]]) -> int:
        """How many pages some blocks take, given a list of positions for each group."""
        return sum(len(positions) * group.pages_per_block for positions, group in zip(blocks, self.groups, strict=True))

    def next_boundary(self, tokens: int) -> int:
        """The first length above `tokens` at which a block fills up or leaves a window."""
        boundary = self._end_of_block(tokens)
        for spec in self._windowed_specs:
            last_token_of_oldest_block = self._end_of_block(spec.first_live_token(tokens)) - 1
            last_length = spec.last_live_length(last_token_of_oldest_block)
            assert last_length is not None
            boundary = min(boundary, last_length + 1)
        return boundary

    def _end_of_block(self, token: int) -> int:
        return (token // self.tokens_per_block + 1) * self.tokens_per_block

    @property
    def largest_slice_bytes(self) -> int:
        """A slice of a transfer, to or from any peer, fits in this or in a packed message."""
        if _is_sparse(self.groups):
            return max(group.used_bytes for group in self.groups)
        # With a drafter, a slice can have several pages.
        slices = (
            geometry.slice_bytes(part, group.heads, self.sharding.stripe_tokens(group.spec))
            for group, geometry in zip(self.groups, self.geometries, strict=True)
            for part in geometry.parts
        )
        return max(self.page_bytes, *slices)

    def peak_pages(self, tokens: int) -> int:
        """The most pages that a sequence has at once on its way to `tokens`, if it runs one token at a time."""
        return _peak_pages(self.groups, tokens, 1, self.tokens_per_block)

    def unused_bytes(self, tokens: int) -> int:
        """How much of those pages holds nothing on an average rank, even when all their blocks are full."""
        stages = self.sharding.degrees.pipeline
        unused = 0
        for group, geometry in zip(self.groups, self.geometries, strict=True):
            block_bytes = group.pages_per_block * self.page_bytes
            # Every stage has room for as many of the group's caches as the fullest.
            used = (block_bytes - group.unused_bytes) * len(geometry.caches) // (stages * group.caches)
            unused += group.spec.peak_blocks(tokens, 1, self.tokens_per_block) * (block_bytes - used)
        return unused

    def longest_sequence(self, pages: int, limit: int) -> int:
        """The most tokens, up to `limit`, that a sequence alone can reach in a pool of `pages`."""
        return bisect_right(range(1, limit + 1), pages, key=self.peak_pages)

    def prefill_pages(self, tokens: int, chunk: int, has_scratch: bool) -> int:
        """How many pages are enough for a sequence to reach `tokens` in chunks of `chunk` tokens."""
        pages = _peak_pages(self.groups, tokens, chunk, self.tokens_per_block)
        if has_scratch:
            return min(pages, self._prefill_pages_with_scratch(tokens, chunk))
        return pages

    def _prefill_pages_with_scratch(self, tokens: int, chunk: int) -> int:
        pages = 0
        scratch_pages = 0
        for group in self.groups:
            blocks = group.spec.peak_blocks(tokens, chunk, self.tokens_per_block)
            # The old window, the new one, and two blocks before it that are kept for the next turn.
            real_blocks = 2 * group.spec.peak_blocks(tokens, 1, self.tokens_per_block) + 2
            if blocks > real_blocks:
                chunk_blocks = min(blocks, self.blocks_for(chunk) + 1)
                scratch_pages = max(scratch_pages, group.scratch_pages(chunk_blocks))
                blocks = real_blocks
            pages += blocks * group.pages_per_block
        return pages + scratch_pages

    def blank_tables(self, tokens: int) -> tuple[list[int], list[int]]:
        """Each group's offset, and a page table, that let a sequence of `tokens` warm up in the fewest pages.

        All its KV is in page 0. A state has pages of its own, since a step reads back what it writes there.
        """
        kv_columns = max((group.pages_per_block for group in self.groups if group.spec.can_rewind), default=0)
        page_table = [0] * (self.blocks_for(tokens) * kv_columns)
        offsets = []
        for group in self.groups:
            if group.spec.can_rewind:
                offsets.append(0)
                continue
            offsets.append(len(page_table))
            first_page = max(page_table, default=-1) + 1
            page_table += range(first_page, first_page + group.pages_per_block)
        return offsets, page_table

    @property
    def blank_pages(self) -> int:
        """How many pages `blank_tables` uses."""
        _, page_table = self.blank_tables(1)
        return max(page_table) + 1


def _has_window(group: Group) -> bool:
    return group.spec.can_rewind and not group.spec.keeps_all


def _form_groups(by_stage: Sequence[Sequence[CacheSpec | None]], storage: Storage) -> list[Group]:
    specs = labelled(chain.from_iterable(by_stage)).values()
    groups = [group_of(spec, max(caches.count(spec) for caches in by_stage), storage) for spec in specs]
    if not groups:
        raise ValueError("no layer keeps a cache")
    return groups


def _have_one_shape(groups: Sequence[Group]) -> bool:
    return have_one_shape(group.spec for group in groups)


def _is_sparse(groups: Sequence[Group]) -> bool:
    return any(group.is_sparse for group in groups)


def _has_drafter(groups: Sequence[Group]) -> bool:
    return any(group.spec.is_draft for group in groups)


def _of_model(groups: Sequence[Group], is_draft: bool) -> tuple[Group, ...]:
    """The target's groups, or the drafter's."""
    return tuple(group for group in groups if group.spec.is_draft == is_draft)


def _geometries(groups: Sequence[Group], caches: Sequence[CacheSpec | None]) -> list[Geometry]:
    geometries = []
    for group in groups:
        # A peer may lack the drafter, so one model's slices must not depend on the other's groups.
        of_model = _of_model(groups, group.spec.is_draft)
        parts = group.parts(slice_caches_for({each.spec: each.caches for each in of_model}))
        if _is_sparse(of_model):
            parts = tuple(map(JoinedPart, parts))
        indices = tuple(index for index, spec in enumerate(caches) if spec == group.spec)
        geometries.append(Geometry(group.spec, indices, group.page_bytes, parts))
    return geometries


def _choose_page_bytes(groups: list[Group], tokens_per_block: int) -> int:
    """Find the size at which a typical sequence takes the fewest bytes, and among equals the smallest.

    Sparse attention is made for long sequences, which have many pages. So it gets the largest that is nearly as good.
    So does a model with a drafter.
    """
    kv_groups = [group for group in groups if group.spec.can_rewind]
    if _have_one_shape(kv_groups) and not _has_drafter(groups):
        snug_sizes = {gcd(*(group.caches for group in kv_groups)) * kv_groups[0].unit_bytes}
        if len(kv_groups) == len(groups):
            return snug_sizes.pop()
    else:
        snug_sizes = {caches * group.unit_bytes for group in kv_groups for caches in range(1, group.caches + 1)}

    def rounded_up(size: int, unit: int) -> int:
        return size + -size % unit

    largest_unit = max(group.unit_bytes for group in groups)
    sizes = {max(size, largest_unit) for size in snug_sizes or [0]}
    sizes |= {rounded_up(size, group.unit_bytes) for size in sizes for group in groups if not group.spec.can_rewind}

    aligned_sizes = sorted(rounded_up(size, _PAGE_ALIGNMENT) for size in sizes)

    def typical_bytes(page_bytes: int) -> int:
        paged = [replace(group, page_bytes=page_bytes) for group in groups]
        return page_bytes * _peak_pages(paged, _TYPICAL_TOKENS, 1, tokens_per_block)

    snuggest = min(aligned_sizes, key=typical_bytes)
    if not _is_sparse(groups) and not _has_drafter(groups):
        return snuggest
    most_bytes = typical_bytes(snuggest) * (_DRAFT_SLACK if _has_drafter(groups) else _SPARSE_SLACK)
    return max(size for size in aligned_sizes if typical_bytes(size) <= most_bytes)


def _peak_pages(groups: Sequence[Group], tokens: int, chunk: int, tokens_per_block: int) -> int:
    return sum(group.spec.peak_blocks(tokens, chunk, tokens_per_block) * group.pages_per_block for group in groups)
