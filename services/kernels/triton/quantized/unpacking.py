"""Loads packed codes, and turns them into floats in registers.

An H100 can issue about six instructions for each 4-bit weight that its memory delivers, and converts integers to floats
at an eighth of that rate. So nothing here converts a code. Its bits are put into those of a 16-bit float.

Triton unpacks in the registers from which the tensor cores read only if all that leads there is a load, a literal, a
view or elementwise. Anything else, even `tl.arange`, sends the floats through shared memory. A test looks for that.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from transom.services.kernels.triton.quantized.packing import BLOCK_ROWS, Packed

_BLOCK_ROWS = tl.constexpr(BLOCK_ROWS)
_BLOCK_WORDS = tl.constexpr(4 * BLOCK_ROWS)
_BOTH_HALVES = tl.constexpr(0x00010001)
_FLOAT16_BASE = tl.constexpr(1024.0)
_FLOAT16_BASE_BITS = tl.constexpr(0x6400)
_BFLOAT16_UNIT = tl.constexpr(2.0**-6)  # its least subnormal times its largest power of two


class Coding(NamedTuple):
    """What a kernel is compiled for, of a `WeightFormat`."""

    element: str
    bits: int
    scale_type: str
    group: int
    """A whole row counts as one very large group."""
    run: int
    """The most columns of a tile that are sure to share a scale."""


@triton.jit
def load_tile(
    packed: Packed,
    matrix: tl.tensor,
    first_row: tl.tensor,
    step: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Return the codes of a step's columns: bytes, or with 4 bits words. Rows past the end repeat the last ones."""
    if BITS == 8:
        rows = tl.minimum(first_row + tl.arange(0, ROWS), packed.padded_rows - 1)
        codes = load_rows(packed, matrix, rows, step, DEPTH, BITS)
    else:
        # Shared memory gets the blocks as they are, so the threads of a warp read different banks of it.
        SPANS: tl.constexpr = DEPTH // 32
        BLOCKS: tl.constexpr = ROWS // _BLOCK_ROWS
        rows = tl.minimum(first_row + tl.arange(0, BLOCKS) * _BLOCK_ROWS, packed.padded_rows - _BLOCK_ROWS)
        first_blocks = (matrix * packed.padded_rows + rows[:, None]) // _BLOCK_ROWS * packed.spans
        places = step * SPANS * _BLOCK_WORDS + tl.arange(0, SPANS * _BLOCK_WORDS)[None, :]
        words = tl.load(packed.codes + first_blocks * _BLOCK_WORDS + places, places < packed.spans * _BLOCK_WORDS, 0)
        words = tl.permute(tl.reshape(words, (BLOCKS, SPANS, _BLOCK_ROWS, 4)), (0, 2, 1, 3))
        codes = tl.reshape(words, (ROWS, 4 * SPANS))
    return codes


