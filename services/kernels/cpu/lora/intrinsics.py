"""LoRA's two products, for a tile of rows that may lie anywhere in the batch.

Both read their weights in order, a strip of VECTORS vectors at a time, and keep that many sums for each row:

    shrink    a strip is LANES inputs of each of VECTORS rows of A. The lanes are added up at the end.
    expand    a strip is STRIP outputs of one column of B.

The base's panels would pad a rank to 32, and leave a single row waiting for its one or two sums.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from transom.services.kernels.cpu.intrinsics import (
    F32,
    I32,
    I64,
    LANES,
    PREFETCH_BYTES,
    TILE_VECTORS,
    VECTOR,
    as_vector,
    call,
    cases,
    data_of,
    prefetch,
    shuffle,
    spaced,
    splat,
    widened,
)
from transom.services.kernels.cpu.jit import intrinsic

VECTORS = 4
STRIP = VECTORS * LANES
# As many as leave registers for a strip. Without AVX-512, one row's sums take half of them.
TILE_ROWS = 4 if TILE_VECTORS > 1 else 1

_Sums = list[list[Any]]


@intrinsic
def shrink_tile(_: Any, x: Any, rows: Any, a: Any, scale: Any, shrunk: Any, first_rank: Any) -> Any:
    """shrunk[: len(rows), first_rank : first_rank + VECTORS] = scale * x[rows] @ a.T, where `a` is flat strips."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x_start, inputs = _matrix(context, builder, x, args[0])
        indices = context.make_array(rows)(context, builder, args[1])
        strips = data_of(context, builder, a, args[2])
        shrunk_start, most_rank = _matrix(context, builder, shrunk, args[4])
        whole = builder.and_(inputs, I64(-LANES))

        def add_strip(sums: _Sums, first: Any, values: list[Any]) -> None:
            strip = builder.gep(strips, [builder.mul(first, I64(VECTORS))])
            _add_products(builder, sums, values, _load_strip(builder, strip, a.dtype))

        for count in cases(builder, indices.nitems, TILE_ROWS):
            sources = _chosen_rows(builder, x_start, inputs, indices.data, count)
            sums = _new_sums(builder, count)
            with cgutils.for_range_slice(builder, I64(0), whole, I64(LANES)) as (first, _):
                add_strip(sums, first, [builder.load(as_vector(builder, row, first), align=4) for row in sources])
            with builder.if_then(builder.icmp_signed("<", whole, inputs)):
                mask = _lanes_below(builder, builder.sub(inputs, whole))
                add_strip(sums, whole, [_load_lanes(builder, as_vector(builder, row, whole), mask) for row in sources])
            targets = spaced(builder, builder.gep(shrunk_start, [args[5]]), most_rank, count)
            for target, own in zip(targets, sums, strict=True):
                _store_totals(builder, [builder.load(each) for each in own], args[3], target)

    return types.void(x, rows, a, types.float32, shrunk, types.int64), generate


