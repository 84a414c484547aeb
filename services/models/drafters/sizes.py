"""What a drafter adds to a worker's weights, and what a draft costs, from the configs alone."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction

from transom.services.models.drafters.spec import DrafterSpec, MtpSpec
from transom.services.models.layers.specs import DecoderSpec
from transom.services.models.quantization.matrices import MatrixSpec
from transom.services.models.spec import ModelSpec
from transom.services.models.weight_sizes import Division, matrix_bytes


def drafter_bytes(drafter: DrafterSpec, division: Division, item_bytes: int, quantization: str | None) -> list[int]:
    """What each rank has beyond its `shard_bytes` of the target. Only the last stage has any.

    A drafter takes no part in the exchange between replicas, so each has all of its experts.
    """
    ranks = division.degrees.tensor
    replica = division._replace(degrees=division.degrees._replace(data=1))
    own = _in_last_stage(division, drafter.matrices(ranks, division.kv_only))
    own_bytes = matrix_bytes(drafter.model, own, replica, item_bytes, drafter.rounding(quantization))
    of_target = _in_last_stage(division, _more_of_the_target(drafter, division))
    target_bytes = matrix_bytes(drafter.target, of_target, division, item_bytes, quantization)
    return [size + own_bytes[rank % len(own_bytes)] for rank, size in enumerate(target_bytes)]


def _in_last_stage(division: Division, matrices: Iterable[MatrixSpec]) -> list[list[MatrixSpec]]:
    return [[] for _ in division.stages[1:]] + [list(matrices)]


def _more_of_the_target(drafter: DrafterSpec, division: Division) -> Iterator[MatrixSpec]:
    """The matrices that the last stage loads only for a head's sake."""
    if drafter.head is None:
        return
    target = drafter.target.decoder
    ranks = division.degrees.tensor
    stage = division.stages[-1] or range(len(target.layers))
    loaded = {matrix.name for matrix in target.matrices(ranks, stage, division.kv_only)}
    tapped = replace(target, layers=target.layers[: drafter.head.taps.depth(len(target.layers))] or target.layers[:1])
    shares_embedding = isinstance(drafter.head, MtpSpec) or not drafter.head.has_embedding
    for matrix in tapped.matrices(ranks, range(stage.start, max(stage.start + 1, len(tapped.layers)))):
        if matrix.name.startswith("layers.") and matrix.name not in loaded:
            yield matrix
    if shares_embedding and "embed_tokens" not in loaded:
        yield next(target.matrices(ranks))


def relative_cost(drafter: DrafterSpec, item_bytes: int, quantization: str | None) -> float:
    """The bytes of weights that one draft reads, over those that one token of the target reads."""
    own = list(drafter.matrices(ranks=1))
    if isinstance(drafter.head, MtpSpec) or drafter.model.decoder.tied_embeddings:
        own = [*(matrix for matrix in own if matrix.role != "head"), _output_head(drafter.model.decoder)]
    target = drafter.target.decoder
    targets = [*(matrix for matrix in target.matrices(ranks=1) if matrix.role != "head"), _output_head(target)]
    own_bytes = _read_bytes(drafter.model, own, item_bytes, drafter.rounding(quantization))
    return float(own_bytes / _read_bytes(drafter.target, targets, item_bytes, quantization))


def _output_head(decoder: DecoderSpec) -> MatrixSpec:
    """It is read whole, even if it is the embedding."""
    return MatrixSpec("lm_head", "head", decoder.vocab_size, decoder.hidden_size)


def _read_bytes(spec: ModelSpec, matrices: list[MatrixSpec], item_bytes: int, quantization: str | None) -> Fraction:
    """A token reads one row of an embedding, and of the routed experts only its own."""

    def size_of(chosen: list[MatrixSpec]) -> int:
        return matrix_bytes(spec, [chosen], Division(), item_bytes, quantization)[0]

    multiplied = [each for each in matrices if each.role != "embedding" and each.name != "embed_positions"]
    moes = spec.decoder.moes
    routed_share = Fraction(sum(moe.top_k for moe in moes), sum(moe.experts for moe in moes) or 1)
    routed = size_of([matrix for matrix in multiplied if matrix.is_routed])
    return size_of([matrix for matrix in multiplied if not matrix.is_routed]) + routed * routed_share
