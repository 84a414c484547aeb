"""Numbers the slices of a transfer, and finds them in a pool. It works on arrays, since it runs on the event loop.

Both sides make the same plan from the RequestInfo, so only numbers have to be sent. The wanted tokens of a group are
cut into `stretches`, and a lane is the slices of one part of a block and one pairing of ranks. The slices are numbered
as these loops would:

    between plain shardings                          with stages or stripes on either side
    for each group                                   for each group
        for each of its stretches                        for each lane
            for each slice of each part of a block           for each stretch of which it has some tokens
                for each pairing of ranks                        for each slice, of which there is mostly one

Only a state has several parts, and it has a single stretch. So in both orders the numbers of a lane are a range.

Plain shardings keep the slices that every release knows: a page for each stretch, where all KV has one shape. Others
join all of a lane's caches in a slice, since both ends keep books on each, and send nothing past the prompt's end.
"""

from collections.abc import Iterator, Sequence
from math import gcd
from typing import NamedTuple

import numpy as np

from transom.transceiver.parts import Geometry, Part, slice_caches_of
from transom.transceiver.sharding import Sharding, are_plain
from transom.transceiver.slices import Pairing, pair_ranks
from transom.transceiver.spans import Conversion, Cut, Integers, Span
from transom.transceiver.stretches import Stretches, stretches_in


class Side(NamedTuple):
    """Which end of a transfer a worker is."""

    is_sender: bool
    peer_addresses: Sequence[bytes]
    """Of each rank at the other end."""


class _Lane(NamedTuple):
    pairing: Pairing
    part: Part
    stretches: Stretches
    """Those of the group's of which the pairing has some tokens, with as many rows as it has of them."""
    numbers: range


class Plan:
    """The slices that give every receiving rank its caches, heads and tokens of the wanted blocks.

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
        self.stretches: list[Integers] = []
        """For each group, the first token of each stretch."""
        self.group_bytes: list[int] = []
        """On the link."""
        self.slice_count = 0
        self._lanes: list[list[_Lane]] = []

        is_plain = are_plain(sender, receiver)
        lanes_of = self._plain_lanes if is_plain else self._sharded_lanes
        stretch_tokens = min(sender.tokens_per_block, receiver.tokens_per_block)
        for geometry, positions in zip(geometries, wanted, strict=True):
            spec = geometry.spec
            stretches = stretches_in(spec, positions, receiver.tokens_per_block, stretch_tokens, length, is_plain)
            pairings = pair_ranks(spec, geometry.caches, sender, receiver)
            lanes = list(lanes_of(geometry, stretches, pairings, self.slice_count))
            self.stretches.append(stretches.first_tokens)
            self.group_bytes.append(sum(_size_bytes(geometry, lane) for lane in lanes))
            self.slice_count += sum(len(lane.numbers) for lane in lanes)
            self._lanes.append(lanes)

    def _plain_lanes(
        self, geometry: Geometry, stretches: Stretches, pairings: list[Pairing], first_number: int
    ) -> Iterator[_Lane]:
        for part in geometry.parts:
            count = len(stretches.first_tokens) * part.slice_count(pairings[0].heads) * len(pairings)
            numbers = range(first_number, first_number + count)
            first_number = numbers.stop
            for index, pairing in enumerate(pairings):
                yield _Lane(pairing, part, stretches, numbers[index :: len(pairings)])

    def _sharded_lanes(
        self, geometry: Geometry, stretches: Stretches, pairings: list[Pairing], first_number: int
    ) -> Iterator[_Lane]:
        in_one_page = gcd(*(slice_caches_of(self._geometries, each) for each in (self._sender, self._receiver)))
        combed = {comb: stretches.combed(comb) for comb in {pairing.tokens for pairing in pairings}}
        for pairing in pairings:
            its_stretches = combed[pairing.tokens]
            piece_caches = gcd(in_one_page, pairing.sender.first_cache, pairing.receiver.first_cache, pairing.caches)
            for part in geometry.joined_parts(pairing.caches, piece_caches, pairing.heads, its_stretches.rows):
                count = len(its_stretches.first_tokens) * part.slice_count(pairing.heads)
                yield _Lane(pairing, part, its_stretches, range(first_number, first_number + count))
                first_number += count

    def stretches_of_stage(self, stage: int) -> list[range]:
        """For each group, the stretches that a stage of the sender ships: all, or none if it lacks the group."""
        return [
            range(len(stretches) if self._sender.by_stage(geometry.caches)[stage] else 0)
            for geometry, stretches in zip(self._geometries, self.stretches, strict=True)
        ]

    def stretches_before(self, group: int, token: int) -> int:
        """Count the group's stretches that start before a token."""
        return int(np.searchsorted(self.stretches[group], token))

    def positions(self, side: Side, group: int, stretches: range) -> Integers:
        """For each of some stretches, the position of the side's block that holds it."""
        return self.stretches[group][stretches.start : stretches.stop] // self._sharding_of(side).tokens_per_block

    def spans(self, side: Side, group: int, stretches: range, pages: Integers, stage: int | None = None) -> list[Span]:
        """Find the slices of some stretches in a side's pools, or only those that one stage of the sender has.

        `pages` has the pages of each stretch's block.
        """
        first_tokens = self.stretches[group][stretches.start : stretches.stop]
        if not len(first_tokens):
            return []
        finder = _Finder(self._geometries[group], group, side, self._sharding_of(side), first_tokens, pages)
        spans = []
        for lane in self._lanes[group]:
            if stage is not None and lane.pairing.sender.stage != stage:
                continue
            has_all = lane.stretches.first_tokens is self.stretches[group]
            its_own = stretches if has_all else lane.stretches.among(first_tokens)
            spans += [finder.span(lane, run, rows) for run, rows in lane.stretches.by_length(its_own)]
        return spans

    def _sharding_of(self, side: Side) -> Sharding:
        return self._sender if side.is_sender else self._receiver


