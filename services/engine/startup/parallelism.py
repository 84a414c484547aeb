"""Refuses a parallel layout that a model cannot take, from its config alone, and names the nearest that it can."""

from collections.abc import Iterator
from itertools import accumulate, product
from math import log2

from transom import TransomError
from transom.proto.workers import RoleName
from transom.services.engine.options import WorkerOptions
from transom.services.models.spec import ModelSpec
from transom.services.models.stages import possible_starts, stage_layers
from transom.transceiver.sharding import MOST_RANKS, Degrees

_SUGGESTIONS_OF_EACH_KIND = 2
_FLAGS = ("--tensor-parallel-size", "--context-parallel-size", "--pipeline-parallel-size", "--data-parallel-size")


def check_parallelism(spec: ModelSpec, options: WorkerOptions, role: RoleName = "generation") -> None:
    choices = _Choices(spec, options, role)
    if options.enable_expert_parallel and not spec.decoder.moes:
        raise TransomError("--enable-expert-parallel needs a model with experts, and this one has none; leave it out")
    fault = choices.fault(options.degrees)
    if fault:
        nearest = [f"  {_as_flags(degrees, options)}" for degrees in choices.nearest_to(options.degrees)]
        raise TransomError("\n".join([fault, "The nearest layouts that work:", *nearest]) if nearest else fault)
    if options.layer_counts:
        _check_partition(spec, options.layer_counts)


class _Choices:
    """The degrees that a worker can have, with its model and its other options as they are."""

    def __init__(self, spec: ModelSpec, options: WorkerOptions, role: RoleName) -> None:
        self._spec = spec
        self._options = options
        self._role = role
        self._most_stages = 1 + len(possible_starts(spec.decoder))
        self._most_expert_ranks = MOST_RANKS
        if options.enable_expert_parallel and spec.decoder.moes:
            self._most_expert_ranks = min(moe.experts for moe in spec.decoder.moes)

    def fault(self, degrees: Degrees) -> str | None:
        return (
            self._spec.tensor_fault(degrees.tensor)
            or self._context_fault(degrees.context)
            or self._pipeline_fault(degrees.pipeline)
            or self._ranks_fault(degrees)
        )

    def nearest_to(self, wanted: Degrees) -> list[Degrees]:
        """Those that change the flags least, and then those that use the same GPUs, or nearly."""

        def by_flags(degrees: Degrees) -> tuple[int, float]:
            changes = [abs(log2(size / wanted_size)) for size, wanted_size in zip(degrees, wanted, strict=True)]
            return sum(map(bool, changes)), sum(changes)

        def by_ranks(degrees: Degrees) -> tuple[int, bool]:
            return abs(degrees.ranks - wanted.ranks), degrees.ranks > wanted.ranks

        candidates = sorted(self._all(), key=by_flags)
        nearest = candidates[:_SUGGESTIONS_OF_EACH_KIND] + sorted(candidates, key=by_ranks)[:_SUGGESTIONS_OF_EACH_KIND]
        return list(dict.fromkeys(nearest))

    def _all(self) -> Iterator[Degrees]:
        sizes = range(1, MOST_RANKS + 1)
        contexts = [size for size in sizes if not self._context_fault(size)]
        for cuts in product(self._spec.tensor_sizes, contexts, sizes[: self._most_stages]):
            # Replicas make no model fit, so no more are suggested than were asked for.
            most_replicas = min(self._options.data_parallel_size, MOST_RANKS // Degrees(*cuts).ranks)
            candidates = (Degrees(*cuts, replicas) for replicas in sizes[:most_replicas])
            yield from (degrees for degrees in candidates if not self._ranks_fault(degrees))

    def _context_fault(self, size: int) -> str | None:
        block_size = self._options.tokens_per_block
        if size > 1 and self._role == "context":
            return "--context-parallel-size is for generation workers; a context worker splits a prefill into stages"
        if block_size % size:
            return f"--context-parallel-size {size} does not divide --tokens-per-block {block_size}, which it splits"
        return None

    def _pipeline_fault(self, size: int) -> str | None:
        if size <= self._most_stages:
            return None
        layers = len(self._spec.decoder.layers)
        most = self._most_stages
        return f"--pipeline-parallel-size is {size}, but the model's {layers} layers make at most {most} stages"

    def _ranks_fault(self, degrees: Degrees) -> str | None:
        ranks = degrees.ranks
        expert_ranks = degrees.stage_ranks * degrees.data
        if ranks > MOST_RANKS:
            return f"the parallel sizes multiply to {ranks} ranks, and a worker can have {MOST_RANKS}"
        if ranks % self._options.nnodes:
            return f"--nnodes {self._options.nnodes} does not divide the worker's number of ranks, which is {ranks}"
        if expert_ranks > self._most_expert_ranks:
            return f"--enable-expert-parallel cannot deal {self._most_expert_ranks} experts to {expert_ranks} ranks"
        return None


def _check_partition(spec: ModelSpec, counts: tuple[int, ...]) -> None:
    layers = len(spec.decoder.layers)
    possible = possible_starts(spec.decoder)
    impossible = [start for start in accumulate(counts[:-1]) if start not in possible]
    if sum(counts) != layers:
        fault = f"has {sum(counts)} layers, and the model has {layers}"
    elif impossible and impossible[0] > spec.decoder.last_cache_writer:
        fault = f"starts a stage at layer {impossible[0]}, after the last one that writes to the cache"
    elif impossible:
        fault = f"starts a stage at layer {impossible[0]}, which parts a layer from an earlier one that it reads"
    else:
        return
    even = ",".join(str(len(stage)) for stage in stage_layers(spec.decoder, len(counts)))
    raise TransomError(f"--pipeline-layer-partition {fault}; {even} would work")


def _as_flags(degrees: Degrees, options: WorkerOptions) -> str:
    """A whole layout, so that it can be copied as it stands."""
    flags = [f"{flag} {size}" for flag, size in zip(_FLAGS, degrees, strict=True) if size > 1]
    if flags and options.enable_expert_parallel:
        flags.append("--enable-expert-parallel")
    if options.nnodes > 1:
        flags.append(f"--nnodes {options.nnodes}")
    return " ".join(flags) or "a single rank"
