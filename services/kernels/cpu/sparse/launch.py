"""Launches the kernels. Numba compiles each at its first launch, so other models never wait for them."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from transom.services.kernels.batch import Batch
from transom.services.kernels.cpu import stripes
from transom.services.kernels.cpu.attention import keys_to_hold
from transom.services.kernels.cpu.intrinsics import LANES, PANEL
from transom.services.kernels.cpu.jit import Array
from transom.services.kernels.cpu.narrow_kv.rows import row_format
from transom.services.kernels.cpu.paging import paging_for
from transom.services.kernels.cpu.sparse import attention, compressor, indexer, rope
from transom.services.kernels.cpu.sparse.entries import CacheFields
from transom.services.kernels.cpu.team import Team
from transom.services.kernels.sparse import Compressor, Entries, SparseAttention

TOKENS_SCORED_AT_ONCE = 32
"""The indexer holds scores for this many tokens, however long the chunk: 128 MiB for a million entries."""
_NO_VECTOR = np.empty(0, np.float32)
_ALL_ENTRIES = (0, 1)


class CpuSparse:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._scratch_by_shapes: dict[tuple[tuple[int, ...], ...], tuple[Array, ...]] = {}
        self._scores = np.empty(0, np.int32)

    def rotate(self, x: Array, head_size: int, rotation: Array, batch: Batch[Array]) -> None:
        self._team.launch(rope.rotate, x.reshape(len(x), -1, head_size), rotation, batch.positions)

    def unrotate(self, x: Array, head_size: int, rotation: Array, batch: Batch[Array]) -> None:
        scratch = self._scratch(rotation.shape[1:])
        self._team.launch(rope.unrotate, x.reshape(len(x), -1, head_size), rotation, batch.positions, *scratch)

    def compress(self, series: Array, layer: Compressor[Array], batch: Batch[Array], pools: Sequence[Array]) -> None:
        size = layer.entries.size
        self._team.launch(
            compressor.compress,
            _cache(layer.entries, batch, pools),
            paging_for(layer.buffers[0], batch, pools[layer.buffers[0].group]),
            np.array([(slot.column, slot.layer) for slot in layer.buffers]),
            series.reshape(len(series), -1, size),
            batch.positions,
            batch.sequence_of_token,
            batch.query_starts,
            batch.draft_depths,
            layer.position_bias.reshape(layer.entries.tokens_per_entry, -1, size),
            layer.norm_weight,
            float(layer.norm_epsilon),
            layer.rotation,
            *self._scratch((compressor.SCRATCH_ROWS, size)),
        )

    def select(
        self, queries: Array, weights: Array, keys: Entries, top_k: int, batch: Batch[Array], pools: Sequence[Array]
    ) -> Array:
        tokens, heads = weights.shape
        cache = _cache(keys, batch, pools)
        by_head = queries.reshape(tokens, heads, keys.size)
        width = _padded(keys.size)
        scratch = self._scratch((PANEL, width), (width, PANEL))
        # A replay uses these scores again, for contexts of up to `keys_to_hold`.
        most_entries = keys_to_hold(batch.positions) // keys.tokens_per_entry
        scores = self._scores_for(min(tokens, TOKENS_SCORED_AT_ONCE), _padded(most_entries))
        chosen = np.empty((tokens, top_k), np.int32)
        for first in range(0, tokens, TOKENS_SCORED_AT_ONCE):
            some = slice(first, first + TOKENS_SCORED_AT_ONCE)
            positions = batch.positions[some]
            inputs = (by_head[some], weights[some], positions, batch.sequence_of_token[some])
            self._team.launch(indexer.score, cache, *inputs, top_k, *scratch, scores)
            self._team.launch(indexer.choose, scores, positions, keys.tokens_per_entry, chosen[some])
        return chosen

    def attend(
        self,
        queries: Array,
        layer: SparseAttention[Array],
        chosen: Array | None,
        batch: Batch[Array],
        pools: Sequence[Array],
    ) -> Array:
        tokens = len(queries)
        # A missing cache is stood in for by the other, since for None Numba would compile the kernel again.
        caches = [each for each in (layer.entries, layer.window and layer.window.entries) if each is not None]
        entries, window = caches[0], caches[-1]
        width = _padded(entries.size)
        keys, heads = attention.KEYS_AT_ONCE, attention.TASK_HEADS
        is_partial = layer.stripe is not None
        stripe = stripes.stripe_fields(layer.stripe)
        entry_share = stripe[:2]
        if entries.is_cut and chosen is not None:
            chosen = self._own_choice(chosen, stripe)
            entry_share = _ALL_ENTRIES
        out = np.empty((tokens, layer.query_heads, layer.value_size + is_partial), np.float32)
        self._team.launch(
            attention.attend,
            _cache(entries, batch, pools),
            layer.entries is not None,
            np.empty((tokens, 0), np.int32) if chosen is None else chosen,
            _cache(window, batch, pools),
            0 if layer.window is None else layer.window.tokens,
            stripe,
            entry_share,
            queries.reshape(tokens, layer.query_heads, entries.size),
            batch.positions,
            batch.sequence_of_token,
            float(layer.scale),
            _NO_VECTOR if layer.sinks is None or is_partial else layer.sinks,
            self._scratch((keys, width), (width, PANEL), (heads, keys), (heads, width), (heads,), (heads,)),
            out,
        )
        return out if is_partial else out.reshape(tokens, -1)

    def _own_choice(self, chosen: Array, stripe: stripes.StripeFields) -> Array:
        own = np.empty_like(chosen)
        self._team.launch(stripes.keep_own, stripe, chosen, own)
        return own

    def _scratch(self, *shapes: tuple[int, ...]) -> tuple[Array, ...]:
        """Return float32 arrays of these shapes, each with a first axis more, for the threads."""
        if shapes not in self._scratch_by_shapes:
            # Unlike NumPy, torch aligns to cache lines.
            arrays = (torch.zeros(self._team.most_threads, *shape).numpy() for shape in shapes)
            self._scratch_by_shapes[shapes] = tuple(arrays)
        return self._scratch_by_shapes[shapes]

    def _scores_for(self, tokens: int, entries: int) -> Array:
        if tokens * entries > len(self._scores):
            self._scores = np.empty(tokens * entries, np.int32)
        return self._scores[: tokens * entries].reshape(tokens, entries)


def _cache(entries: Entries, batch: Batch[Array], pools: Sequence[Array]) -> CacheFields:
    """To the kernels, a cache that is cut is one of shorter blocks."""
    pool = pools[entries.slot.group]
    tokens_per_block = pool.shape[4] if entries.is_cut else entries.tokens_per_block
    kv_format = None if entries.kv_format is None else row_format(entries.kv_format)
    return paging_for(entries.slot, batch, pool), kv_format, entries.tokens_per_entry, tokens_per_block


def _padded(size: int) -> int:
    """Round up to whole panels, and add spare lanes, which keep rows out of one cache set."""
    return math.ceil(size / PANEL) * PANEL + LANES
