"""The indexer's inner loop, written in LLVM IR so that the heads' dot products never leave the registers."""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from transom.services.kernels.cpu.intrinsics import (
    I32,
    I64,
    LANES,
    PANEL,
    TILE_ROWS,
    TILE_VECTORS,
    VECTOR,
    add_products,
    as_vector,
    call,
    cases,
    data_of,
    spaced,
    splat,
)
from transom.services.kernels.cpu.jit import intrinsic

_HIGHEST = 2**31 - 1
_INTEGERS = ir.VectorType(I32, LANES)


@intrinsic
def score_panel(_: Any, queries: Any, weights: Any, panel: Any, scores: Any) -> Any:
    """scores[:PANEL] = weights @ ReLU(queries @ panel), as int32 that are ordered as those floats are.

    Each sum runs through the elements, or the heads, in order.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        heads, size = cgutils.unpack_tuple(builder, context.make_array(queries)(context, builder, args[0]).shape)
        first_query, first_weight, keys, out = (
            data_of(context, builder, *pair) for pair in zip(signature.args, args, strict=True)
        )
        totals = [cgutils.alloca_once_value(builder, VECTOR(0.0)) for _ in range(TILE_VECTORS)]
        with cgutils.for_range_slice(builder, I64(0), heads, I64(TILE_ROWS)) as (head, _):
            height = call(builder, "llvm.smin.i64", I64, builder.sub(heads, head), I64(TILE_ROWS))
            for count in cases(builder, height, TILE_ROWS):
                rows = spaced(builder, builder.gep(first_query, [builder.mul(head, size)]), size, count)
                _add_heads(builder, size, rows, builder.gep(first_weight, [head]), keys, totals)
        for vector, total in enumerate(totals):
            builder.store(_ordered(builder, builder.load(total)), as_vector(builder, out, I64(vector * LANES)), align=4)

    return types.void(queries, weights, panel, scores), generate


def _add_heads(builder: Any, size: Any, queries: list[Any], weights: Any, keys: Any, totals: list[Any]) -> None:
    places = product(range(len(queries)), [0], range(TILE_VECTORS))
    sums = {place: cgutils.alloca_once_value(builder, VECTOR(0.0)) for place in places}
    add_products(builder, size, queries, [keys], I64(PANEL), types.float32, sums)
    for (head, _, vector), variable in sums.items():
        dots = builder.load(variable)
        rectified = builder.select(builder.fcmp_ordered("<", dots, VECTOR(0.0)), VECTOR(0.0), dots)  # keeps NaN
        weight = splat(builder, builder.load(builder.gep(weights, [I64(head)])))
        total = totals[vector]
        builder.store(call(builder, "llvm.fma.v16f32", VECTOR, weight, rectified, builder.load(total)), total)


def _ordered(builder: Any, scores: Any) -> Any:
    """Both zeros become 0. NaN is above all numbers, as in the reference."""
    bits = builder.bitcast(scores, _INTEGERS)
    magnitudes = builder.and_(bits, _INTEGERS(_HIGHEST))
    signed = builder.select(builder.icmp_signed("<", bits, _INTEGERS(0)), builder.neg(magnitudes), magnitudes)
    return builder.select(builder.fcmp_unordered("uno", scores, scores), _INTEGERS(_HIGHEST), signed)
