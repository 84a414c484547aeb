"""The few operations that need explicit vectors, written in LLVM IR.

A vector always has 16 lanes, and LLVM splits it to fit the processor, so sums have one order on all.
Numba has no 16-bit floats: uint16 arrays hold bfloat16, and int16 arrays hold float16.

An `@intrinsic` runs while Numba compiles. It is given its arguments' types, and returns its signature and a function
that writes its instructions.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from transom.services.kernels.cpu.jit import intrinsic

LANES = 16
# As many sums as the vector registers hold: 32 of 16 lanes with AVX-512, a quarter of that otherwise.
TILE_ROWS, TILE_VECTORS = (8, 2) if binding.get_host_cpu_features().get("avx512f") else (6, 1)
PANEL = TILE_VECTORS * LANES
PREFETCH_BYTES = 4096

F32 = ir.FloatType()
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
VECTOR = ir.VectorType(F32, LANES)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def _splat(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return _shuffle(builder, vector, vector, [0] * LANES)


def _as_vector(builder: Any, pointer: Any, offset: Any) -> Any:
    """Point to the vector that starts `offset` elements after `pointer`."""
    vector_type = ir.VectorType(pointer.type.pointee, LANES)
    return builder.bitcast(builder.gep(pointer, [offset]), vector_type.as_pointer())


def _widen(builder: Any, value: Any, dtype: Any) -> Any:
    def like(scalar: Any) -> Any:
        return ir.VectorType(scalar, LANES) if isinstance(value.type, ir.VectorType) else scalar

    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(value, like(I32)), like(I32)(16)), like(F32))
    if dtype == types.int16:
        return builder.fpext(builder.bitcast(value, like(ir.HalfType())), like(F32))
    return value


def _data(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    return context.make_array(array_type)(context, builder, array).data


@intrinsic
def widen(_: Any, value: Any) -> Any:
    """Convert a stored element to float32."""
    return types.float32(value), lambda context, builder, signature, args: _widen(builder, args[0], value)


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
    return signature, lambda context, builder, _, args: _call(builder, "llvm.fma.f32", F32, *args)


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
            vector = builder.load(_as_vector(builder, values.data, start), align=4)
            builder.store(combine(builder, builder.load(slot), vector), slot)
        lanes = builder.load(slot)
        for half in (8, 4, 2, 1):
            lanes = combine(builder, lanes, _shuffle(builder, lanes, lanes, [i ^ half for i in range(LANES)]))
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
        read = _data(context, builder, source, args[0])
        write = _data(context, builder, target, args[2])
        rows = [builder.load(_as_vector(builder, read, builder.mul(args[1], I64(i))), align=4) for i in range(LANES)]
        half = LANES // 2
        for _ in range(4):  # Each round of interleaving moves one bit of the row index into the column index.
            rows = [
                _shuffle(builder, rows[i], rows[i + half], [start + j // 2 + j % 2 * LANES for j in range(LANES)])
                for i in range(half)
                for start in (0, half)
            ]
        for i, row in enumerate(rows):
            builder.store(row, _as_vector(builder, write, I64(i * PANEL)), align=4)

    return types.void(source, types.int64, target), generate


@intrinsic
def multiply_tile(
    _: Any, rows: Any, depth: Any, a: Any, a_stride: Any, b: Any, b_stride: Any, c: Any, c_stride: Any, add: Any
) -> Any:
    """c[:rows, :PANEL] = a[:rows, :depth] @ b[:depth, :PANEL], on top of c if `add`. The arrays are flat.

    Each sum runs through the depth in order, so a row's result does not depend on the other rows.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows, depth, a_array, a_stride, b_array, b_stride, c_array, c_stride, add = args
        pointers = [_data(context, builder, *pair) for pair in ((a, a_array), (b, b_array), (c, c_array))]
        done = builder.append_basic_block()
        switch = builder.switch(rows, done)
        # Each number of rows gets its own code, so that all of its sums are in registers.
        for count in range(1, TILE_ROWS + 1):
            block = builder.append_basic_block()
            switch.add_case(I64(count), block)
            builder.position_at_end(block)
            _tile(builder, count, depth, pointers, (a_stride, b_stride, c_stride), b.dtype, add)
            builder.branch(done)
        builder.position_at_end(done)

    size = types.int64
    return types.void(size, size, a, size, b, size, c, size, types.boolean), generate


def _tile(builder: Any, rows: int, depth: Any, pointers: Any, strides: Any, b_type: Any, add: Any) -> None:
    """Write the instructions of `multiply_tile` for a number of rows that is known when compiling."""
    a, b, c = pointers
    a_stride, b_stride, c_stride = strides
    sums = {}
    outputs = {}
    for row in range(rows):
        c_row = builder.gep(c, [builder.mul(c_stride, I64(row))])
        for vector in range(TILE_VECTORS):
            outputs[row, vector] = _as_vector(builder, c_row, I64(vector * LANES))
            sums[row, vector] = cgutils.alloca_once_value(builder, VECTOR(0.0))
    with builder.if_then(add):
        for key, output in outputs.items():
            builder.store(builder.load(output, align=4), sums[key])
    a_rows = [builder.gep(a, [builder.mul(a_stride, I64(row))]) for row in range(rows)]
    with cgutils.for_range(builder, depth) as loop:
        b_row = builder.gep(b, [builder.mul(b_stride, loop.index)])
        for line in range(0, PANEL * b_type.bitwidth // 8, 64):
            ahead = builder.gep(builder.bitcast(b_row, cgutils.voidptr_t), [I64(PREFETCH_BYTES + line)])
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(3), I32(1))
        stored = [builder.load(_as_vector(builder, b_row, I64(i * LANES)), align=2) for i in range(TILE_VECTORS)]
        factors = [_widen(builder, vector, b_type) for vector in stored]
        for row in range(rows):
            scalar = _splat(builder, builder.load(builder.gep(a_rows[row], [loop.index])))
            for vector, factor in enumerate(factors):
                slot = sums[row, vector]
                builder.store(_call(builder, "llvm.fma.v16f32", VECTOR, scalar, factor, builder.load(slot)), slot)
    for key, output in outputs.items():
        builder.store(builder.load(sums[key]), output, align=4)
