"""How many parameters a model has, and how many bytes a rank's weights and RoPE tables take, from the config alone."""

from fractions import Fraction
from math import floor

from transom.services.kernels.quantization.formats import WeightFormat
from transom.services.models.layers.specs import AttentionSpec, CompressedAttentionSpec, MlaSpec
from transom.services.models.quantization.matrices import MatrixSpec, packed_mlp_share, rounded_format
from transom.services.models.spec import ModelSpec

_FLOAT32_BYTES = 4


def parameter_count(spec: ModelSpec) -> int:
    """Those of the text model's matrices, with a tied head counted once. Layers for speculation are left out."""
    return sum(matrix.copies * matrix.outputs * matrix.inputs for matrix in spec.decoder.matrices(ranks=1))


def shard_bytes(spec: ModelSpec, ranks: int, item_bytes: int, quantization: str | None) -> int:
    """The size of the weights of the rank that has most. Norms and biases are left out: they add about a thousandth."""
    spec.check_quantization(quantization)
    wide = Fraction()
    packed = [0] * ranks
    for matrix in spec.decoder.matrices(ranks):
        whole = rounded_format(quantization, matrix.role) or _stored_format(spec, matrix)
        if whole is None:
            wide += Fraction(matrix.copies * matrix.outputs * matrix.inputs, ranks if matrix.split else 1)
            continue
        for rank in range(ranks):
            packed[rank] += matrix.copies * _share_bytes(matrix, whole, rank, ranks, item_bytes)
    return floor(wide) * item_bytes + max(packed)


def rope_bytes(spec: ModelSpec, positions: int) -> int:
    """The size of the float32 tables that each rank has. Layers with the same RoPE share one."""
    tables = {(str(each.rope), _rotated_size(each)) for each in spec.decoder.attentions if each.rope is not None}
    return sum(size for _, size in tables) * positions * _FLOAT32_BYTES


def _rotated_size(attention: AttentionSpec | MlaSpec | CompressedAttentionSpec) -> int:
    if isinstance(attention, AttentionSpec):
        return attention.rotary_size or attention.head_size
    return attention.rope_size


def _stored_format(spec: ModelSpec, matrix: MatrixSpec) -> WeightFormat | None:
    module = spec.tensor_names.translate(matrix.name)
    if matrix.role == "wide" or module in spec.quantization.excluded:
        return None
    for scheme, modules in spec.quantization.rules:
        # A rule for every linear layer leaves out the embedding.
        is_covered = matrix.role != "embedding" if modules is None else module in modules
        if is_covered:
            return scheme.format
    return None


def _share_bytes(matrix: MatrixSpec, whole: WeightFormat, rank: int, ranks: int, item_bytes: int) -> int:
    if matrix.split is None:
        return whole.size_bytes(matrix.outputs, matrix.inputs)
    size = matrix.outputs if matrix.split == "outputs" else matrix.inputs
    even = slice(size * rank // ranks, size * (rank + 1) // ranks)
    own = (packed_mlp_share(size, rank, ranks) or even) if matrix.role == "mlp" else even
    if matrix.split == "outputs":
        return whole.size_bytes(own.stop - own.start, matrix.inputs)
    cut = whole.cut_at(own.start)
    columns: int = own.stop - own.start
    return matrix.outputs * columns * item_bytes if cut is None else cut.size_bytes(matrix.outputs, columns)
