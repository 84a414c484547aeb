"""What threads need to share a kernel and Numba lacks, written in LLVM IR: atomics, and calls that can be handed on."""

import time
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from transom.services.kernels.cpu.intrinsics import I32, I64, call, data_of
from transom.services.kernels.cpu.jit import intrinsic

# A function that is given the address of a kernel's saved arguments, and a part.
_PART_RUNNER = ir.FunctionType(ir.VoidType(), [I64, I64])
# Numba's functions take pointers for their result and their exception, and then their own arguments, flattened.
_OWN_ARGUMENTS = 2
MOST_ARGUMENT_WORDS = 288


def _word(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(data_of(context, builder, signature.args[0], args[0]), [args[1]])


@intrinsic
def load(_: Any, words: Any, index: Any) -> Any:
    """Read an int64, and see all that its writer had done before."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_word(context, builder, signature, args), "acquire", 8)

    return types.int64(words, types.int64), generate


@intrinsic
def store(_: Any, words: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store_atomic(args[2], _word(context, builder, signature, args), "release", 8)

    return types.void(words, types.int64, types.int64), generate


@intrinsic
def fetch_add(_: Any, words: Any, index: Any, value: Any) -> Any:
    """Add to an int64, and return what it was."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", _word(context, builder, signature, args), args[2], "acq_rel")

    return types.int64(words, types.int64, types.int64), generate


@intrinsic
def yield_core(_: Any) -> Any:
    return types.int32(), lambda context, builder, signature, args: call(builder, "sched_yield", I32)


@intrinsic
def now_ns(_: Any) -> Any:
    """Read the monotonic clock."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        timespec = cgutils.alloca_once(builder, ir.ArrayType(I64, 2))
        call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), timespec)
        seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(timespec))
        return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)

    return types.int64(), generate


@intrinsic
def this_call(_: Any) -> Any:
    """Save the running kernel's arguments on its stack. Returns the two addresses that `call_part` takes, and how many
    words the arguments fill.

    Since a kernel thereby serves as its own threads' entry point, it is compiled only once.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _part, *arguments = builder.function.args[_OWN_ARGUMENTS:]
        saved = cgutils.alloca_once_value(builder, cgutils.pack_struct(builder, arguments))
        runner = _define_part_runner(builder.function, saved.type)
        addresses = [builder.ptrtoint(pointer, I64) for pointer in (runner, saved)]
        words = context.get_abi_sizeof(saved.type.pointee) // 8
        assert words <= MOST_ARGUMENT_WORDS
        return context.make_tuple(builder, signature.return_type, [*addresses, I64(words)])

    return types.UniTuple(types.int64, 3)(), generate


@intrinsic
def word_at(_: Any, address: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(args[0], I64.as_pointer()), [args[1]]))

    return types.int64(types.int64, types.int64), generate


def _define_part_runner(kernel: Any, saved_type: Any) -> Any:
    runner = ir.Function(kernel.module, _PART_RUNNER, f"{kernel.name}.part")
    runner.linkage = "internal"
    builder = ir.IRBuilder(runner.append_basic_block())
    address, part = runner.args
    saved = builder.load(builder.inttoptr(address, saved_type))
    arguments = cgutils.unpack_tuple(builder, saved)
    unused_results = [builder.alloca(pointer.type.pointee) for pointer in kernel.args[:_OWN_ARGUMENTS]]
    builder.call(kernel, [*unused_results, part, *arguments], attrs=("noinline",))
    builder.ret_void()
    return runner


@intrinsic
def call_part(_: Any, function: Any, arguments: Any, part: Any) -> Any:
    """Repeat a call that `this_call` saved, with `part` as its first argument."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.call(builder.inttoptr(args[0], _PART_RUNNER.as_pointer()), args[1:])

    return types.void(types.int64, types.int64, types.int64), generate
