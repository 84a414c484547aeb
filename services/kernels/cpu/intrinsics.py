"""The few operations that need explicit vectors, written in LLVM IR.

A vector always has 16 lanes, and LLVM splits it to fit the processor, so sums have one order on all.
Numba has no 16-bit floats: uint16 arrays hold bfloat16, and int16 arrays hold float16.

An `@intrinsic` runs while Numba compiles. It is given its arguments' types, and returns its signature and a function
that writes its instructions.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from transom.services.kernels.cpu.jit import intrinsic

LANES = 16
QUAD = 4
# As many sums as the vector registers hold: 32 of 16 lanes with AVX-512, a quarter of that otherwise.
TILE_ROWS, TILE_VECTORS = (8, 2) if binding.get_host_cpu_features().get("avx512f") else (6, 1)
# AVX-512 has registers for a few more rows. Where those are all, one tall tile keeps memory busier than two do.
TALL_TILE_ROWS = 12 if TILE_VECTORS == 2 else TILE_ROWS
PANEL = TILE_VECTORS * LANES
PREFETCH_BYTES = 4096
# Most cores read memory fastest at several places at once. On Zen 5, four places took 4% to 12% longer than one.
STREAMS = 1 if binding.get_host_cpu_name() == "znver5" else 4

F32 = ir.FloatType()
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
VECTOR = ir.VectorType(F32, LANES)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def splat(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, vector, vector, [0] * LANES)


def as_vector(builder: Any, pointer: Any, offset: Any) -> Any:
    """Point to the vector that starts `offset` elements after `pointer`."""
    vector_type = ir.VectorType(pointer.type.pointee, LANES)
    return builder.bitcast(builder.gep(pointer, [offset]), vector_type.as_pointer())


def prefetch(builder: Any, pointer: Any, bytes_ahead: int) -> None:
    """Fetch into the second-level cache. With fetches into the first, reading weights took 40% longer on Zen 4."""
    address = builder.gep(builder.bitcast(pointer, cgutils.voidptr_t), [I64(bytes_ahead)])
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))


def widened(builder: Any, value: Any, dtype: Any) -> Any:
    def like(scalar: Any) -> Any:
        return ir.VectorType(scalar, LANES) if isinstance(value.type, ir.VectorType) else scalar

    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(value, like(I32)), like(I32)(16)), like(F32))
    if dtype == types.int16:
        return builder.fpext(builder.bitcast(value, like(ir.HalfType())), like(F32))
    return value


def data_of(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    return context.make_array(array_type)(context, builder, array).data


@intrinsic
def widen(_: Any, value: Any) -> Any:
    """Convert a stored element to float32."""
    return types.float32(value), lambda context, builder, signature, args: widened(builder, args[0], value)


@intrinsic
def widen_row(_: Any, source: Any, target: Any, upcoming: Any) -> Any:
    """Convert a row of stored elements to float32, and prefetch as many of `upcoming`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        read = context.make_array(source)(context, builder, args[0])
        write = data_of(context, builder, target, args[1])
        ahead = data_of(context, builder, upcoming, args[2])
        whole = builder.and_(read.nitems, I64(-LANES))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(LANES)) as (start, _):
            prefetch(builder, builder.gep(ahead, [start]), 0)
            vector = builder.load(as_vector(builder, read.data, start), align=2)
            builder.store(widened(builder, vector, source.dtype), as_vector(builder, write, start), align=4)
        with cgutils.for_range_slice(builder, whole, read.nitems, I64(1)) as (index, _):
            element = builder.load(builder.gep(read.data, [index]))
            builder.store(widened(builder, element, source.dtype), builder.gep(write, [index]))

    return types.void(source, target, upcoming), generate


@intrinsic
def narrow(_: Any, value: Any, array: Any) -> Any:
    """Round a float32 to the nearest element that `array` can store."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if array.dtype == types.float32:
            return args[0]
        if array.dtype == types.int16:
            return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), I16)
        # bfloat16 is the upper half of a float32. Ties go to the even one, and NaN has to stay NaN.
        bits = builder.bitcast(args[0], I32)
        to_even = builder.add(builder.and_(builder.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
        rounded = builder.trunc(builder.lshr(builder.add(bits, to_even), I32(16)), I16)
        return builder.select(builder.fcmp_unordered("uno", args[0], args[0]), I16(0x7FC0), rounded)

    return array.dtype(types.float32, array), generate


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    signature = types.float32(types.float32, types.float32, types.float32)
    return signature, lambda context, builder, _, args: call(builder, "llvm.fma.f32", F32, *args)


@intrinsic
def power_of_two(_: Any, biased: Any) -> Any:
    """Make the float32 whose exponent field is the low bits of `biased`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(args[0], I32), I32(23)), F32)

    return types.float32(types.float32), generate


