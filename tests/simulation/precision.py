"""8-bit KV in the simulator: each slot remembers the types that it, or any KV that it came from, was rounded to."""

from typing import NamedTuple

from support.memory_model import MemoryModel
from transom.proto.capabilities import Capability
from transom.transceiver.cache_specs import BufferSpec, StateSpec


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


class RoundingMemory(MemoryModel):
    """Also fails when a step reads KV that is less exact than its request may be. It takes no notice of the keys."""

    def __init__(self, layout, dtype):
        super().__init__(layout)
        self.dtype = dtype
        self.narrowed_reads = 0

    def scope_of(self, lease):
        return None

    def run(self, lease, start, end, allowed_types):
        for page in lease.scratch_pages:
            self.device[page].clear()
        types = frozenset([self.dtype])
        for group, spec in enumerate(group.spec for group in self.layout.groups):
            for position in self.with_rows(group, range(spec.first_live_token(start), start)):
                slots = self.slots(lease, group, position)
                assert slots, "scratch from an earlier step was read"
                for page, origin in slots:
                    kv = page.get(self.offset(group, position))
                    is_right = kv and (kv.origin, kv.dtype) == (origin, self._dtype_of(group))
                    assert is_right, f"wrong or unwritten KV was read in the group '{spec.label}'"
                    types |= kv.types_so_far
        assert types <= allowed_types | {"auto"}, "narrowed KV was read on a path that does not narrow it so"
        self.narrowed_reads += bool(types - {"auto", self.dtype})

        for group in range(len(self.layout.groups)):
            for position in self.with_rows(group, range(start, end)):
                for page, origin in self.slots(lease, group, position):
                    page[self.offset(group, position)] = Kv(origin, self._dtype_of(group), types)

    def _dtype_of(self, group):
        """States and buffers are never narrowed."""
        return "auto" if isinstance(self.layout.groups[group].spec, StateSpec | BufferSpec) else self.dtype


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
