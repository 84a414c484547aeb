"""How many bytes each pair of ranks exchanges. Unlike a `Plan`, this lists no block, so it takes any length."""

from collections import Counter
from collections.abc import Sequence

from transom.transceiver.cache_specs import CacheSpec
from transom.transceiver.parts import Geometry
from transom.transceiver.sharding import Sharding
from transom.transceiver.slices import pair_ranks
from transom.transceiver.stretches import Comb, length_on_link


def pair_bytes(
    geometries: Sequence[Geometry], sender: Sharding, receiver: Sharding, blocks: Sequence[range], length: int
) -> Counter[tuple[int, int]]:
    """The bytes on the link by sending and receiving rank, without the pairs that exchange nothing.

    `blocks` has, for each group, positions of the receiver's blocks in a sequence of `length` tokens.
    """
    block_size = receiver.tokens_per_block
    sizes: Counter[tuple[int, int]] = Counter()
    for geometry, positions in zip(geometries, blocks, strict=True):
        spec = geometry.spec
        end = length_on_link(spec, sender, receiver, length)
        tokens = range(positions.start * block_size, min(positions.stop * block_size, end))
        for pairing in pair_ranks(spec, geometry.caches, sender, receiver):
            rows = _rows_in(tokens, spec, pairing.tokens)
            if rows:
                size = geometry.size_bytes(pairing.caches, pairing.heads, rows)
                sizes[pairing.sender.rank, pairing.receiver.rank] += size
    return sizes


def _rows_in(tokens: range, spec: CacheSpec, comb: Comb) -> int:
    if not tokens:
        return 0
    if not spec.can_rewind:
        return 1
    rate = spec.tokens_per_row
    return comb.count_before(tokens.stop) // rate - comb.count_before(tokens.start) // rate
