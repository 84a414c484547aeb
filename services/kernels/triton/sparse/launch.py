"""Launches the sparse kernels. Nothing here reads device memory, so a step can be captured in a graph."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from transom.services.kernels.batch import Batch
from transom.services.kernels.sparse import Compressor, Entries, SparseAttention
from transom.services.kernels.triton import tiles
from transom.services.kernels.triton.rotation import rotate_heads
from transom.services.kernels.triton.sparse import compressor, scores, top_k
from transom.services.kernels.triton.sparse.attention_launch import AttentionLaunch
from transom.services.kernels.triton.sparse.entries import cache_arguments, geometry_of
from transom.services.kernels.triton.sparse.tiles import score_tiles
from transom.services.kernels.triton.tiles import MOST_REGISTERS, Chip, launch_options

SCRATCH_BYTES = 256 << 20
_MOST_BUFFERS = 4
_POOLED_IN_A_WARP = 1024  # elements of a compressor's tile
_MOST_POOLED_TOKENS = 16
_SCORED_TOKENS = 64
_LANES = 4096  # of the top-k. More would spill registers.
_TOP_K_WARPS = 8


class _Band(NamedTuple):
    """Tokens whose scores are in the scratch together, and the entries that each has room for."""

    first_token: int
    tokens: int
    width: int


class TritonSparse:
    def __init__(self, device: torch.device, chip: Chip) -> None:
        self._device = device
        self._chip = chip

    @cached_property
    def _scratch(self) -> Tensor:
        """For the indexer's scores. Its size is fixed, so a worker that profiles short contexts counts all of it."""
        return torch.empty(SCRATCH_BYTES // 4, dtype=torch.int32, device=self._device)

    def rotate(self, x: Tensor, head_size: int, angles: Tensor, batch: Batch[Tensor]) -> None:
        rotate_heads(x.view(len(x), -1, head_size), angles, batch.positions)

    def unrotate(self, x: Tensor, head_size: int, angles: Tensor, batch: Batch[Tensor]) -> None:
        rotate_heads(x.view(len(x), -1, head_size), angles, batch.positions, undo=True)

    def compress(
        self, series: Tensor, layer: Compressor[Tensor], batch: Batch[Tensor], pools: Sequence[Tensor]
    ) -> None:
        entries = layer.entries
        rate = entries.tokens_per_entry
        buffer = geometry_of(entries._replace(slot=layer.buffers[0], tokens_per_entry=1, kv_format=None), pools)
        places = [slot.column * buffer.layers + slot.layer for slot in layer.buffers]
        tokens_at_once = min(next_power_of_2(rate), _MOST_POOLED_TOKENS)
        compressor.compress[len(series),](
            *cache_arguments(entries.slot, batch, pools),
            *cache_arguments(layer.buffers[0], batch, pools)[:3],
            *places,
            *[0] * (_MOST_BUFFERS - len(places)),
            series,
            layer.position_bias,
            layer.norm_weight,
            float(layer.norm_epsilon),
            layer.rotation,
            batch.sequence_of_token,
            batch.query_starts,
            batch.draft_depths,
            geometry_of(entries, pools),
            buffer,
            compressor.Pooling(rate, len(places) // 2, layer.rotation.shape[1] // 2, tokens_at_once),
            num_warps=cdiv(tokens_at_once * buffer.padded, _POOLED_IN_A_WARP),
        )

    def select(
        self, queries: Tensor, weights: Tensor, keys: Entries, count: int, batch: Batch[Tensor], pools: Sequence[Tensor]
    ) -> Tensor:
        shape = geometry_of(keys, pools, heads=weights.shape[1])
        assert not shape.tail, "an indexer's 8-bit keys have no wide tail"
        chosen = queries.new_empty(len(queries), count, dtype=torch.int32)
        cache = cache_arguments(keys.slot, batch, pools)
        for band in self._bands(keys, batch):
            is_decode = band.first_token < batch.decodes
            tile = score_tiles(self._chip, shape, queries.itemsize, is_decode)
            scoring = (*cache, self._scratch, band.width, (queries, weights), band.first_token, band.tokens, count)
            if is_decode:
                splits = tiles.decode_splits(self._chip, tile, 1, band.tokens, window=None)
                scores.score_decodes[splits.most,](*scoring, splits.shares, shape, tile, **launch_options(tile))
            else:
                scores.score_chunks[cdiv(band.width, tile.keys), cdiv(band.tokens, _SCORED_TOKENS)](
                    *scoring,
                    batch.sequence_of_token,
                    batch.query_starts,
                    shape,
                    tile,
                    _SCORED_TOKENS,
                    **launch_options(tile, dependent_loads=1),
                )
            top_k.choose_entries[band.tokens,](
                chosen,
                self._scratch,
                band.width,
                batch.positions,
                band.first_token,
                keys.tokens_per_entry,
                count,
                _LANES,
                num_warps=_TOP_K_WARPS,
                maxnreg=MOST_REGISTERS,
            )
        return chosen

    def attend(
        self,
        queries: Tensor,
        layer: SparseAttention[Tensor],
        chosen: Tensor | None,
        batch: Batch[Tensor],
        pools: Sequence[Tensor],
    ) -> Tensor:
        return AttentionLaunch(self._chip, layer, chosen, batch, pools).attend(queries)

    def _bands(self, keys: Entries, batch: Batch[Tensor]) -> Iterator[_Band]:
        """Cut the decodes, whose lengths the host does not know, and then the chunks, into what the scratch holds."""
        longest_chunk = max((end for _, end in batch.prefill_spans), default=0)
        alignment = top_k.RANKS_IN_A_LOAD.value
        decodes = (0, batch.decodes, keys.most_tokens)
        chunks = (batch.decodes, len(batch.tokens), longest_chunk)
        for start, end, length in (decodes, chunks):
            width = (length // keys.tokens_per_entry // alignment + 1) * alignment
            most_tokens = len(self._scratch) // (2 * width)
            for first_token in range(start, end, most_tokens):
                yield _Band(first_token, min(most_tokens, end - first_token), width)
