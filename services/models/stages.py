"""Deals a model's layers out to the stages of a pipeline."""

from itertools import accumulate, pairwise

from transom.services.models.layers.specs import DecoderSpec


def stage_layers(spec: DecoderSpec, stages: int, partition: tuple[int, ...] = ()) -> list[range]:
    """The layers of each stage: as many as `partition` says, or else as evenly as the model allows."""
    layers = len(spec.layers)
    bounds = [0, *accumulate(partition)] if partition else [-(-layers * stage // stages) for stage in range(stages + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def first_caches(spec: DecoderSpec, stages: list[range]) -> tuple[int, ...]:
    """Where each stage starts in `ModelSpec.caches`."""
    starts = [0, *accumulate(len(layer.caches) or 1 for layer in spec.layers)]
    return tuple(starts[layers.start] for layers in stages)
