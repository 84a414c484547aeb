"""Launches attention to a window and to entries."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv

from transom.services.kernels.batch import Batch
from transom.services.kernels.sparse import SparseAttention
from transom.services.kernels.triton import decode
from transom.services.kernels.triton.partials import empty_output
from transom.services.kernels.triton.sparse import attention
from transom.services.kernels.triton.sparse.entries import cache_arguments, geometry_of, keep_own_entries
from transom.services.kernels.triton.sparse.tiles import attention_tiles, tokens_in_tile
from transom.services.kernels.triton.tiles import MOST_REGISTERS, Chip, Tiles, decode_splits, launch_options, padded

_MOST_TOKENS_IN_A_TILE = 64
_CHOSEN_AT_ONCE = 1024


class AttentionLaunch:
    """One layer's attention in one step. The `attention` module describes its kernels' arguments."""

    def __init__(
        self,
        chip: Chip,
        layer: SparseAttention[Tensor],
        chosen: Tensor | None,
        batch: Batch[Tensor],
        pools: Sequence[Tensor],
    ) -> None:
        self._chip = chip
        self._layer = layer
        self._batch = batch
        self._has_choice = chosen is not None
        self._sinks = layer.sinks if layer.stripe is None else None  # The merge of the stripes adds them.

        # A cache that the layer lacks is passed as the other one, and is never read.
        caches = [entries for entries in (layer.entries, layer.window and layer.window.entries) if entries]
        entries, window_rows = caches[0], caches[-1]
        self._shape, window_shape = (
            geometry_of(cache, pools, layer.query_heads, layer.value_size).striped(layer.stripe, cache.is_cut)
            for cache in (entries, window_rows)
        )
        assert self._shape.size == window_shape.size, "a window and entries must have one format"
        self._shapes = (self._shape, self._shape if layer.entries else None, window_shape if layer.window else None)

        window = min(layer.window.tokens, window_rows.most_tokens) if layer.window else 0
        all_entries = entries.most_tokens // entries.tokens_per_entry if layer.entries else 0
        most_entries = all_entries if chosen is None else chosen.shape[1]
        self._most_rows = window + most_entries
        paging = (*cache_arguments(entries.slot, batch, pools), *cache_arguments(window_rows.slot, batch, pools))
        self._sources = (*paging, window, most_entries, *self._own_choice(chosen))

    def attend(self, queries: Tensor) -> Tensor:
        out = empty_output(queries, self._layer.query_heads, self._layer.value_size, self._layer.stripe)
        if self._batch.decodes:
            self._decode(queries, out)
        if self._batch.decodes < len(queries):
            self._prefill(queries, out)
        return out

    def _own_choice(self, chosen: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """Return the kernels' `chosen` and `counts`. Masking other ranks' entries instead would save no arithmetic."""
        if chosen is None or not self._shape.is_cut:
            return chosen, None
        tokens, top_k = chosen.shape
        own, counts = torch.empty_like(chosen), chosen.new_empty(tokens)
        keep_own_entries[tokens,](own, counts, chosen, self._shape, top_k, _CHOSEN_AT_ONCE)
        return own, counts

    def _decode(self, queries: Tensor, out: Tensor) -> None:
        layer, decodes = self._layer, self._batch.decodes
        tile = self._tiles(queries, most_tokens=1)
        head_tiles = cdiv(layer.query_heads, tile.rows)
        splits = decode_splits(self._chip, tile, head_tiles, decodes, self._most_rows)
        parts = queries.new_empty(splits.most, layer.query_heads, layer.value_size, dtype=torch.float32)
        log_totals = queries.new_empty(splits.most, layer.query_heads, dtype=torch.float32)
        splits_of = queries.new_empty(decodes, 2, dtype=torch.int32)
        partial = (parts, log_totals, splits_of)
        attention.decode_sparse[splits.most * head_tiles,](
            *self._sources,
            out,
            queries,
            self._sinks,
            float(layer.scale),
            partial,
            decodes,
            splits.shares,
            *self._shapes,
            layer.value_size,
            tile,
            splits.least_tiles,
            **self._options(tile),
        )
        # A token's first split has taken in the sinks.
        values = self._shape._replace(size=layer.value_size, padded=padded(layer.value_size))
        decode.combine[decodes * layer.query_heads,](out, None, partial, values)

    def _prefill(self, queries: Tensor, out: Tensor) -> None:
        layer, batch = self._layer, self._batch
        tile = self._tiles(queries, most_tokens=1 if self._has_choice else _MOST_TOKENS_IN_A_TILE)
        tokens = 1 if self._has_choice else tokens_in_tile(tile, layer.query_heads)
        head_tiles = cdiv(layer.query_heads, tile.rows // tokens)
        sequences = len(batch.query_starts) - 1
        first_tile = batch.decodes // tokens + batch.decodes
        end_tile = len(queries) // tokens + sequences
        attention.prefill_sparse[(end_tile - first_tile) * head_tiles,](
            *self._sources,
            out,
            queries,
            self._sinks,
            float(layer.scale),
            batch.query_starts,
            batch.decodes,
            sequences,
            *self._shapes,
            layer.value_size,
            tile,
            tokens,
            **self._options(tile),
        )

    def _tiles(self, queries: Tensor, most_tokens: int) -> Tiles:
        sharing = most_tokens * self._layer.query_heads
        return attention_tiles(self._chip, self._shape, queries.itemsize, sharing, self._layer.window is not None)

    def _options(self, tile: Tiles) -> dict[str, int]:
        # A row waits for its page's number, and that for the chosen entry's.
        return launch_options(tile, dependent_loads=3 if self._has_choice else 2) | {"maxnreg": MOST_REGISTERS}
