"""The kernel before attention: the heads' norms and RoPE, with the cache write."""

from numpy import float32

from transom.services.kernels.cpu.jit import Array, helper, kernel, share
from transom.services.kernels.cpu.narrow_kv.rows import RowFormat
from transom.services.kernels.cpu.paging import Paging, PagingFields, locate, write_row
from transom.services.kernels.cpu.rows import rms_norm
from transom.services.kernels.cpu.stripes import StripeFields, has_token, keys_before
from transom.services.kernels.cpu.team import UNSPLIT, run_parts
from transom.services.kernels.cpu.threading_intrinsics import this_call


@helper
def rotate_halves(head: Array, rotation: Array) -> None:
    """Apply RoPE in place. Each element of the first half turns with its partner in the second."""
    half = len(head) // 2
    second_half = head[half:]
    sines = rotation[half:]
    for i in range(half):
        first = head[i]
        second = second_half[i]
        head[i] = first * rotation[i] - second * sines[i]
        second_half[i] = second * rotation[i] + first * sines[i]


@kernel
def store(
    part: int,
    team: Array,
    threads: int,
    paging_fields: PagingFields,
    kv_format: RowFormat | None,
    stripe: StripeFields,
    kv_scales: tuple[float, float],
    qkv: Array,
    stored_heads: int,
    projects_values: bool,
    positions: Array,
    sequence_of_token: Array,
    rotation: Array,
    first_rotated: int,
    query_scales: Array,
    query_norm: Array,
    key_norm: Array,
    value_norm: Array,
    epsilon: float,
    scratch: Array,
    queries: Array,
) -> None:
    """Normalize and rotate Q and K, and write Q to `queries` and K and V to the pool.

    `qkv` and `queries` have the axes (token, head, element). `stored_heads` counts those of K and V to write.
    The rotation, the query scales, and each of the norms of Q, K and V may be empty.
    """
    parts = min(threads, len(qkv))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    paging = Paging(*paging_fields)
    _, query_heads, size = queries.shape
    kv_heads, _, _, rows_per_block, _ = paging.first_page.shape
    for token in share(len(qkv), part, parts):
        position = positions[token]
        block, row = divmod(keys_before(stripe, position), rows_per_block)
        is_own = has_token(stripe, position)
        # The next key after another rank's token may be in a block that has no page yet.
        page, layer = locate(paging, sequence_of_token[token], block) if is_own else (paging.first_page, 0)
        for head in range(query_heads + (stored_heads if is_own else 0)):
            is_query = head < query_heads
            is_value = head >= query_heads + kv_heads
            side = 1 if is_value else 0
            source = qkv[token, head - kv_heads if is_value and not projects_values else head]
            result = queries[token, head] if is_query else scratch[part]
            weight = query_norm if is_query else value_norm if is_value else key_norm
            if len(weight):
                rms_norm(source, weight, float32(epsilon), result)
            else:
                for i in range(size):
                    result[i] = source[i]
            if len(rotation) and not is_value:
                rotate_halves(result[first_rotated : first_rotated + rotation.shape[1]], rotation[position])
            if not is_query:
                cached = page[(head - query_heads) % kv_heads, layer, side, row]
                write_row(kv_format, result, kv_scales[side], cached)
            elif len(query_scales):
                scale = query_scales[position]
                for i in range(size):
                    result[i] *= scale
