"""Deals a model's layers out to the stages of a pipeline."""

from itertools import accumulate, pairwise

from transom.services.models.layers.specs import AttentionSpec, DecoderSpec, MlaSpec


def possible_starts(spec: DecoderSpec) -> list[int]:
    """The layers with which a stage after the first can begin.

    A layer must share a stage with the one whose KV or choice of tokens it reads. And no stage begins after the last
    write to the cache, since a context worker would have nothing to run there.
    """
    starts = set(range(1, spec.last_cache_writer + 1))
    for index, layer in enumerate(spec.layers):
        match layer.mixer:
            case AttentionSpec(kv_source=int(source)):
                starts -= set(range(source + 1, index + 1))
            case MlaSpec(shares_choice=True):
                starts.discard(index)
    return sorted(starts)


def stage_layers(spec: DecoderSpec, stages: int, counts: tuple[int, ...] = ()) -> list[range]:
    """The layers of each stage: as many as `counts` says, or else as evenly as the model allows."""
    bounds = accumulate(counts, initial=0) if counts else [0, *_even_starts(spec, stages), len(spec.layers)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def _even_starts(spec: DecoderSpec, stages: int) -> list[int]:
    """Spare layers go to the early stages, since the last one also has the head and the sampler."""
    candidates = possible_starts(spec)
    starts = [0]
    for stages_left in range(stages, 1, -1):
        layers_left = len(spec.layers) - starts[-1]
        ideal = starts[-1] + -(-layers_left // stages_left)
        later_starts = stages_left - 2
        _, start = min((abs(each - ideal), each) for each in candidates[: len(candidates) - later_starts])
        starts.append(start)
        candidates = candidates[candidates.index(start) + 1 :]
    return starts[1:]


def first_caches(spec: DecoderSpec, stages: list[range]) -> tuple[int, ...]:
    """Where each stage starts in `ModelSpec.caches`."""
    starts = [0, *accumulate(len(layer.caches) or 1 for layer in spec.layers)]
    return tuple(starts[layers.start] for layers in stages)