@intrinsic
def expand_tile(_: Any, shrunk: Any, rank: Any, b: Any, out: Any, rows: Any, first: Any, width: Any) -> Any:
    """out[rows, first : first + width] += shrunk[: len(rows), :rank] @ b.T, where `b` is `rank` flat strips."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shrunk_start, most_rank = _matrix(context, builder, shrunk, args[0])
        strips = data_of(context, builder, b, args[2])
        out_start, outputs = _matrix(context, builder, out, args[3])
        indices = context.make_array(rows)(context, builder, args[4])
        for count in cases(builder, indices.nitems, TILE_ROWS):
            sources = spaced(builder, shrunk_start, most_rank, count)
            sums = _new_sums(builder, count)
            with cgutils.for_range(builder, args[1]) as loop:
                strip = builder.gep(strips, [builder.mul(loop.index, I64(STRIP))])
                values = [splat(builder, builder.load(builder.gep(row, [loop.index]))) for row in sources]
                _add_products(builder, sums, values, _load_strip(builder, strip, b.dtype))
            targets = _chosen_rows(builder, builder.gep(out_start, [args[5]]), outputs, indices.data, count)
            _add_to_rows(builder, sums, targets, args[6])

    size = types.int64
    return types.void(shrunk, size, b, out, rows, size, size), generate


def _matrix(context: Any, builder: Any, array_type: Any, value: Any) -> tuple[Any, Any]:
    """Return where a contiguous matrix starts, and its width."""
    array = context.make_array(array_type)(context, builder, value)
    return array.data, builder.extract_value(array.shape, 1)


def _chosen_rows(builder: Any, start: Any, width: Any, indices: Any, count: int) -> list[Any]:
    numbers = [builder.sext(builder.load(builder.gep(indices, [I64(i)])), I64) for i in range(count)]
    return [builder.gep(start, [builder.mul(number, width)]) for number in numbers]


def _new_sums(builder: Any, rows: int) -> _Sums:
    return [[cgutils.alloca_once_value(builder, VECTOR(0.0)) for _ in range(VECTORS)] for _ in range(rows)]


def _load_strip(builder: Any, strip: Any, dtype: Any) -> list[Any]:
    for line in range(0, STRIP * dtype.bitwidth // 8, 64):
        prefetch(builder, strip, PREFETCH_BYTES + line)
    stored = [builder.load(as_vector(builder, strip, I64(i * LANES)), align=2) for i in range(VECTORS)]
    return [widened(builder, vector, dtype) for vector in stored]


def _add_products(builder: Any, sums: _Sums, values: list[Any], weights: list[Any]) -> None:
    for own, value in zip(sums, values, strict=True):
        for total, weight in zip(own, weights, strict=True):
            builder.store(call(builder, "llvm.fma.v16f32", VECTOR, value, weight, builder.load(total)), total)


def _store_totals(builder: Any, vectors: list[Any], scale: Any, target: Any) -> None:
    """Store `scale` times the sum of each vector's lanes."""

    def add_neighbours(first: Any, second: Any) -> Any:
        evens, odds = (shuffle(builder, first, second, list(range(start, 2 * LANES, 2))) for start in (0, 1))
        return builder.fadd(evens, odds)

    quads = add_neighbours(add_neighbours(*vectors[:2]), add_neighbours(*vectors[2:]))
    pairs = add_neighbours(quads, quads)
    scaled = builder.fmul(add_neighbours(pairs, pairs), splat(builder, scale))
    totals = shuffle(builder, scaled, scaled, list(range(VECTORS)))
    builder.store(totals, builder.bitcast(target, ir.VectorType(F32, VECTORS).as_pointer()), align=4)


def _add_to_rows(builder: Any, sums: _Sums, targets: list[Any], width: Any) -> None:
    """Add the first `width` of each row's sums to its target."""
    vectors = [
        (i * LANES, as_vector(builder, target, I64(i * LANES)), builder.load(total))
        for target, own in zip(targets, sums, strict=True)
        for i, total in enumerate(own)
    ]
    # Masks are slow without AVX-512.
    with builder.if_else(builder.icmp_signed("==", width, I64(STRIP)), likely=True) as (if_whole, if_cut):
        with if_whole:
            for _, pointer, total in vectors:
                builder.store(builder.fadd(builder.load(pointer, align=4), total), pointer, align=4)
        with if_cut:
            for first, pointer, total in vectors:
                mask = _lanes_below(builder, builder.sub(width, I64(first)))
                added = builder.fadd(_load_lanes(builder, pointer, mask), total)
                call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), added, pointer, I32(4), mask)


def _lanes_below(builder: Any, count: Any) -> Any:
    lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
    return builder.icmp_signed("<", lanes, splat(builder, builder.trunc(count, I32)))


def _load_lanes(builder: Any, pointer: Any, mask: Any) -> Any:
    """The other lanes are zero, and their memory is not touched."""
    return call(builder, "llvm.masked.load.v16f32.p0", VECTOR, pointer, I32(4), mask, VECTOR(0.0))
