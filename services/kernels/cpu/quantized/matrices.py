"""The backend's quantized `Matrix` and `Experts`, which are one class: a matrix is a single expert."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from transom.services.kernels.cpu.huge_pages import HugePages
from transom.services.kernels.cpu.jit import Array
from transom.services.kernels.cpu.matmul import ONE_RUN
from transom.services.kernels.cpu.quantized import kernels
from transom.services.kernels.cpu.quantized.arithmetic import arithmetic_for
from transom.services.kernels.cpu.quantized.compiling import compiled_routines
from transom.services.kernels.cpu.quantized.instruction_sets import InstructionSet
from transom.services.kernels.cpu.rows import first_columns
from transom.services.kernels.cpu.team import Team
from transom.services.kernels.quantization.weights import QuantizedWeight

_NO_BIASES = np.empty((0, 0), np.float32)


class QuantizedMatrices:
    """`count` weights of one format and shape. `bias` is (count, outputs)."""

    def __init__(
        self,
        count: int,
        weight_of: Callable[[int], QuantizedWeight],
        bias: Tensor | None,
        instructions: InstructionSet,
        memory: HugePages,
        team: Team,
    ) -> None:
        first = weight_of(0)
        arithmetic = arithmetic_for(first.format, instructions)
        layout = arithmetic.layout
        self._layout = layout
        self._team = team
        self._outputs = len(first)
        self._inputs = first.columns
        self._width = layout.panels_in(self._outputs) * layout.outputs
        self._blocks = layout.blocks_in(self._inputs)
        self._token_bytes = self._blocks * arithmetic.record_bytes
        address_of = compiled_routines(arithmetic).get_function_address
        self._unpack = address_of("unpack")
        product = kernels.Product(
            prepare=address_of("prepare"),
            multiply_row=address_of("multiply_row"),
            multiply_tile=address_of("multiply_tile"),
            multiply_expanded=address_of("multiply_expanded"),
            tile_rows=instructions.tile_rows,
            panel_outputs=layout.outputs,
            blocks=self._blocks,
        )
        self._product = tuple(product)  # Numba takes longer to accept a named tuple than a plain one.

        panels = memory.zeros((count, layout.panels_in(self._outputs), layout.panel_bytes(self._inputs)), torch.uint8)
        for index in range(count):
            layout.pack(weight_of(index) if index else first, panels[index])
        self._panels = panels.numpy()
        self._biases = _NO_BIASES
        if bias is not None:
            self._biases = np.zeros((count, self._width), np.float32)
            self._biases[:, : self._outputs] = bias.float().numpy()

    def multiply(self, x: Array) -> Array:
        return self.multiply_runs(x, ONE_RUN)

    def multiply_runs(self, x: Array, starts: Array) -> Array:
        records = np.empty((len(x), self._token_bytes), np.uint8)
        out = np.empty((len(x), self._width), np.float32)
        x = np.ascontiguousarray(x, np.float32)  # The routines get only its address.
        self._team.launch(kernels.multiply, self._product, x, starts, self._panels, self._biases, records, out)
        return first_columns(out, self._outputs, self._team)

    def rows(self, indices: Array) -> Array:
        out = np.empty((len(indices), self._blocks * self._layout.block_columns), np.float32)
        panels = self._panels[0]
        self._team.launch(kernels.look_up, self._unpack, self._blocks, self._layout.outputs, panels, indices, out)
        return first_columns(out, self._inputs, self._team)