def _reduction(values_type: Any, neutral: float, combine: Any) -> Any:
    """Define a reduction in a fixed order: whole vectors lane by lane, then across the lanes, then what is left."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = context.make_array(values_type)(context, builder, args[0])
        whole = builder.and_(values.nitems, I64(-LANES))
        slot = cgutils.alloca_once_value(builder, VECTOR(neutral))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(LANES)) as (start, _):
            vector = builder.load(as_vector(builder, values.data, start), align=4)
            builder.store(combine(builder, builder.load(slot), vector), slot)
        lanes = builder.load(slot)
        for half in (8, 4, 2, 1):
            lanes = combine(builder, lanes, shuffle(builder, lanes, lanes, [i ^ half for i in range(LANES)]))
        total = cgutils.alloca_once_value(builder, builder.extract_element(lanes, I32(0)))
        with cgutils.for_range_slice(builder, whole, values.nitems, I64(1)) as (index, _):
            value = builder.load(builder.gep(values.data, [index]))
            builder.store(combine(builder, builder.load(total), value), total)
        return builder.load(total)

    return types.float32(values_type), generate


@intrinsic
def total(_: Any, values: Any) -> Any:
    """Add up a contiguous float32 array."""
    return _reduction(values, 0.0, lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def largest(_: Any, values: Any) -> Any:
    return _reduction(
        values, float("-inf"), lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
    )


@intrinsic
def transpose(_: Any, source: Any, source_stride: Any, target: Any) -> Any:
    """Copy the 16 by 16 square at the start of `source` into a panel's rows, turned over."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        read = data_of(context, builder, source, args[0])
        write = data_of(context, builder, target, args[2])
        rows = spaced(builder, read, args[1], LANES)
        # Shuffles are cheap only within a quad of four lanes. So loads place the quads, and shuffles turn each over.
        for column in range(0, LANES, QUAD):
            vectors = [_load_quads(builder, rows[first::QUAD], column) for first in range(QUAD)]
            for _ in range(2):  # Each round moves one bit of the row index into the column index.
                vectors = [_interleave(builder, vectors[i], vectors[i + 2], half) for i in (0, 1) for half in (0, 2)]
            for i, vector in enumerate(vectors):
                builder.store(vector, as_vector(builder, write, I64((column + i) * PANEL)), align=4)

    return types.void(source, types.int64, target), generate


def _load_quads(builder: Any, rows: list[Any], column: int) -> Any:
    """Make a vector of the four elements at `column` in each of four rows."""
    quad_pointer = ir.VectorType(F32, QUAD).as_pointer()
    a, b, c, d = (builder.load(builder.bitcast(builder.gep(row, [I64(column)]), quad_pointer), align=4) for row in rows)
    half = list(range(2 * QUAD))
    return shuffle(builder, shuffle(builder, a, b, half), shuffle(builder, c, d, half), list(range(LANES)))


def _interleave(builder: Any, first: Any, second: Any, start: int) -> Any:
    """In each quad, alternate between the two vectors' lanes `start` and `start + 1`."""
    lanes = [quad + start + i + source for quad in range(0, LANES, QUAD) for i in (0, 1) for source in (0, LANES)]
    return shuffle(builder, first, second, lanes)


@intrinsic
def multiply_tile(
    _: Any, rows: Any, depth: Any, a: Any, a_stride: Any, b: Any, b_stride: Any, c: Any, c_stride: Any, add: Any
) -> Any:
    """c[:rows, :PANEL] = a[:rows, :depth] @ b[:depth, :PANEL], on top of c if `add`. The arrays are flat.

    Each sum runs through the depth in order, so a row's result does not depend on the other rows.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows, depth, a_array, a_stride, b_array, b_stride, c_array, c_stride, add = args
        a_start, b_start, c_start = (
            data_of(context, builder, *pair) for pair in ((a, a_array), (b, b_array), (c, c_array))
        )
        for count in cases(builder, rows, TILE_ROWS):
            a_rows = spaced(builder, a_start, a_stride, count)
            outputs = [[c_row] for c_row in spaced(builder, c_start, c_stride, count)]
            _tile(builder, depth, a_rows, [b_start], b_stride, b.dtype, outputs, add)

    size = types.int64
    return types.void(size, size, a, size, b, size, c, size, types.boolean), generate


@intrinsic
def multiply_tall_tile(_: Any, rows: Any, depth: Any, a: Any, b: Any, c: Any, c_stride: Any) -> Any:
    """Multiply more than TILE_ROWS dense rows by a packed panel, with the same bits as `multiply_tile` gives."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows, depth, a_array, b_array, c_array, c_stride = args
        a_start, b_start, c_start = (
            data_of(context, builder, *pair) for pair in ((a, a_array), (b, b_array), (c, c_array))
        )
        for count in cases(builder, rows, TALL_TILE_ROWS, least=TILE_ROWS + 1):
            a_rows = spaced(builder, a_start, depth, count)
            outputs = [[c_row] for c_row in spaced(builder, c_start, c_stride, count)]
            _tile(builder, depth, a_rows, [b_start], I64(PANEL), b.dtype, outputs, cgutils.false_bit)

    size = types.int64
    return types.void(size, size, a, b, c, size), generate


