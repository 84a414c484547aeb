"""Launches the kernels. Numba compiles each at its first launch, so other models never wait for them."""

import numpy as np
import torch

from transom.services.kernels.batch import Batch
from transom.services.kernels.cpu.jit import Array
from transom.services.kernels.cpu.recurrent.drafts import Updates, keep_drafts
from transom.services.kernels.cpu.recurrent.scan import RUN_TOKENS, Layer, Scratch, scan
from transom.services.kernels.cpu.recurrent.strips import STRIP
from transom.services.kernels.cpu.team import Team
from transom.services.kernels.recurrent import DraftRuns, DraftUpdates, Recurrence

_STORED_AS = {torch.bfloat16: np.uint16, torch.float16: np.int16, torch.float32: np.float32}
_NO_VECTOR = np.empty(0, np.float32)


class CpuRecurrent:
    def __init__(self, team: Team, dtype: torch.dtype) -> None:
        self._team = team
        self._dtype = dtype
        self._scratch_by_sizes: dict[tuple[int, int, int], tuple[Array, ...]] = {}

    def scan(self, projected: Array, layer: Recurrence[Array], batch: Batch[Array], pool: Array) -> Array:
        sizes = (len(layer.convolution) - 1, layer.key_size, layer.heads_per_key * layer.value_size)
        if sizes not in self._scratch_by_sizes:
            self._scratch_by_sizes[sizes] = tuple(_new_scratch(self._team.most_threads, *sizes))
        out = np.empty((len(projected), layer.value_heads * layer.value_size), np.float32)
        self._team.launch(
            scan,
            projected,
            tuple(_for_numba(layer)),
            tuple(layer.slot),
            batch.positions,
            batch.query_starts,
            batch.draft_depths,
            None if layer.drafts is None else _arrays_of(layer.drafts),
            batch.table_offsets[layer.slot.group],
            batch.page_table,
            pool.view(np.float32),
            pool.view(_STORED_AS[self._dtype]),
            self._scratch_by_sizes[sizes],
            out,
        )
        return out

    def keep_drafts(self, drafts: DraftUpdates[Array], runs: DraftRuns[Array], last_rows: Array, pool: Array) -> None:
        self._team.launch(
            keep_drafts,
            _arrays_of(drafts),
            tuple(drafts.slot),
            drafts.tail_tokens,
            runs.first_rows,
            last_rows,
            runs.pages,
            pool.view(np.float32),
            pool.view(_STORED_AS[self._dtype]),
        )


def _arrays_of(drafts: DraftUpdates[Array]) -> Updates:
    return drafts.inputs, drafts.keys, drafts.updates, drafts.decays


def _for_numba(layer: Recurrence[Array]) -> Layer:
    return Layer(
        layer.rule == "delta",
        layer.key_heads,
        layer.heads_per_key,
        layer.key_size,
        layer.value_size,
        layer.convolution,
        _NO_VECTOR if layer.convolution_bias is None else layer.convolution_bias,
        layer.decay_rate,
        layer.step_bias,
        float(layer.least_step),
        _NO_VECTOR if layer.skip is None else layer.skip,
        layer.norm_weight,
        layer.norm_epsilon,
    )


def _new_scratch(threads: int, tail_tokens: int, key_size: int, value_channels: int) -> Scratch:
    def for_each_thread(*shape: int) -> Array:
        # Unlike NumPy, torch aligns to cache lines.
        return torch.zeros(threads, *shape).numpy()

    channels = 2 * key_size + value_channels
    return Scratch(
        inputs=for_each_thread(tail_tokens + RUN_TOKENS, channels),
        qkv=for_each_thread(RUN_TOKENS, channels + STRIP),
        y=for_each_thread(RUN_TOKENS, value_channels + STRIP),
        updates=for_each_thread(RUN_TOKENS, value_channels + STRIP),
        gates=for_each_thread(2, RUN_TOKENS),
        strip=for_each_thread(key_size * STRIP),
        vectors=for_each_thread(2, STRIP),
        squares=for_each_thread(channels),
    )
