"""Numbers the slices of a transfer, and finds them in a pool. It works on arrays, since it runs on the event loop.

Both sides make the same plan from the RequestInfo, so only numbers have to be sent. The wanted tokens of a group are
cut into `stretches`, and the slices are numbered as these loops would:

    for each group
        for each of its stretches
            for each slice of each part of a block: where all KV has one shape, that is each page
                for each pairing of ranks

Only a state has several parts, and it has a single stretch. So the numbers of each part and pairing are a range.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import gcd
from typing import NamedTuple

import numpy as np

from transom.transceiver.parts import Geometry
from transom.transceiver.sharding import Sharding
from transom.transceiver.slices import pair_ranks
from transom.transceiver.spans import Conversion, Integers, Span
from transom.transceiver.stretches import stretches_in


class Side(NamedTuple):
    """Which end of a transfer a worker is."""

    is_sender: bool
    peer_addresses: Sequence[bytes]
    """Of each rank at the other end."""


class Plan:
    """The slices that give every receiving rank its heads of the wanted blocks.

    `wanted` has, for each group, positions of the receiver's blocks in a sequence of `length` tokens.
    """

    def __init__(
        self,
        geometries: Sequence[Geometry],
        sender: Sharding,
        receiver: Sharding,
        wanted: Sequence[Sequence[int]],
        length: int,
    ) -> None:
        self._geometries = geometries
        self._sender = sender
        self._receiver = receiver
        self._pairings = [pair_ranks(geometry.spec.heads, sender, receiver) for geometry in geometries]
        stretch_tokens = min(sender.tokens_per_block, receiver.tokens_per_block)
        self._stretches = [
            stretches_in(geometry.spec, positions, receiver.tokens_per_block, stretch_tokens, length)
            for geometry, positions in zip(geometries, wanted, strict=True)
        ]

        self.stretches = [each.first_tokens for each in self._stretches]
        """For each group, the first token of each stretch."""
        self.group_bytes: list[int] = []
        """On the link."""
        self._slices_per_stretch: list[int] = []
        for geometry, pairings, stretches in zip(geometries, self._pairings, self._stretches, strict=True):
            heads = len(pairings[0].heads)
            runs = stretches.by_length(range(len(stretches.first_tokens)))
            pairing_bytes = sum(len(run) * geometry.stretch_bytes(heads, rows) for run, rows in runs)
            self.group_bytes.append(len(pairings) * pairing_bytes)
            self._slices_per_stretch.append(len(pairings) * sum(part.slice_count(heads) for part in geometry.parts))

        counts = [len(firsts) * each for firsts, each in zip(self.stretches, self._slices_per_stretch, strict=True)]
        self._first_numbers = [0, *accumulate(counts)]
        self.slice_count = sum(counts)

    def stretches_before(self, group: int, token: int) -> int:
        """Count the group's stretches that start before a token."""
        return int(np.searchsorted(self.stretches[group], token))

    def numbers(self, group: int, stretches: range) -> range:
        """The numbers of all slices of some of a group's stretches."""
        first = self._first_numbers[group]
        each = self._slices_per_stretch[group]
        return range(first + stretches.start * each, first + stretches.stop * each)

    def positions(self, side: Side, group: int, stretches: range) -> Integers:
        """For each of some stretches, the position of the side's block that holds it."""
        return self.stretches[group][stretches.start : stretches.stop] // self._sharding_of(side).tokens_per_block

    def spans(self, side: Side, group: int, stretches: range, pages: Integers) -> list[Span]:
        """Find the slices of some stretches in a side's pools. `pages` has the pages of each one's block."""
        spans = []
        for run, rows in self._stretches[group].by_length(stretches):
            its_pages = pages[run.start - stretches.start : run.stop - stretches.start]
            spans += self._spans_of_run(side, group, run, rows, its_pages)
        return spans

    def _spans_of_run(self, side: Side, group: int, stretches: range, rows: int, pages: Integers) -> list[Span]:
        """The same for stretches that each have that many rows."""
        own = self._sharding_of(side)
        geometry = self._geometries[group]
        pairings = self._pairings[group]
        slice_heads = len(pairings[0].heads)
        tokens_into_block = self.stretches[group][stretches.start : stretches.stop] % own.tokens_per_block
        rows_into_block = tokens_into_block // geometry.spec.tokens_per_row
        is_cut_short = rows < self._stretches[group].rows

        numbers = self.numbers(group, stretches)
        spans = []
        for part in geometry.parts:
            count = len(stretches) * part.slice_count(slice_heads) * len(pairings)
            part_numbers, numbers = numbers[:count], numbers[count:]
            # The length of a stretch that is cut short need not divide its place in the page.
            alignment_bytes = gcd(geometry.page_bytes, part.token_bytes) if is_cut_short else geometry.page_bytes
            cut = part.cut(slice_heads, rows)._replace(alignment_bytes=alignment_bytes)
            conversion = None
            if geometry.link_format is not None:
                slice_bytes = geometry.slice_bytes(part, slice_heads, rows)
                conversion = Conversion(geometry.link_format.dtype, slice_bytes, group)
            starts = pages * geometry.page_bytes + rows_into_block[:, None] * part.token_bytes

            # Ranks that hold their heads alike share one array, which for a long prompt has megabytes.
            offsets_by_head: dict[int, Integers] = {}
            for index, (heads, sender, receiver) in enumerate(pairings):
                rank, other_rank = (sender, receiver) if side.is_sender else (receiver, sender)
                peer = b"" if rank == other_rank == 0 else side.peer_addresses[other_rank]
                first_head = heads.start - own.heads_of(rank, geometry.spec.heads).start
                if first_head not in offsets_by_head:
                    places = part.places(range(first_head, first_head + slice_heads))
                    offsets_by_head[first_head] = (starts[:, places.columns] + places.offsets).ravel()
                offsets = offsets_by_head[first_head]
                spans.append(Span(part_numbers[index :: len(pairings)], offsets, cut, rank, peer, conversion))
        return spans

    def _sharding_of(self, side: Side) -> Sharding:
        return self._sender if side.is_sender else self._receiver