@intrinsic
def multiply_row(_: Any, panels: Any, depth: Any, a: Any, b: Any, c: Any, spacing: Any) -> Any:
    """Multiply the one row `a` by up to STREAMS packed panels at once, with the same bits as `multiply_tile` gives.

    The first panel is `b`, and its outputs are the start of `c`. Each further one is `spacing` panels on.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        panels, depth, a_array, b_array, c_array, spacing = args
        a_start, b_start, c_start = (
            data_of(context, builder, *pair) for pair in ((a, a_array), (b, b_array), (c, c_array))
        )
        c_spacing = builder.mul(spacing, I64(PANEL))
        b_spacing = builder.mul(c_spacing, depth)
        for count in cases(builder, panels, STREAMS):
            b_panels = spaced(builder, b_start, b_spacing, count)
            outputs = [spaced(builder, c_start, c_spacing, count)]
            _tile(builder, depth, [a_start], b_panels, I64(PANEL), b.dtype, outputs, cgutils.false_bit)

    size = types.int64
    return types.void(size, size, a, b, c, size), generate


def cases(builder: Any, count: Any, most: int, least: int = 1) -> Iterator[int]:
    """Branch on a count from `least` to `most`. Each value gets its own code, so that its sums are in registers."""
    done = builder.append_basic_block()
    switch = builder.switch(count, done)
    for value in range(least, most + 1):
        block = builder.append_basic_block()
        switch.add_case(I64(value), block)
        builder.position_at_end(block)
        yield value
        builder.branch(done)
    builder.position_at_end(done)


def spaced(builder: Any, first: Any, spacing: Any, count: int) -> list[Any]:
    return [builder.gep(first, [builder.mul(spacing, I64(i))]) for i in range(count)]


def _tile(
    builder: Any,
    depth: Any,
    a_rows: list[Any],
    b_panels: list[Any],
    b_stride: Any,
    b_type: Any,
    outputs: list[list[Any]],
    add: Any,
) -> None:
    """Write the instructions that multiply each row by each panel. `outputs[row][panel]` points to the result."""
    targets = {
        (row, panel, vector): as_vector(builder, outputs[row][panel], I64(vector * LANES))
        for row, panel, vector in product(range(len(a_rows)), range(len(b_panels)), range(TILE_VECTORS))
    }
    sums = {key: cgutils.alloca_once_value(builder, VECTOR(0.0)) for key in targets}
    with builder.if_then(add):
        for key, target in targets.items():
            builder.store(builder.load(target, align=4), sums[key])
    add_products(builder, depth, a_rows, b_panels, b_stride, b_type, sums)
    for key, target in targets.items():
        builder.store(builder.load(sums[key]), target, align=4)


def add_products(
    builder: Any,
    depth: Any,
    a_rows: list[Any],
    b_panels: list[Any],
    b_stride: Any,
    b_type: Any,
    sums: dict[tuple[int, int, int], Any],
) -> None:
    """Write a tile's loop over the depth. `sums[row, panel, vector]` is a variable, which LLVM keeps in a register."""
    with cgutils.for_range(builder, depth) as loop:
        b_offset = builder.mul(b_stride, loop.index)
        for panel, b_panel in enumerate(b_panels):
            factors = _load_panel_row(builder, builder.gep(b_panel, [b_offset]), b_type)
            for row, a_row in enumerate(a_rows):
                scalar = splat(builder, builder.load(builder.gep(a_row, [loop.index])))
                for vector, factor in enumerate(factors):
                    slot = sums[row, panel, vector]
                    builder.store(call(builder, "llvm.fma.v16f32", VECTOR, scalar, factor, builder.load(slot)), slot)


def _load_panel_row(builder: Any, b_row: Any, b_type: Any) -> list[Any]:
    """Load PANEL elements as float32 vectors, and prefetch what lies ahead of them."""
    for line in range(0, PANEL * b_type.bitwidth // 8, 64):
        prefetch(builder, b_row, PREFETCH_BYTES + line)
    stored = [builder.load(as_vector(builder, b_row, I64(i * LANES)), align=2) for i in range(TILE_VECTORS)]
    return [widened(builder, vector, b_type) for vector in stored]
