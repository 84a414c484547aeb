"""8-bit KV in the simulator: each slot remembers the types that it, or any KV that it came from, was rounded to."""

from typing import NamedTuple

from transom.proto.capabilities import Capability


class Precision(NamedTuple):
    """A worker's --kv-cache-dtype and --transfer-dtype."""

    pool: str = "auto"
    link: str = "auto"


MIXED = [Precision()] * 4 + [Precision(link="fp8"), Precision(link="int8"), Precision("fp8"), Precision("int8", "fp8")]


class Kv(NamedTuple):
    """What a slot holds."""

    origin: tuple
    dtype: str
    types_so_far: frozenset

    def converted(self, dtype):
        return Kv(self.origin, dtype, self.types_so_far | {dtype})


def types_between(generation, context):
    """The types that a request has to put up with if it is prefilled by that context worker."""
    pools = {generation.kv_cache_dtype, context.kv_cache_dtype}
    if pools != {"auto"} or not all(each.can(Capability.NARROW_TRANSFER) for each in (generation, context)):
        return pools
    return {context.transfer_dtype if generation.transfer_dtype == "auto" else generation.transfer_dtype}


class Converter:
    """Packs and unpacks as a worker's `memory` does, and marks what it converts."""

    def __init__(self, memory, pool_dtype):
        self._memory, self._pool_dtype = memory, pool_dtype

    def gather(self, span, buffer):
        self._memory.gather(span, buffer)
        _convert(buffer, self._pool_dtype, span.conversion.dtype)

    def scatter(self, buffer, span):
        _convert(buffer, span.conversion.dtype, self._pool_dtype)
        self._memory.scatter(buffer, span)


def _convert(region, source, target):
    """What is not of the source's type turns into garbage."""
    region.write({offset: kv.converted(target) for offset, kv in region.read().items() if kv.dtype == source})