@triton.jit
def load_rows(
    packed: Packed, matrix: tl.tensor, rows: tl.tensor, step: tl.tensor, DEPTH: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """The same for any rows."""
    rows = matrix * packed.padded_rows + rows[:, None]
    if BITS == 8:
        places = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        codes = tl.load(packed.codes + rows * (16 * packed.spans) + places, places < 16 * packed.spans, 0)
    else:
        words = step * (DEPTH // 8) + tl.arange(0, DEPTH // 8)[None, :]
        blocks = rows // _BLOCK_ROWS * packed.spans + words // 4
        places = blocks * _BLOCK_WORDS + rows % _BLOCK_ROWS * 4 + words % 4
        codes = tl.load(packed.codes + places, words < 4 * packed.spans, 0)
    return codes


@triton.jit
def unpack(
    codes: tl.tensor,
    packed: Packed,
    matrix: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    CODING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Return the weights for loaded codes, with their groups' scales but not their rows'. Any padding is finite."""
    # bfloat16 has too few bits for an 8-bit integer.
    EXACT: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() and CODING.element != "int8" else tl.float16
    if CODING.element == "int8":
        values = _integers(codes.to(tl.uint16), 0, EXACT)
    elif CODING.element == "fp8":
        values = _e4m3_values(codes, EXACT)
    else:
        values = _spread(codes, CODING, EXACT)

    DEPTH: tl.constexpr = values.shape[1]
    IS_INTEGER: tl.constexpr = CODING.element == "int4" or CODING.element == "int8"
    UNIT: tl.constexpr = _BFLOAT16_UNIT if IS_INTEGER and EXACT.is_bf16() else 1.0
    if packed.zeros is not None:
        zeros = _load_by_group(packed.zeros, packed, matrix, rows, step, DEPTH, CODING)
        values -= _by_column(_integers(zeros.to(tl.uint16), 0, EXACT), DEPTH)
    elif IS_INTEGER:
        values -= (1 << CODING.bits - 1) * UNIT + (_FLOAT16_BASE if EXACT.is_fp16() else 0.0)
    if packed.scales is None:
        values *= 1 / UNIT
    else:
        stored = _load_by_group(packed.scales, packed, matrix, rows, step, DEPTH, CODING)
        values = _scaled(values, scale_values(stored, CODING, DTYPE), UNIT, DTYPE)
    if values.dtype != DTYPE:
        values = values.to(tl.float32).to(DTYPE)
    return values


@triton.jit
def _load_by_group(
    table: tl.tensor,
    packed: Packed,
    matrix: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    DEPTH: tl.constexpr,
    CODING: tl.constexpr,
) -> tl.tensor:
    """Return the scales or the zeros of a step, as (rows, runs)."""
    RUNS: tl.constexpr = DEPTH // CODING.run
    # Triton fetches ahead only what has 4 bytes for each thread, and a row has two threads. The rest is masked.
    SPACING: tl.constexpr = max(1, 64 // (RUNS * table.dtype.element_ty.primitive_bitwidth))
    slots = tl.arange(0, RUNS * SPACING)[None, :]
    groups = (step * DEPTH + slots // SPACING * CODING.run) // CODING.group
    inside = (rows < packed.padded_rows)[:, None] & (groups < packed.groups) & (slots % SPACING == 0)
    start = table + matrix * packed.groups * packed.padded_rows
    loaded = tl.load(start + (groups * packed.padded_rows + rows[:, None]), inside, 0)
    for _ in tl.static_range(3):
        if loaded.shape[1] > RUNS:
            loaded = tl.split(tl.reshape(loaded, (loaded.shape[0], loaded.shape[1] // 2, 2)))[0]
    return loaded


@triton.jit
def scale_values(stored: tl.tensor, CODING: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Return stored scales in a type that holds them."""
    if CODING.scale_type == "e8m0":
        # The smallest, 2^-127, becomes zero.
        scales = (stored.to(tl.uint16) << 7).to(tl.bfloat16, bitcast=True)
    elif CODING.scale_type == "e4m3":
        scales = _e4m3_values(stored, tl.bfloat16 if DTYPE.is_bf16() else tl.float16)
    else:
        scales = stored
    return scales


@triton.jit
def _e4m3_values(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Decode to a 16-bit type. sm_80 has no instruction for it.

    The exponent's bits stay as they are. Under the wider type's bias that is too small by a power of two, which holds
    for subnormals too.
    """
    SHIFT: tl.constexpr = DTYPE.fp_mantissa_width - 3
    # Widening copies the sign to all higher bits, and the mask keeps the highest.
    bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << SHIFT & (0x7F << SHIFT) - 0x8000
    return bits.to(DTYPE, bitcast=True) * 2.0 ** (DTYPE.exponent_bias - 7)


@triton.jit
def _spread(words: tl.tensor, CODING: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Give each 4-bit code 16 bits, in the order of the columns."""
    even = tl.join(_pair(words, 0, CODING, DTYPE), _pair(words >> 8, 0, CODING, DTYPE))
    odd = tl.join(_pair(words, 4, CODING, DTYPE), _pair(words >> 8, 4, CODING, DTYPE))
    values = tl.reshape(tl.join(even, odd), (words.shape[0], words.shape[1] // 4, 4, 2, 4))
    return tl.reshape(tl.permute(values, (0, 1, 4, 2, 3)), (words.shape[0], words.shape[1] * 8))


@triton.jit
def _pair(words: tl.tensor, PLACE: tl.constexpr, CODING: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the codes that are `PLACE` bits into both halves of each word, on a new last axis."""
    codes = words.to(tl.uint32, bitcast=True) & (15 * _BOTH_HALVES << PLACE)
    if CODING.element == "int4" and DTYPE.is_bf16():
        values = _integers(_halves(codes), PLACE, DTYPE)
    elif CODING.element == "int4":
        values = _halves(codes >> PLACE | _FLOAT16_BASE_BITS * _BOTH_HALVES).to(DTYPE, bitcast=True)
    else:
        # As for e4m3. One copy of the code has its magnitude in place, and another its sign.
        MAGNITUDE: tl.constexpr = DTYPE.fp_mantissa_width - 1
        if DTYPE.is_bf16():
            copies = codes * ((1 << MAGNITUDE - PLACE) + (1 << 12 - PLACE))
        else:
            # Here the copies overlap, so a sum would carry.
            copies = codes << MAGNITUDE - PLACE | codes << 12 - PLACE
        bits = copies & (0x8000 | 7 << MAGNITUDE) * _BOTH_HALVES
        values = _halves(bits).to(DTYPE, bitcast=True) * 2.0 ** (DTYPE.exponent_bias - 1)
    return values


@triton.jit
def _halves(words: tl.tensor) -> tl.tensor:
    return tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))


@triton.jit
def _integers(bits: tl.tensor, PLACE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Turn integers below 256, which only for bfloat16 may be shifted up by `PLACE`, into floats.

    In float16 an integer becomes the low bits of 1024, whose last place is 1. In bfloat16 it is read as a subnormal and
    enlarged to a multiple of `_BFLOAT16_UNIT`, which costs nothing once it is fused with subtracting the zero point.
    """
    if DTYPE.is_fp16():
        values = (bits | _FLOAT16_BASE_BITS).to(DTYPE, bitcast=True)
    else:
        values = bits.to(DTYPE, bitcast=True) * 2.0 ** (127 - PLACE)
    return values


@triton.jit
def _scaled(values: tl.tensor, scales: tl.tensor, UNIT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Multiply (rows, columns) by (rows, runs). It is twice as fast in 16 bits, where that loses nothing."""
    DEPTH: tl.constexpr = values.shape[1]
    if values.dtype == DTYPE and scales.dtype == DTYPE:
        scaled = values * _by_column(scales * (1 / UNIT), DEPTH)
    elif values.dtype == tl.bfloat16:
        # A float16 is the sum of two bfloat16s. A short value times the smaller is exact, so this rounds only once.
        whole = scales.to(tl.float32) * (1 / UNIT)
        high = _cut_to_bfloat16(whole)
        low = (whole - high.to(tl.float32)).to(DTYPE)
        scaled = tl.fma(_by_column(high, DEPTH), values, values * _by_column(low, DEPTH))
    else:
        scaled = values.to(tl.float32) * _by_column(scales.to(tl.float32), DEPTH)
    return scaled


@triton.jit
def _cut_to_bfloat16(values: tl.tensor) -> tl.tensor:
    return (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _by_column(by_run: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = by_run.shape[0]
    RUNS: tl.constexpr = by_run.shape[1]
    return tl.reshape(tl.broadcast_to(by_run[:, :, None], (ROWS, RUNS, DEPTH // RUNS)), (ROWS, DEPTH))
