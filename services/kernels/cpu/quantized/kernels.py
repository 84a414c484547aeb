"""The kernels that share a product among threads, and cut each share into calls of a format's routines."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from transom.services.kernels.cpu.intrinsics import I64, STREAMS
from transom.services.kernels.cpu.jit import Array, helper, intrinsic, kernel, share
from transom.services.kernels.cpu.quantized.tiles import LINE_BYTES
from transom.services.kernels.cpu.team import UNSPLIT, run_parts
from transom.services.kernels.cpu.threading_intrinsics import this_call

# Tokens are taken in groups whose records stay in the second-level cache while all panels pass by.
_GROUP_BYTES = 1 << 18
_FEWEST_GROUP_TILES = 16
_FEWEST_EXPANDED_TILES = 3


class Product(NamedTuple):
    """The addresses of a format's routines, and the sizes that they work with."""

    prepare: int
    multiply_row: int
    multiply_tile: int
    multiply_expanded: int
    """0 for integer products, whose codes need next to no unpacking."""
    tile_rows: int
    panel_outputs: int
    blocks: int


@intrinsic
def _call(_: Any, routine: Any, arguments: Any) -> Any:
    """Call the routine at an address with a tuple of integers and arrays. It is given the arrays' addresses."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integers = []
        for value_type, value in zip(arguments, cgutils.unpack_tuple(builder, args[1]), strict=True):
            if isinstance(value_type, types.Array):
                integers.append(builder.ptrtoint(context.make_array(value_type)(context, builder, value).data, I64))
            else:
                integers.append(context.cast(builder, value, value_type, types.int64))
        routine_type = ir.FunctionType(ir.VoidType(), [I64] * len(integers))
        builder.call(builder.inttoptr(args[0], routine_type.as_pointer()), integers)

    return types.void(types.int64, arguments), generate


@kernel
def _prepare(part: int, team: Array, threads: int, routine: int, x: Array, records: Array) -> None:
    parts = min(threads, len(x))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    for token in share(len(x), part, parts):
        _call(routine, (x[token], x.shape[1], records[token]))


@helper
def _multiply_run(product: Product, records: Array, panels: Array, own: range, out: Array) -> None:
    """Multiply some tokens by the panels `own` of one matrix."""
    panel_bytes = panels.shape[1]
    first_left = own.start
    if len(records) == 1:
        # Cut the panels into STREAMS runs, and take the next panel of every run at once.
        length = (own.stop - own.start) // STREAMS
        first_left += length * STREAMS
        out_stride = length * product.panel_outputs * out.itemsize
        for panel in range(own.start, own.start + length):
            result = out[0, panel * product.panel_outputs :]
            _call(
                product.multiply_row, (product.blocks, records, panels[panel], length * panel_bytes, result, out_stride)
            )

    # Each tile prefetches its share of the next panel, so that memory is read all the while.
    tiles = (len(records) + product.tile_rows - 1) // product.tile_rows
    pace = (LINE_BYTES + tiles - 1) // tiles
    expanded = len(records) // product.tile_rows
    if not product.multiply_expanded or expanded < _FEWEST_EXPANDED_TILES:
        expanded = 0
    for panel in range(first_left, own.stop):
        if expanded:
            result = out[0, panel * product.panel_outputs :]
            _call(product.multiply_expanded, (expanded, product.blocks, records, panels[panel], result, out.strides[0]))
        for tile in range(expanded, tiles):
            token = tile * product.tile_rows
            rows = min(product.tile_rows, len(records) - token)
            result = out[token, panel * product.panel_outputs :]
            upcoming = panels[min(panel + 1, len(panels) - 1), tile * panel_bytes // tiles :]
            arguments = (rows, product.blocks, records[token], panels[panel], result, out.strides[0], upcoming, pace)
            _call(product.multiply_tile, arguments)


@kernel
def multiply(
    part: int,
    team: Array,
    threads: int,
    product_fields: tuple[int, ...],
    x: Array,
    starts: Array,
    matrices: Array,
    biases: Array,
    records: Array,
    out: Array,
) -> None:
    """Multiply each run of x by its matrix, and add its bias. A part is a group of tokens, times a share of the panels.

    `matrices` has the axes (matrix, panel, byte). A run may be said to end after x does, and `biases` may be empty.
    `records` is scratch, with a row for each token.
    """
    product = Product(*product_fields)
    group_rows = max(_FEWEST_GROUP_TILES, _GROUP_BYTES // (records.shape[1] * product.tile_rows)) * product.tile_rows
    if part == UNSPLIT:
        _prepare(part, team, threads, product.prepare, x, records)
        return run_parts(team, this_call(), (len(x) + group_rows - 1) // group_rows * threads)
    group_start = part // threads * group_rows
    group_end = min(len(x), group_start + group_rows)
    own = share(matrices.shape[1], part % threads, threads)
    for matrix in range(len(matrices)):
        first = max(group_start, starts[matrix])
        last = min(group_end, starts[matrix + 1])
        if first >= last:
            continue
        _multiply_run(product, records[first:last], matrices[matrix], own, out[first:last])
        if len(biases):
            offsets = biases[matrix, own.start * product.panel_outputs : own.stop * product.panel_outputs]
            for token in range(first, last):
                result = out[token, own.start * product.panel_outputs :]
                for i in range(len(offsets)):
                    result[i] += offsets[i]


@kernel
def look_up(
    part: int,
    team: Array,
    threads: int,
    routine: int,
    blocks: int,
    panel_outputs: int,
    panels: Array,
    indices: Array,
    out: Array,
) -> None:
    """Unpack the weight's rows `indices` into `out`, whose rows have room for whole blocks."""
    parts = min(threads, len(indices))
    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)
    for token in share(len(indices), part, parts):
        panel, output = divmod(indices[token], panel_outputs)
        _call(routine, (blocks, panels[panel], output, out[token]))
