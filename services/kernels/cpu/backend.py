"""The `cpu` backend: float32 NumPy activations, with weights and KV in their own type."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from transom.services.kernels.activations import Activation
from transom.services.kernels.backend import Attention, Layers, Norm
from transom.services.kernels.batch import Batch
from transom.services.kernels.cpu import attention, cache_write, matmul, rows, stripes
from transom.services.kernels.cpu.cores import Cores
from transom.services.kernels.cpu.huge_pages import HugePages
from transom.services.kernels.cpu.hyper_connections import CpuHyperConnections
from transom.services.kernels.cpu.intrinsics import PANEL
from transom.services.kernels.cpu.lora import CpuLora
from transom.services.kernels.cpu.moe import CpuMoe
from transom.services.kernels.cpu.narrow_kv.rows import RowFormat, row_format
from transom.services.kernels.cpu.paging import paging_for
from transom.services.kernels.cpu.quantized.instruction_sets import host_instruction_sets
from transom.services.kernels.cpu.quantized.matrices import QuantizedMatrices
from transom.services.kernels.cpu.recurrent import CpuRecurrent
from transom.services.kernels.cpu.replay import ReplayedLayers
from transom.services.kernels.cpu.sparse import CpuSparse
from transom.services.kernels.cpu.team import Team
from transom.services.kernels.quantization.weights import QuantizedWeight

Array = NDArray[Any]

_STORED_AS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_NO_WINDOW = 1 << 31
_PACKED_AT_ONCE = 64 * PANEL  # rows, which bounds the temporary copy
# An empty array stands for None, for which Numba would compile each kernel again.
_NO_VECTOR = np.empty(0, np.float32)
_NO_ROWS = np.empty((0, 0), np.float32)
_NO_INDICES = np.empty(0, np.int32)
_NO_SCALES = (0.0, 0.0)
_NO_LIMIT = float("inf")


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def _as_array(tensor: Tensor) -> Array:
    return tensor.view(_STORED_AS.get(tensor.dtype, tensor.dtype)).numpy()


def _weight_of(norm: Norm[Array] | None) -> Array:
    return _NO_VECTOR if norm is None else norm.weight


def _rows_of(layer: Attention[Array], pool: Array) -> tuple[int, RowFormat | None]:
    """Return the head size, and the format of the pool's rows if they are 8-bit KV."""
    if layer.kv_format is None:
        return pool.shape[-1], None
    return layer.kv_format.head_size, row_format(layer.kv_format)


