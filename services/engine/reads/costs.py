"""The one rule by which a prefix is read or computed. The router applies it to what it knows, and the reader again."""

from collections.abc import Iterable
from typing import NamedTuple

from transom.proto.workers import ReadRates
from transom.transceiver.cache_specs import CacheSpec

# A read must save a block, or this many tokens. Fewer hardly lengthen the step that computes the rest.
FEWEST_SAVED_TOKENS = 16
# A read may take this much longer than computing, since it leaves the device to others. It also keeps a choice between
# two short times from turning on the noise in their measurements.
TOLERATED_SECONDS = 0.025


class ReadCost(NamedTuple):
    """The two ways for a worker to get from the prefix that it has to the one that a holder has."""

    saved_tokens: int
    read_seconds: float
    compute_seconds: float
    """0 if the worker has yet to time a prefill."""

    @property
    def is_worth_reading(self) -> bool:
        return not self.compute_seconds or self.read_seconds <= self.compute_seconds + TOLERATED_SECONDS


def read_cost(
    rates: ReadRates,
    token_seconds: float,
    specs: Iterable[CacheSpec],
    tokens_per_block: int,
    cached_tokens: int,
    held_tokens: int,
) -> ReadCost | None:
    """None if the holder has too little more than the reader. All but `held_tokens` describe the reader."""
    saved_tokens = held_tokens - cached_tokens
    if saved_tokens < min(tokens_per_block, FEWEST_SAVED_TOKENS):
        return None
    first_missing = cached_tokens // tokens_per_block
    size_bytes = 0
    for spec in specs:
        live = spec.live_blocks(held_tokens, tokens_per_block)
        missing = range(max(live.start, first_missing), live.stop)
        size_bytes += len(missing) * rates.block_bytes.get(spec.label, 0)
    read_seconds = rates.latency_seconds + size_bytes * rates.byte_seconds
    return ReadCost(saved_tokens, read_seconds, saved_tokens * token_seconds)
