"""The indexer's scores, on tensor cores. Keys are a product's rows, so that the sum over heads stays within a warp.

A launch takes a band of the step's tokens, from `first_token` on. Each has `2 * width` integers of `scratch`, whose
first half gets the ranks of its entries' scores. A token that sees no more than `top_k` entries needs none.
"""

import triton
import triton.language as tl

from transom.services.kernels.triton.decode import owner_of_split
from transom.services.kernels.triton.paging import SLOT_ARGUMENTS, Paging
from transom.services.kernels.triton.sparse.entries import cache_of, entries_seen, find_rows, load_vectors

_MAGNITUDE = tl.constexpr(0x7FFFFFFF)
_BAND_ARGUMENTS = ["first_token", "tokens", "top_k"]


@triton.jit(do_not_specialize=[*SLOT_ARGUMENTS, *_BAND_ARGUMENTS, "shares"])
def score_decodes(
    paging: Paging,
    group_start: tl.tensor,
    pages_per_block: tl.tensor,
    column: tl.tensor,
    layer: tl.tensor,
    scratch: tl.tensor,
    width: tl.tensor,
    indexer: tl.tuple,
    first_token: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    shares: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program keeps one token's queries, and streams a split of its keys. `decode` says how splits are shared out."""
    KEYS: tl.constexpr = TILE.keys
    split = tl.program_id(0)
    positions = paging.positions + first_token
    index, first_split, splits = owner_of_split(split, positions, tokens, shares, top_k, _key_tiles, SHAPE, KEYS, 1)
    if index >= tokens:
        return
    position = tl.load(positions + index)
    seen = entries_seen(position, SHAPE)
    if seen <= top_k:
        return

    token = first_token + index
    queries, weights = _load_heads(indexer, token, SHAPE, TILE.rows)
    cache = cache_of(paging, (group_start, pages_per_block, column, layer), token)
    key_tiles = _key_tiles(position, top_k, SHAPE, KEYS)
    start = key_tiles * (split - first_split) // splits * KEYS
    end = key_tiles * (split - first_split + 1) // splits * KEYS
    ranks = scratch + index * (2 * width)
    for first in tl.range(start, end, KEYS):
        numbers = first + tl.arange(0, KEYS)
        rows, _ = find_rows(cache, numbers, numbers < seen, SHAPE)
        keys, factors = load_vectors(rows, numbers < seen, queries.dtype, SHAPE)
        tl.store(ranks + numbers, _ranks(keys, factors, queries, weights), numbers < seen)


@triton.jit(do_not_specialize=[*SLOT_ARGUMENTS, *_BAND_ARGUMENTS])
def score_chunks(
    paging: Paging,
    group_start: tl.tensor,
    pages_per_block: tl.tensor,
    column: tl.tensor,
    layer: tl.tensor,
    scratch: tl.tensor,
    width: tl.tensor,
    indexer: tl.tuple,
    first_token: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    sequence_of_token: tl.tensor,
    query_starts: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """A program keeps one tile of keys, and streams the queries of `TOKENS` tokens, a sequence at a time."""
    first_entry = tl.program_id(0) * TILE.keys
    numbers = first_entry + tl.arange(0, TILE.keys)
    start = first_token + tl.program_id(1) * TOKENS
    last_end = tl.minimum(start + TOKENS, first_token + tokens)
    while start < last_end:
        sequence = tl.load(sequence_of_token + start)
        end = tl.minimum(tl.load(query_starts + sequence + 1), last_end)
        seen = entries_seen(tl.load(paging.positions + end - 1), SHAPE)
        if seen > tl.maximum(first_entry, top_k):
            cache = cache_of(paging, (group_start, pages_per_block, column, layer), sequence)
            rows, _is_scratch = find_rows(cache, numbers, numbers < seen, SHAPE)
            keys, factors = load_vectors(rows, numbers < seen, indexer[0].dtype.element_ty, SHAPE)
            for token in tl.range(start, end):
                queries, weights = _load_heads(indexer, token, SHAPE, TILE.rows)
                ranks = scratch + (token - first_token) * (2 * width)
                tl.store(ranks + numbers, _ranks(keys, factors, queries, weights), numbers < seen)
        start = end


@triton.jit
def _key_tiles(position: tl.tensor, top_k: tl.tensor, SHAPE: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    seen = entries_seen(position, SHAPE)
    return tl.where(seen > top_k, tl.cdiv(seen, KEYS), 1)


@triton.jit
def _load_heads(indexer: tl.tuple, token: tl.tensor, SHAPE: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """Load a token's queries and their weights. `indexer` points to those of all tokens."""
    queries, weights = indexer
    first_head = tl.cast(token, tl.int64) * SHAPE.query_heads
    heads = tl.arange(0, ROWS)
    dims = tl.arange(0, SHAPE.padded)[None, :]
    is_head = heads < SHAPE.query_heads
    places = queries + first_head * SHAPE.size + (heads[:, None] * SHAPE.size + dims)
    vectors = tl.load(places, is_head[:, None] & (dims < SHAPE.size), 0.0)
    return vectors, tl.load(weights + first_head + heads, is_head, 0.0).to(tl.float32)


@triton.jit
def _ranks(keys: tl.tensor, factors: tl.tensor, queries: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """Score the keys, as integers that have the scores' order. 0 and -0 get the same, and none gets the least int32."""
    products = tl.dot(keys, tl.trans(queries), input_precision="ieee")
    # No factor is negative, so it can wait until after the ReLU.
    scores = tl.sum(tl.maximum(products, 0.0) * weights[None, :], 1) * factors
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & _MAGNITUDE), bits)