class PackedMatrices:
    """`count` weights of one shape: the backend's `Stack`, and with a single one its `Matrix`.

    Each is cut into panels of PANEL outputs, stored input by input, so that a product reads it in order.
    """

    def __init__(
        self,
        count: int,
        parts_of: Callable[[int], list[Tensor]],
        bias: Tensor | None,
        dtype: torch.dtype,
        memory: HugePages,
        team: Team,
    ) -> None:
        first = parts_of(0)
        self._outputs = sum(map(len, first))
        self._inputs = first[0].shape[1]
        self._width = _round_up(self._outputs, PANEL)
        self._team = team
        panels = memory.zeros((count, self._width // PANEL, self._inputs, PANEL), dtype)
        for index in range(count):
            _pack(parts_of(index) if index else first, panels[index])
        self._panels = _as_array(panels.flatten(2))
        self._biases = _NO_ROWS if bias is None else np.pad(bias.numpy(), [(0, 0), (0, self._width - self._outputs)])

    def multiply_runs(self, x: Array, starts: Array = matmul.ONE_RUN) -> Array:
        out = np.empty((len(x), self._width), np.float32)
        self._team.launch(matmul.multiply, x, starts, self._panels, self._biases, out)
        return out if self._width == self._outputs else rows.first_columns(out, self._outputs, self._team)

    multiply = multiply_runs  # A call in between would show in the time of a small product.

    def multiply_each(self, x: Array) -> Array:
        self._team.note_work_outside_kernels()
        count, tokens, inputs = x.shape
        starts = np.arange(count + 1, dtype=np.int32) * tokens
        products = self.multiply_runs(np.ascontiguousarray(x).reshape(-1, inputs), starts)
        return products.reshape(count, tokens, self._outputs)

    def rows(self, indices: Array) -> Array:
        out = np.empty((len(indices), self._inputs), np.float32)
        self._team.launch(matmul.look_up, self._panels[0], indices, out)
        return out


def _pack(parts: list[Tensor], panels: Tensor) -> None:
    first = 0
    for part in parts:
        for piece in torch.split(part, _PACKED_AT_ONCE):
            outputs = torch.arange(first, first + len(piece))
            panels[outputs // PANEL, :, outputs % PANEL] = piece.to(panels.dtype)
            first += len(piece)


class CpuBackend:
    """Runs the Numba kernels, with a thread for each of `cores`. `dtype` is that of the weights."""

    activation_dtype = torch.float32

    def __init__(self, dtype: torch.dtype, cores: Cores) -> None:
        self._dtype = dtype
        self._team = Team(cores)
        self.moe = CpuMoe(self._team)
        self.hyper_connections = CpuHyperConnections(self._team)
        self.recurrent = CpuRecurrent(self._team, dtype)
        self.sparse = CpuSparse(self._team)
        self._most_threads = cores.most
        self._memory = HugePages()
        self.lora = CpuLora(self._team, self._memory, dtype, _as_array)
        self._scratch = attention.Scratch(cores.most)

    def array(self, tensor: Tensor) -> Array:
        return _as_array(tensor)

    def matrix(self, parts: list[Tensor], bias: Tensor | None, dtype: torch.dtype | None = None) -> PackedMatrices:
        biases = None if bias is None else bias[None]
        return PackedMatrices(1, lambda _: parts, biases, dtype or self._dtype, self._memory, self._team)

    def stack(self, count: int, parts_of: Callable[[int], list[Tensor]], bias: Tensor | None) -> PackedMatrices:
        return PackedMatrices(count, parts_of, bias, self._dtype, self._memory, self._team)

    def quantized_matrix(self, weight: QuantizedWeight, bias: Tensor | None) -> QuantizedMatrices:
        return self.quantized_experts(1, lambda _: weight, None if bias is None else bias[None])

    def quantized_experts(
        self, count: int, weight_of: Callable[[int], QuantizedWeight], bias: Tensor | None
    ) -> QuantizedMatrices:
        return QuantizedMatrices(count, weight_of, bias, host_instruction_sets()[0], self._memory, self._team)

    def norm(self, x: Array, norm: Norm[Array], update: Array | None = None) -> Array:
        out = np.empty_like(x)
        bias = _NO_VECTOR if norm.bias is None else norm.bias
        self._team.launch(rows.norm, x, _NO_ROWS if update is None else update, norm.weight, bias, norm.epsilon, out)
        return out

    def activate(self, x: Array, activation: Activation, gated: bool, limit: float | None = None) -> Array:
        width = x.shape[1] // 2 if gated else x.shape[1]
        out = np.empty((len(x), width), np.float32)
        most = _NO_LIMIT if limit is None else float(limit)
        self._team.launch(rows.activate, x, rows.ACTIVATIONS[activation], most, x if gated else _NO_ROWS, width, out)
        return out

    def activate_times(self, x: Array, activation: Activation, factors: Array, first_column: int) -> Array:
        out = np.empty_like(x)
        self._team.launch(rows.activate, x, rows.ACTIVATIONS[activation], _NO_LIMIT, factors, first_column, out)
        return out

    def gate(self, x: Array, logits: Array) -> Array:
        out = np.empty_like(x)
        self._team.launch(rows.gate, x, logits, out)
        return out

    def add(self, x: Array, update: Array, scale: float) -> None:
        self._team.launch(rows.add, x, update, float(scale))

    def concatenate(self, parts: list[Array]) -> Array:
        out = np.empty((len(parts[0]), sum(part.shape[1] for part in parts)), np.float32)
        first_column = 0
        for part in parts:
            self._team.launch(rows.copy_columns, part, out, first_column)
            first_column += part.shape[1]
        return out

    def copy_columns(self, x: Array, out: Array, first_column: int) -> None:
        self._team.launch(rows.copy_columns, x, out, first_column)

    def split(self, x: Array, parts: int) -> list[Array]:
        out = np.empty((parts, len(x), x.shape[1] // parts), np.float32)
        self._team.launch(rows.split, x, out)
        return list(out)

    def sum_squares(self, qkv: Array, widths: tuple[int, int]) -> Array:
        sums = np.empty((len(qkv), 2), np.float32)
        self._team.launch(
            rows.sum_squares, qkv, widths[0], np.empty((self._most_threads, sum(widths)), np.float32), sums
        )
        return sums

    def normalize_by(self, qkv: Array, sums: Array, widths: tuple[int, int], ranks: int, norm: Norm[Array]) -> None:
        self._team.launch(rows.normalize_by, qkv, widths[0], sums, ranks, norm.weight, norm.epsilon)

    def store(self, qkv: Array, layer: Attention[Array], batch: Batch[Array], pool: Array) -> Array:
        tokens = len(qkv)
        size, kv_format = _rows_of(layer, pool)
        queries = np.empty((tokens, layer.query_heads, size), np.float32)
        _, kv_heads, _, sides, _, _ = pool.shape
        self._team.launch(
            cache_write.store,
            paging_for(layer.slot, batch, pool),
            kv_format,
            stripes.stripe_fields(layer.stripe),
            layer.kv_scales or _NO_SCALES,
            qkv.reshape(tokens, -1, size),
            sides * kv_heads if layer.stores_kv else 0,
            layer.projects_values,
            batch.positions,
            batch.sequence_of_token,
            _NO_ROWS if layer.rotation is None else layer.rotation,
            layer.latent_size,
            _NO_VECTOR if layer.query_scales is None else layer.query_scales,
            _weight_of(layer.query_norm),
            _weight_of(layer.key_norm),
            _weight_of(layer.value_norm),
            0.0 if layer.query_norm is None else layer.query_norm.epsilon,
            np.empty((self._most_threads, size), np.float32),
            queries,
        )
        return queries.reshape(tokens, -1)

    def attend(self, queries: Array, layer: Attention[Array], batch: Batch[Array], pool: Array) -> Array:
        tokens = len(queries)
        size, kv_format = _rows_of(layer, pool)
        is_partial = layer.stripe is not None
        out = np.empty((tokens, layer.query_heads, (layer.latent_size or size) + is_partial), np.float32)
        self._team.launch(
            attention.attend,
            paging_for(layer.slot, batch, pool),
            kv_format,
            stripes.stripe_fields(layer.stripe),
            queries.reshape(tokens, -1, size),
            batch.positions,
            _NO_INDICES if batch.visible_ends is None else batch.visible_ends,
            batch.query_starts,
            batch.draft_depths,
            layer.window or _NO_WINDOW,
            layer.is_chunked,
            layer.scale,
            float(layer.soft_cap or 0),
            _NO_VECTOR if layer.sinks is None or is_partial else layer.sinks,
            *self._scratch.arrays_for(batch, layer.query_heads // pool.shape[1], size),
            out,
        )
        return out if is_partial else out.reshape(tokens, -1)

    def merge_partials(self, partials: Array, sinks: Array | None) -> Array:
        _, tokens, heads, width = partials.shape
        out = np.empty((tokens, heads, width - 1), np.float32)
        self._team.launch(stripes.merge, partials, _NO_VECTOR if sinks is None else sinks, out)
        return out.reshape(tokens, -1)

    def replaying(self, layers: Layers[Array]) -> ReplayedLayers:
        return ReplayedLayers(layers, self._team)

    def tensor(self, x: Array) -> Tensor:
        self._team.note_work_outside_kernels()
        return torch.from_numpy(x)
