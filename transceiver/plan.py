"""Numbers the slices of a transfer, and finds them in a pool. It works on arrays, since it runs on the event loop.

Both sides make the same plan from the RequestInfo, so only numbers have to be sent. The wanted tokens of a group are
cut into `stretches`, and a lane is the slices of one part of a block and one pairing of ranks. Lanes of one shape form
a bundle. The slices are numbered as these loops would:

    between plain shardings                          with stages or stripes on either side
    for each group                                   for each group
        for each of its stretches                        for each lane of each bundle
            for each slice of each part of a block           for each stretch of which it has some tokens
                for each pairing of ranks                        for each slice, of which there is mostly one

Only a state has several parts, and it has a single stretch. So in both orders the numbers of a lane are a range.

Plain shardings keep the slices that every release knows: a page for each stretch, where all KV has one shape. Others
join all of a lane's caches in a slice, since both ends keep books on each, and send nothing past the prompt's end.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import gcd
from typing import NamedTuple

import numpy as np

from transom.transceiver.parts import Geometry, Part, Places, slice_caches_of
from transom.transceiver.sharding import Sharding, are_plain
from transom.transceiver.slices import Pairing, pair_ranks
from transom.transceiver.spans import Conversion, Cut, Integers, Span
from transom.transceiver.stretches import Comb, Stretches, length_on_link, stretches_in


class Side(NamedTuple):
    """Which end of a transfer a worker is."""

    is_sender: bool
    peer_addresses: Sequence[bytes]
    """Of each rank at the other end."""


class _Lane(NamedTuple):
    pairing: Pairing
    numbers: range


class _Bundle(NamedTuple):
    """Lanes whose slices have one shape, and the same tokens. What they share is worked out once."""

    part: Part
    heads: int
    comb: Comb
    stretches: Stretches
    """Those of the group's that have some of the comb's tokens, with as many rows as they have of them."""
    lanes: list[_Lane]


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
        self.geometries = geometries
        self.sender = sender
        self.receiver = receiver
        self.stretches: list[Integers] = []
        """For each group, the first token of each stretch."""
        self.group_bytes: list[int] = []
        """On the link."""
        self.slice_count = 0
        self._bundles: list[list[_Bundle]] = []

        bundles_of = self._plain_bundles if are_plain(sender, receiver) else self._sharded_bundles
        stretch_tokens = min(sender.tokens_per_block, receiver.tokens_per_block)
        for geometry, positions in zip(geometries, wanted, strict=True):
            spec = geometry.spec
            end = length_on_link(spec, sender, receiver, length)
            stretches = stretches_in(spec, positions, receiver.tokens_per_block, stretch_tokens, end)
            pairings = pair_ranks(spec, geometry.caches, sender, receiver)
            bundles = list(bundles_of(geometry, stretches, pairings, self.slice_count))
            self.stretches.append(stretches.first_tokens)
            self.group_bytes.append(sum(_size_bytes(geometry, bundle) for bundle in bundles))
            self.slice_count += sum(len(bundle.lanes) * len(bundle.lanes[0].numbers) for bundle in bundles)
            self._bundles.append(bundles)

    def _plain_bundles(
        self, geometry: Geometry, stretches: Stretches, pairings: Sequence[Pairing], first_number: int
    ) -> Iterator[_Bundle]:
        heads, comb = pairings[0].heads, pairings[0].tokens
        for part in geometry.parts:
            count = len(stretches.first_tokens) * part.slice_count(heads) * len(pairings)
            numbers = range(first_number, first_number + count)
            first_number += count
            lanes = [_Lane(pairing, numbers[index :: len(pairings)]) for index, pairing in enumerate(pairings)]
            yield _Bundle(part, heads, comb, stretches, lanes)

    def _sharded_bundles(
        self, geometry: Geometry, stretches: Stretches, pairings: Sequence[Pairing], first_number: int
    ) -> Iterator[_Bundle]:
        heads = pairings[0].heads
        is_draft = geometry.spec.is_draft
        in_one_page = gcd(*(slice_caches_of(self.geometries, each, is_draft) for each in (self.sender, self.receiver)))
        alike = defaultdict(list)
        for pairing in pairings:
            piece_caches = gcd(in_one_page, pairing.sender.first_cache, pairing.receiver.first_cache, pairing.caches)
            alike[pairing.caches, piece_caches, pairing.tokens].append(pairing)

        for (caches, piece_caches, comb), its_pairings in alike.items():
            combed = stretches.combed(comb)
            for part in geometry.joined_parts(caches, piece_caches, heads, combed.rows):
                count = len(combed.first_tokens) * part.slice_count(heads)
                lanes = []
                for pairing in its_pairings:
                    lanes.append(_Lane(pairing, range(first_number, first_number + count)))
                    first_number += count
                yield _Bundle(part, heads, comb, combed, lanes)

    def stretches_of_stage(self, stage: int) -> list[range]:
        """For each group, the stretches that a stage of the sender ships: all, or none if it lacks the group."""
        return [
            range(len(stretches) if self.sender.by_stage(geometry.caches)[stage] else 0)
            for geometry, stretches in zip(self.geometries, self.stretches, strict=True)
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
        finder = _Finder(self.geometries[group], group, side, self._sharding_of(side), first_tokens, pages)
        spans: list[Span] = []
        for bundle in self._bundles[group]:
            lanes = [lane for lane in bundle.lanes if stage is None or lane.pairing.sender.stage == stage]
            has_all = len(bundle.stretches.first_tokens) == len(self.stretches[group])
            its_own = stretches if has_all else bundle.stretches.among(first_tokens)
            for run, rows in bundle.stretches.by_length(its_own):
                spans += finder.spans(bundle, lanes, run, rows)
        return spans

    def _sharding_of(self, side: Side) -> Sharding:
        return self.sender if side.is_sender else self.receiver


def _size_bytes(geometry: Geometry, bundle: _Bundle) -> int:
    rows = bundle.stretches.all_rows
    if not rows:
        return 0
    slices = len(bundle.lanes) * bundle.part.slice_count(bundle.heads)
    return slices * geometry.slice_bytes(bundle.part, bundle.heads, rows)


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
        self._offsets: dict[tuple[Part, range, range], dict[tuple[int, int], Integers]] = {}

    def spans(self, bundle: _Bundle, lanes: Iterable[_Lane], run: range, rows: int) -> Iterator[Span]:
        """Some lanes' slices of a run of their stretches, which each have that many rows."""
        part, heads = bundle.part, bundle.heads
        cut, conversion = self._cut(bundle, rows), self._conversion(bundle, rows)
        shift_bytes = bundle.comb.in_stretch.start % self._stripe_tokens * part.token_bytes
        first_tokens = bundle.stretches.first_tokens[run.start : run.stop]
        slices = part.slice_count(heads)
        offsets = self._offsets.setdefault((part, bundle.comb.in_period, run), {})
        for pairing, numbers in lanes:
            own, other = pairing.sender, pairing.receiver
            if not self._side.is_sender:
                own, other = other, own
            peer = b"" if own.rank == other.rank == 0 else self._side.peer_addresses[other.rank]
            start = own.first_cache, own.first_head
            if start not in offsets:
                places = part.places(range(own.first_head, own.first_head + heads), own.first_cache)
                offsets[start] = self._find(part, places, first_tokens)
            of_run = numbers[run.start * slices : run.stop * slices]
            yield Span(of_run, offsets[start], cut, own.rank, peer, conversion, shift_bytes)

    def _find(self, part: Part, places: Places, first_tokens: Integers) -> Integers:
        pages = self._pages
        if len(first_tokens) < len(pages):
            pages = pages[np.searchsorted(self._first_tokens, first_tokens)]
        rows_into_page = first_tokens % self._stripe_tokens // self._geometry.spec.tokens_per_row
        starts = pages * self._geometry.page_bytes + rows_into_page[:, None] * part.token_bytes
        return (starts[:, places.columns] + places.offsets).ravel()

    def _cut(self, bundle: _Bundle, rows: int) -> Cut:
        alignment_bytes = self._geometry.page_bytes
        if rows < bundle.stretches.rows:  # The length of a stretch that is cut short need not divide its place.
            alignment_bytes = gcd(alignment_bytes, bundle.part.token_bytes)
        return bundle.part.cut(bundle.heads, rows)._replace(alignment_bytes=alignment_bytes)

    def _conversion(self, bundle: _Bundle, rows: int) -> Conversion | None:
        geometry = self._geometry
        if geometry.link_format is None:
            return None
        slice_bytes = geometry.slice_bytes(bundle.part, bundle.heads, rows)
        return Conversion(geometry.link_format.dtype, slice_bytes, self._group)
