"""How many parameters a model has, and how many bytes a rank's weights and RoPE tables take, from the config alone."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from math import floor
from typing import NamedTuple

from transom.services.kernels.quantization.formats import WeightFormat
from transom.services.models.layers.specs import AttentionSpec, CompressedAttentionSpec, MlaSpec
from transom.services.models.quantization.matrices import MatrixSpec, packed_mlp_share, rounded_format
from transom.services.models.spec import ModelSpec
from transom.transceiver.sharding import Degrees

_FLOAT32_BYTES = 4


def parameter_count(spec: ModelSpec) -> int:
    """Those of the text model's matrices, with a tied head counted once. Layers for speculation are left out."""
    return sum(matrix.copies * matrix.outputs * matrix.inputs for matrix in spec.decoder.matrices(ranks=1))


class Division(NamedTuple):
    """How a worker's ranks divide the weights. By default a single rank has them all."""

    degrees: Degrees = Degrees()
    stages: Sequence[range | None] = (None,)
    has_whole_experts: bool = False
    kv_only: bool = False

    def share_of(self, matrix: MatrixSpec, rank: int) -> tuple[MatrixSpec, int, int]:
        """A matrix with the copies that a rank has, the rank's number among those that split it, and their count."""
        degrees = self.degrees
        in_stage = rank % degrees.stage_ranks
        if matrix.is_routed and self.has_whole_experts:
            holders = degrees.data * degrees.stage_ranks
            holder = rank // degrees.replica_ranks * degrees.stage_ranks + in_stage
            copies = matrix.copies * (holder + 1) // holders - matrix.copies * holder // holders
            return matrix._replace(split=None, copies=copies), 0, 1
        if matrix.role in ("mlp", "embedding", "head"):
            return matrix, in_stage, degrees.stage_ranks
        return matrix, degrees.place_of(rank).tensor, degrees.tensor


def shard_bytes(spec: ModelSpec, division: Division, item_bytes: int, quantization: str | None) -> list[int]:
    """The size of each rank's weights. Norms and biases are left out: they add about a thousandth."""
    spec.check_quantization(quantization)
    matrices = [spec.decoder.matrices(division.degrees.tensor, layers, division.kv_only) for layers in division.stages]
    return matrix_bytes(spec, matrices, division, item_bytes, quantization)


def matrix_bytes(
    spec: ModelSpec,
    stages: Sequence[Iterable[MatrixSpec]],
    division: Division,
    item_bytes: int,
    quantization: str | None,
) -> list[int]:
    """The size of each rank's share of its stage's matrices, which are stored as the model's are."""
    by_stage = [
        [(matrix, rounded_format(quantization, matrix.role) or _stored_format(spec, matrix)) for matrix in matrices]
        for matrices in stages
    ]
    sizes = []
    for rank in range(division.degrees.ranks):
        wide = Fraction()
        packed = 0
        for whole_matrix, packing in by_stage[division.degrees.place_of(rank).stage]:
            matrix, index, ranks = division.share_of(whole_matrix, rank)
            if packing is None:
                wide += Fraction(matrix.copies * matrix.outputs * matrix.inputs, ranks if matrix.split else 1)
            else:
                packed += matrix.copies * _share_bytes(matrix, packing, index, ranks, item_bytes)
        sizes.append(floor(wide) * item_bytes + packed)
    return sizes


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