def _size_bytes(geometry: Geometry, lane: _Lane) -> int:
    if not lane.numbers:
        return 0
    heads = lane.pairing.heads
    return lane.part.slice_count(heads) * geometry.slice_bytes(lane.part, heads, lane.stretches.all_rows)


class _Finder:
    """Finds lanes in one side's pools, given the pages of some of a group's stretches."""

    def __init__(
        self, geometry: Geometry, group: int, side: Side, sharding: Sharding, first_tokens: Integers, pages: Integers
    ) -> None:
        self._geometry = geometry
        self._group = group
        self._side = side
        self._stripe_tokens = sharding.stripe_tokens(geometry.spec)
        self._first_tokens = first_tokens
        self._pages = pages
        # Ranks and stripes that lie alike in their pages share one array, which for a long prompt has megabytes.
        self._offsets: dict[tuple[object, ...], Integers] = {}

    def span(self, lane: _Lane, run: range, rows: int) -> Span:
        """The slices of a run of the lane's stretches, which each have that many rows."""
        geometry, part, pairing = self._geometry, lane.part, lane.pairing
        own, other = pairing.sender, pairing.receiver
        if not self._side.is_sender:
            own, other = other, own
        peer = b"" if own.rank == other.rank == 0 else self._side.peer_addresses[other.rank]

        key = part, own.first_cache, own.first_head, pairing.tokens.in_period, run
        if key not in self._offsets:
            heads = range(own.first_head, own.first_head + pairing.heads)
            first_tokens = lane.stretches.first_tokens[run.start : run.stop]
            self._offsets[key] = self._find(part, own.first_cache, heads, first_tokens)
        shift_bytes = pairing.tokens.in_stretch.start % self._stripe_tokens * part.token_bytes

        conversion = None
        if geometry.link_format is not None:
            slice_bytes = geometry.slice_bytes(part, pairing.heads, rows)
            conversion = Conversion(geometry.link_format.dtype, slice_bytes, self._group)
        each = part.slice_count(pairing.heads)
        numbers = lane.numbers[run.start * each : run.stop * each]
        return Span(numbers, self._offsets[key], self._cut(lane, rows), own.rank, peer, conversion, shift_bytes)

    def _find(self, part: Part, first_cache: int, heads: range, first_tokens: Integers) -> Integers:
        pages = self._pages
        if len(first_tokens) < len(pages):
            pages = pages[np.searchsorted(self._first_tokens, first_tokens)]
        rows_into_page = first_tokens % self._stripe_tokens // self._geometry.spec.tokens_per_row
        starts = pages * self._geometry.page_bytes + rows_into_page[:, None] * part.token_bytes
        places = part.places(heads, first_cache)
        return (starts[:, places.columns] + places.offsets).ravel()

    def _cut(self, lane: _Lane, rows: int) -> Cut:
        alignment_bytes = self._geometry.page_bytes
        if rows < lane.stretches.rows:  # The length of a stretch that is cut short need not divide its place.
            alignment_bytes = gcd(alignment_bytes, lane.part.token_bytes)
        return lane.part.cut(lane.pairing.heads, rows)._replace(alignment_bytes=alignment_bytes)
