"""Reads and writes rows of 8-bit KV inside kernels. `quantization.kv_format` describes a row.

Attention multiplies by the codes themselves, which every float type holds exactly. The rows' scales are applied to the
scores and to the weights, of which there are far fewer than elements.
"""

import triton
import triton.language as tl

from transom.services.kernels.quantization import kv_format
from transom.services.kernels.triton import e4m3

_SCALE_BYTES = tl.constexpr(kv_format.KV_SCALE_BYTES)
_LARGEST_E4M3 = tl.constexpr(kv_format.LARGEST_CODE["fp8"])
_LARGEST_INT8 = tl.constexpr(kv_format.LARGEST_CODE["int8"])
_LEAST_PEAK = tl.constexpr(kv_format.LEAST_PEAK)
_MOST_PEAK = tl.constexpr(kv_format.MOST_PEAK)
_PEAK_CODES = tl.constexpr(kv_format.E4M3_PEAK_CODES)
_LEAST_GAIN = tl.constexpr(kv_format.LEAST_GAIN)
_E4M3_STEP = tl.constexpr(1 << kv_format.E4M3_DROPPED_BITS)  # in the bits of a float32
_EXPONENT = tl.constexpr(0x7F800000)
_NAN = tl.constexpr(0x7FC00000)
# Adding this rounds to a whole number, and leaves it in the low bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def load_codes(
    rows: tl.tensor, DTYPE: tl.constexpr, SHAPE: tl.constexpr, IS_LAST_USE: tl.constexpr = False
) -> tl.tuple:
    """Return the rows' codes as finite floats, and for each row the factor that makes them its values."""
    EVICTION: tl.constexpr = "evict_first" if IS_LAST_USE else ""
    dims = tl.arange(0, SHAPE.padded)[None, :]
    codes = tl.load(rows[:, None] + dims, dims < SHAPE.size, 0, eviction_policy=EVICTION).to(tl.int8, bitcast=True)
    scales = tl.load((rows + (SHAPE.row_items - _SCALE_BYTES)).to(tl.pointer_type(tl.float32)))
    # An e4m3 code's exponent and mantissa are moved to the same places in a wider float, whose bias is larger.
    # Extending to 16 bits has left copies of the sign in the exponent's top bits, which the mask clears.
    if SHAPE.element == "fp8" and DTYPE.is_bf16():
        values = ((codes.to(tl.int16) << 4) & ~0x7800).to(tl.bfloat16, bitcast=True) * 2.0**120
    elif SHAPE.element == "fp8":
        values = ((codes.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True).to(DTYPE)
        scales *= 2.0**8
    elif DTYPE.is_fp16():
        # The last bit of 8.0 is worth 1/128. That spares a slow conversion, and keeps the factors from underflowing.
        values = ((codes.to(tl.int16) & 0xFF) ^ 0x4880).to(tl.float16, bitcast=True) - 9.0
        scales *= 2.0**7
    else:
        values = codes.to(DTYPE)
    return values, scales


@triton.jit
def tails_of(rows: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Point to the tails of MLA's rows, in a pool of either width."""
    tails = rows + SHAPE.tail_offset
    return tails if SHAPE.element is None else tails.to(tl.pointer_type(tl.bfloat16))


@triton.jit
def to_bfloat16(values: tl.tensor) -> tl.tensor:
    """Round float32 to the nearest. Triton's interpreter would cut the bits off."""
    bits = _bits(values)
    rounded = tl.where(values == values, bits + 0x7FFF + ((bits >> 16) & 1), _NAN)
    return (rounded >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def store_codes(
    rows: tl.tensor,
    is_row: tl.tensor,
    parts: tl.tuple,
    places: tl.tuple,
    static_scales: tl.tensor,
    SHAPE: tl.constexpr,
    CODES: tl.constexpr,
) -> None:
    """Write the codes and the scale of each row. `rows`, `is_row` and `static_scales`, which may be None, are columns.

    `parts` are float32 tiles, padded with zeros, that between them have a row's `CODES` elements. `places` has for
    each part where its columns are in the row, and which of them are not padding.
    """
    PARTS: tl.constexpr = len(parts)
    ELEMENT: tl.constexpr = SHAPE.element  # Triton 3.6 cannot pass on a string straight from a tuple
    # As integers, magnitudes keep their order, and NaN is above them all.
    peak_bits = _bits(tl.abs(parts[0]))
    for part in tl.static_range(1, PARTS):
        peak_bits = _larger(peak_bits, _bits(tl.abs(parts[part])))
    peak_bits = tl.max(peak_bits, 1, keep_dims=True)
    is_finite = peak_bits < _EXPONENT
    scales = _own_scales(parts, _from_bits(peak_bits), ELEMENT) if static_scales is None else static_scales

    for part in tl.static_range(PARTS):
        codes = _to_codes(tl.where(is_finite, tl.div_rn(parts[part], scales), 0.0), ELEMENT)
        tl.store(rows + places[part][0], codes, is_row & places[part][1])
    if SHAPE.tail_offset > CODES:
        padding = CODES + tl.arange(0, 4)[None, :]
        tl.store(rows + padding, 0, is_row & (padding < SHAPE.tail_offset))
    scale_words = (rows + (SHAPE.row_items - _SCALE_BYTES)).to(tl.pointer_type(tl.int32))
    tl.store(scale_words, tl.where(is_finite, _bits(scales), _NAN), is_row)


@triton.jit
def _own_scales(parts: tl.tuple, peaks: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    peaks = tl.minimum(tl.maximum(peaks, _LEAST_PEAK), _MOST_PEAK)
    best_codes = tl.full(peaks.shape, _LARGEST_E4M3 if ELEMENT == "fp8" else _LARGEST_INT8, tl.float32)
    if ELEMENT == "fp8":
        least_errors = tl.full(peaks.shape, float("inf"), tl.float32)
        for index in tl.static_range(len(_PEAK_CODES.value)):
            codes = tl.full(peaks.shape, _PEAK_CODES.value[index], tl.float32)
            errors = tl.div_rn(_worst_e4m3_error(parts, tl.div_rn(codes, peaks)), codes)
            is_better = errors + _LEAST_GAIN < least_errors
            best_codes = tl.where(is_better, codes, best_codes)
            least_errors = tl.where(is_better, errors, least_errors)
    return tl.div_rn(peaks, best_codes)


@triton.jit
def _worst_e4m3_error(parts: tl.tuple, factors: tl.tensor) -> tl.tensor:
    """Find how far rounding to three bits of mantissa moves each row at most, once it is multiplied by its factor."""
    errors = tl.zeros(parts[0].shape, tl.float32)
    for part in tl.static_range(len(parts)):
        scaled = parts[part] * factors
        rounded = _from_bits((_bits(scaled) + _E4M3_STEP // 2) & -_E4M3_STEP)
        errors = _larger(errors, tl.abs(scaled - rounded))
    return tl.max(errors, 1, keep_dims=True)


@triton.jit
def _larger(so_far: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Take a tile into a running maximum of each row. Only one of another width needs a reduction."""
    if tile.shape[1] != so_far.shape[1]:
        tile = tl.max(tile, 1, keep_dims=True)
    return tl.maximum(so_far, tile)


@triton.jit
def _to_codes(scaled: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Round to the nearest code, with ties to the even one, and saturate."""
    if ELEMENT == "fp8":
        codes = e4m3.to_codes(scaled)
    else:
        codes = _bits(tl.minimum(tl.maximum(scaled, -_LARGEST_INT8), _LARGEST_INT8) + _ROUNDER)
    return codes.to(tl.uint8)


@triton.jit
def _bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)
