"""Reads each maker's tensors into the one form of a quantized weight."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from transom import TransomError
from transom.services.kernels.quantization.formats import WeightFormat
from transom.services.kernels.quantization.weights import QuantizedWeight, pack_nibbles, unpack_nibbles
from transom.services.models.loading.linear import SCALE_TYPES, Linear
from transom.services.models.loading.stored import StoredMatrix
from transom.services.models.loading.weights import Weights
from transom.services.models.quantization.scheme import Scheme

# Activations stay wide, or are rounded with scales from each token, so their calibrated scales are of no use.
_ACTIVATION_TENSORS = ("input_scale", "input_zero_point", "input_global_scale", "activation_scale", "output_scale")
# The codes of these are used as they lie in the file, so a cut leaves the other rows unread.
_READ_AS_VIEWS = ("fp8", "mxfp4", "nvfp4", "packed")


def open_matrix(weights: Weights, name: str, rows: int, columns: int) -> StoredMatrix:
    """Open a linear layer's weight. Whether it is quantized goes by its tensors, since the config's list can be off."""
    module = Linear(weights, name, rows, columns)
    if weights.is_quantized(name):
        return open_quantized(module)
    return StoredMatrix(weights.reader(f"{name}.weight", rows, columns), footprint=module.footprint())


def open_quantized(module: Linear) -> StoredMatrix:
    weights = module.weights
    stored_name = weights.names.translate(module.name)
    scheme = weights.quantization.scheme_for(stored_name)
    if scheme is None:
        raise TransomError(f"the checkpoint's {stored_name} is quantized, but its quantization_config does not say how")
    weights.skip_tensors(*map(module.name_of, _ACTIVATION_TENSORS))
    stored = _READERS[scheme.storage](module, scheme)
    is_read_whole = scheme.storage not in _READ_AS_VIEWS or stored.order is not None
    return replace(stored, footprint=module.footprint(is_read_whole))


def _open_fp8(module: Linear, scheme: Scheme) -> StoredMatrix:
    def read() -> QuantizedWeight:
        codes = module.read("weight", "F8_E4M3", module.rows, module.columns).view(torch.uint8)
        # `weight_scale_inv` multiplies too: it is the inverse of what the weight was scaled by.
        name = module.first_of("weight_scale", "weight_scale_inv", "scale")
        groups = scheme.format.groups_in(module.columns)
        scales = module.spread(name, (*SCALE_TYPES, "F8_E8M0"), groups, scheme.block_rows)
        return QuantizedWeight(scheme.format, module.columns, codes, scales.float())

    return StoredMatrix(read, scheme.format)


def _open_mxfp4(module: Linear, scheme: Scheme) -> StoredMatrix:
    """As DeepSeek V4 stores an expert. Its bytes are called signed, but each is two codes."""

    def read() -> QuantizedWeight:
        codes = module.fetch("weight", ("I8", "U8"), (module.rows, module.columns // 2)).view(torch.uint8)
        shape = (module.rows, scheme.format.groups_in(module.columns))
        scales = module.fetch(module.first_of("scale", "weight_scale_inv"), ("F8_E8M0", "U8"), shape)
        return QuantizedWeight(scheme.format, module.columns, codes, scales.view(torch.float8_e8m0fnu))

    return StoredMatrix(read, scheme.format)


def _open_nvfp4(module: Linear, scheme: Scheme) -> StoredMatrix:
    def read() -> QuantizedWeight:
        codes = module.read(module.first_of("weight", "weight_packed"), "U8", module.rows, module.columns // 2)
        scales = module.read("weight_scale", "F8_E4M3", module.rows, scheme.format.groups_in(module.columns))
        # ModelOpt stores the factor for the whole tensor, and compressed-tensors its inverse.
        name = module.first_of("weight_scale_2", "weight_global_scale")
        stored = module.spread(name, tuple(SCALE_TYPES), groups=1)[:, 0].float()
        row_scales = stored if name == "weight_scale_2" else 1 / stored
        return QuantizedWeight(scheme.format, module.columns, codes, scales, row_scales=row_scales)

    return StoredMatrix(read, scheme.format)


def _open_compressed_integers(module: Linear, scheme: Scheme) -> StoredMatrix:
    """compressed-tensors stores integers signed, one to a byte, or unsigned and packed into words."""
    stored = replace(scheme.format, scale_type=module.scale_type("weight_scale") if scheme.format.group else "float32")
    rows, columns, bits = module.rows, module.columns, stored.bits
    groups = stored.groups_in(columns)
    middle = 1 << bits - 1
    module.weights.skip_tensors(f"{module.name}.weight_shape")
    if not stored.has_zeros:
        _skip_if_zero(module, "weight_zero_point")

    def codes() -> Tensor:
        if scheme.storage == "packed":
            words = module.words("weight_packed", rows, -(-columns * bits // 32))
            return words.view(torch.uint8)[:, : -(-columns * bits // 8)]
        return _packed(module.read("weight", "I8", rows, columns).view(torch.uint8) + middle, bits)

    def zeros() -> Tensor:
        if module.weights.dtype_of(f"{module.name}.weight_zero_point") == "I8":
            return module.spread("weight_zero_point", ("I8",), groups).view(torch.uint8) + middle
        words = module.words("weight_zero_point", -(-rows * bits // 32), groups)
        return _numbers(words.T, bits)[:, :rows].T

    def read() -> QuantizedWeight:
        scales = module.spread("weight_scale", tuple(SCALE_TYPES), groups)
        scales = scales if stored.group else scales.float()
        return QuantizedWeight(stored, columns, codes(), scales, zeros() if stored.has_zeros else None)

    return _in_group_order(module, "weight_g_idx", read, stored)


def _open_awq(module: Linear, scheme: Scheme) -> StoredMatrix:
    """Its tensors are transposed, and a word holds eight outputs in an order of its own."""
    stored = replace(scheme.format, scale_type=module.scale_type("scales"))
    groups = stored.groups_in(module.columns)

    def read() -> QuantizedWeight:
        # Every rank does this for the whole matrix. So it works on whole bytes, and the transpose is left as a view.
        by_input = _bytes(module.words("qweight", module.columns, module.rows // 8))
        even, odd = by_input[0::2], by_input[1::2]
        pairs = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 240], dim=-1).flatten(1)
        zeros = _numbers(module.words("qzeros", groups, module.rows // 8), bits=4)
        return QuantizedWeight(stored, module.columns, _awq_rows(pairs), _scales(module, groups), _awq_rows(zeros))

    return StoredMatrix(read, stored)


def _awq_rows(by_nibble: Tensor) -> Tensor:
    """Make a row for each output. Outputs 0 to 7 of a word are its nibbles 0, 4, 1, 5, 2, 6, 3 and 7."""
    halves = by_nibble.view(len(by_nibble), -1, 2, 4).unbind(2)
    return torch.stack(halves, dim=-1).flatten(1).T


def _open_gptq(module: Linear, scheme: Scheme) -> StoredMatrix:
    """Its tensors are transposed. A word of codes runs along the inputs, and one of zero points along the outputs."""
    bits = scheme.format.bits
    groups = scheme.format.groups_in(module.columns)
    _skip_if_zero(module, "bias")  # which AutoGPTQ has written for layers that have none

    def zeros() -> Tensor:
        # The first format stores one less. GPTQModel subtracts from whole words, so a 0 borrows from its neighbour.
        words = module.words("qzeros", groups, module.rows * bits // 32)
        if scheme.storage == "gptqmodel":
            words = words + (0x11111111 if bits == 4 else 0x01010101)
        numbers = _numbers(words, bits).T
        return numbers + 1 if scheme.storage == "gptq" else numbers

    has_zeros = scheme.format.has_zeros or bool((zeros() != 1 << bits - 1).any())
    stored = replace(scheme.format, scale_type=module.scale_type("scales"), has_zeros=has_zeros)

    def read() -> QuantizedWeight:
        codes = _bytes(module.words("qweight", module.columns * bits // 32, module.rows).T)
        return QuantizedWeight(stored, module.columns, codes, _scales(module, groups), zeros() if has_zeros else None)

    return _in_group_order(module, "g_idx", read, stored)


def _in_group_order(
    module: Linear, tensor: str, read: Callable[[], QuantizedWeight], stored: WeightFormat
) -> StoredMatrix:
    """Act-order scatters each group's columns. Once they are sorted, kernels need to know nothing of it."""
    if not module.has(tensor):
        return StoredMatrix(read, stored)
    group_of_column = module.read(tensor, "I32", module.columns).long()
    in_order = torch.arange(module.columns) // (stored.group or module.columns)
    if group_of_column.equal(in_order):
        return StoredMatrix(read, stored)
    groups, order = group_of_column.sort(stable=True)
    if not groups.equal(in_order):
        name = module.weights.names.translate(module.name)
        raise TransomError(f"the checkpoint's {name}.{tensor} does not have groups of the config's group_size")

    def read_sorted() -> QuantizedWeight:
        weight = read()
        return replace(weight, codes=_packed(weight.unpacked_codes()[:, order], stored.bits))

    return StoredMatrix(read_sorted, stored, order)


def _scales(module: Linear, groups: int) -> Tensor:
    return module.weights.read(f"{module.name}.scales", groups, module.rows, dtypes=tuple(SCALE_TYPES)).T


def _skip_if_zero(module: Linear, tensor: str) -> None:
    """One that holds anything else is refused in the end, unless the layer has a use for it."""
    if module.has(tensor) and not module.weights.peek(f"{module.name}.{tensor}").float().any():
        module.weights.skip_tensors(f"{module.name}.{tensor}")


def _bytes(words: Tensor) -> Tensor:
    return words.flatten().view(torch.uint8).view(len(words), -1)


def _numbers(words: Tensor, bits: int) -> Tensor:
    return _bytes(words) if bits == 8 else unpack_nibbles(_bytes(words))


def _packed(codes: Tensor, bits: int) -> Tensor:
    return codes if bits == 8 else pack_nibbles(codes)


_READERS = {
    "fp8": _open_fp8,
    "mxfp4": _open_mxfp4,
    "nvfp4": _open_nvfp4,
    "int": _open_compressed_integers,
    "packed": _open_compressed_integers,
    "awq": _open_awq,
    "gptq": _open_gptq,
    "gptqmodel": _open_gptq,
    "gptq_v2": _open_gptq,
}
