"""Opens an MoE's experts, which a checkpoint stores each on its own or all in one tensor."""

from functools import partial
from typing import NamedTuple

import torch

from transom import TransomError
from transom.services.kernels.quantization.weights import QuantizedWeight
from transom.services.models.loading.files.read_ahead import Footprint
from transom.services.models.loading.linear import StackedLinear
from transom.services.models.loading.quantized import open_matrix, open_quantized
from transom.services.models.loading.stored import StoredMatrix
from transom.services.models.loading.weights import FLOAT_TYPES, Weights
from transom.services.models.quantization.scheme import MXFP4


class StoredExpert(NamedTuple):
    up: list[StoredMatrix]
    """The gate's matrix and the up projection, or the latter alone."""
    down: StoredMatrix


def open_experts(
    weights: Weights,
    prefix: str,
    count: int,
    up_names: tuple[str, ...],
    width: int,
    inputs: int,
    own: slice = slice(None),
) -> list[StoredExpert]:
    """Open the experts `own` of the layer's `count`, and let the others stay unread.

    The layout goes by the tensors, since quantizers and `save_pretrained` split experts that were stacked.
    """
    numbers = range(count)[own]
    down_name = f"{prefix}.down_proj"
    if down_name not in weights and f"{down_name}_blocks" not in weights:
        if len(numbers) < count:
            weights.skip(*(f"{prefix}.{expert}" for expert in range(count) if expert not in numbers))
        return [_open_separate(weights, f"{prefix}.{expert}", up_names, width, inputs) for expert in numbers]

    downs = _open_stack(weights, down_name, count, inputs, width)[own]
    if len(up_names) == 1:
        ups = [[up] for up in _open_stack(weights, f"{prefix}.up_proj", count, width, inputs)[own]]
    else:
        both = _open_stack(weights, f"{prefix}.gate_up_proj", count, 2 * width, inputs)[own]
        gate_and_up_rows = weights.names.stacked_experts.gate_and_up_rows(width)
        ups = [[matrix.take_rows(rows) for rows in gate_and_up_rows] for matrix in both]
    return [StoredExpert(up, down) for up, down in zip(ups, downs, strict=True)]


def _open_separate(weights: Weights, prefix: str, up_names: tuple[str, ...], width: int, inputs: int) -> StoredExpert:
    up = [open_matrix(weights, f"{prefix}.{name}", width, inputs) for name in up_names]
    return StoredExpert(up, open_matrix(weights, f"{prefix}.down_proj", inputs, width))


def _open_stack(weights: Weights, name: str, experts: int, rows: int, columns: int) -> list[StoredMatrix]:
    """Open a tensor that holds one matrix of every expert."""
    if f"{name}_blocks" in weights:
        return _open_mxfp4(weights, name, experts, rows, columns)
    linears = [StackedLinear(weights, name, rows, columns, expert, experts) for expert in range(experts)]
    if weights.dtype_of(name) in FLOAT_TYPES:
        return [_open_wide(linear) for linear in linears]
    stored_name = weights.names.translate(name)
    scheme = weights.quantization.scheme_for(stored_name)
    if scheme is not None and scheme.storage not in ("fp8", "nvfp4"):
        raise TransomError(f"the checkpoint's {stored_name} holds all experts, and cannot be read as {scheme.storage}")
    return [open_quantized(linear) for linear in linears]


def _open_wide(linear: StackedLinear) -> StoredMatrix:
    read = partial(linear.fetch, "weight", FLOAT_TYPES, (linear.rows, linear.columns))
    return StoredMatrix(read, footprint=linear.footprint())


def _open_mxfp4(weights: Weights, name: str, experts: int, rows: int, columns: int) -> list[StoredMatrix]:
    shape = (experts, rows, MXFP4.groups_in(columns))
    blocks = weights.reader(f"{name}_blocks", *shape, 16, dtypes=("U8",))
    scales = weights.reader(f"{name}_scales", *shape, dtypes=("U8",))

    def read(expert: int) -> QuantizedWeight:
        codes = blocks()[expert].flatten(1)[:, : -(-columns // 2)]
        return QuantizedWeight(MXFP4, columns, codes, scales()[expert].view(torch.float8_e8m0fnu))

    def footprint(expert: int) -> Footprint:
        stacks = (weights.extent_of(f"{name}_{tensor}") for tensor in ("blocks", "scales"))
        return Footprint(tuple(stack.part(expert, expert + 1, experts) for stack in stacks), (), rows, range(rows))

    return [StoredMatrix(partial(read, expert), MXFP4, footprint=footprint(expert)) for expert in range(experts)]
