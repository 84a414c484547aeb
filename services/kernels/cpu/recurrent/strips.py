"""Passes over a strip: STRIP columns of a head's matrix, which no other column affects.

Each sum runs down the rows in order. `upcoming` is the address of memory that is needed later. A pass prefetches
`pace` bytes of it for each row, in order, which keeps memory busy although a strip's own rows lie apart.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from transom.services.kernels.cpu.intrinsics import (
    I64,
    LANES,
    VECTOR,
    as_vector,
    call,
    data_of,
    prefetch,
    splat,
)
from transom.services.kernels.cpu.jit import intrinsic

_VECTORS = 2  # With one, AVX2 has too few sums going at once to hide the latency of an FMA.
STRIP = _VECTORS * LANES
_LINE_BYTES = 64


def _load_row(builder: Any, pointer: Any) -> list[Any]:
    return [builder.load(as_vector(builder, pointer, I64(i * LANES)), align=4) for i in range(_VECTORS)]


def _store_row(builder: Any, vectors: list[Any], pointer: Any) -> None:
    for i, vector in enumerate(vectors):
        builder.store(vector, as_vector(builder, pointer, I64(i * LANES)), align=4)


def _fma(builder: Any, *operands: Any) -> Any:
    return call(builder, "llvm.fma.v16f32", VECTOR, *operands)


def _element(builder: Any, pointer: Any, index: Any) -> Any:
    """Load one element into all lanes."""
    return splat(builder, builder.load(builder.gep(pointer, [index])))


def _row_of(builder: Any, strip: Any, stride: Any, index: Any) -> Any:
    return builder.gep(strip, [builder.mul(stride, index)])


def _prefetch_for_row(builder: Any, upcoming: Any, pace: Any, index: Any) -> None:
    address = builder.inttoptr(builder.add(upcoming, builder.mul(pace, index)), cgutils.voidptr_t)
    for vector in range(_VECTORS):
        prefetch(builder, address, vector * _LINE_BYTES)


class _Product:
    """Writes the instructions that sum key @ strip in registers."""

    def __init__(self, builder: Any, key: Any) -> None:
        self._builder = builder
        self._key = key
        self._sums = [cgutils.alloca_once_value(builder, VECTOR(0.0)) for _ in range(_VECTORS)]

    def add(self, index: Any, row: list[Any]) -> None:
        builder = self._builder
        factor = _element(builder, self._key, index)
        for slot, vector in zip(self._sums, row, strict=True):
            builder.store(_fma(builder, factor, vector, builder.load(slot)), slot)

    def store(self, pointer: Any) -> None:
        _store_row(self._builder, [self._builder.load(slot) for slot in self._sums], pointer)


def _unpacked(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """An intrinsic's arguments, with a pointer in place of each array."""
    typed = zip(signature.args, args, strict=True)
    return [data_of(context, builder, kind, value) if isinstance(kind, types.Array) else value for kind, value in typed]


@intrinsic
def read_strip(_: Any, rows: Any, strip: Any, stride: Any, key: Any, recalled: Any, upcoming: Any, pace: Any) -> Any:
    """recalled = key @ strip"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows, strip, stride, key, recalled, upcoming, pace = _unpacked(context, builder, signature, args)
        product = _Product(builder, key)
        with cgutils.for_range(builder, rows) as loop:
            _prefetch_for_row(builder, upcoming, pace, loop.index)
            product.add(loop.index, _load_row(builder, _row_of(builder, strip, stride, loop.index)))
        product.store(recalled)

    size = types.int64
    return types.void(size, strip, size, key, recalled, size, size), generate


@intrinsic
def update_strip(
    _: Any,
    rows: Any,
    source: Any,
    source_stride: Any,
    target: Any,
    target_stride: Any,
    decay: Any,
    key: Any,
    update: Any,
    query: Any,
    y: Any,
    next_key: Any,
    recalled: Any,
    upcoming: Any,
    pace: Any,
) -> Any:
    """target = decay * source + outer(key, update), and y = query @ target.

    Unless `next_key` is None, the same pass does what `read_strip` would do next, with the same bits.
    """
    reads_ahead = next_key != types.none

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows, source, source_stride, target, target_stride, *rest = _unpacked(context, builder, signature, args)
        decay, key, update, query, y, next_key, recalled, upcoming, pace = rest
        products = [(_Product(builder, query), y)]
        if reads_ahead:
            products.append((_Product(builder, next_key), recalled))
        decays = splat(builder, decay)
        updates = _load_row(builder, update)
        with cgutils.for_range(builder, rows) as loop:
            _prefetch_for_row(builder, upcoming, pace, loop.index)
            factor = _element(builder, key, loop.index)
            old = _load_row(builder, _row_of(builder, source, source_stride, loop.index))
            # After a fast decay, the decayed state alone would be a subnormal number, which is slow.
            added = [builder.fmul(factor, vector) for vector in updates]
            new = [_fma(builder, decays, *pair) for pair in zip(old, added, strict=True)]
            _store_row(builder, new, _row_of(builder, target, target_stride, loop.index))
            for product, _result in products:
                product.add(loop.index, new)
        for product, result in products:
            product.store(result)

    size = types.int64
    strips = (size, source, size, target, size)
    return types.void(*strips, types.float32, key, update, query, y, next_key, recalled, size, size), generate
