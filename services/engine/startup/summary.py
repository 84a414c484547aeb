"""What a worker logs about itself as it starts: its parallel layout, and what its caches have room for."""

import logging

from transom.services.engine.options import WorkerOptions
from transom.services.engine.speculation.config import SpeculativeConfig
from transom.services.engine.startup import sizing
from transom.services.engine.startup.speculation.finding import FoundDrafter
from transom.services.kvcache.layout import Layout
from transom.services.models.spec import ModelSpec
from transom.transceiver.sharding import Degrees

log = logging.getLogger(__name__)


def log_layout(spec: ModelSpec, options: WorkerOptions) -> None:
    degrees = options.degrees
    if degrees.ranks == 1:
        return
    sizes = " x ".join(f"{size} {kind}" for kind, size in reversed(degrees._asdict().items()) if size > 1)
    machines = f" on {options.nnodes} machines" if options.nnodes > 1 else ""
    experts = ", with whole experts on each" if options.enable_expert_parallel else ""
    log.info("%d ranks%s: %s%s", degrees.ranks, machines, sizes, experts)
    if degrees.pipeline > 1:
        for stage, layers in enumerate(sizing.stages_for(spec, options)):
            log.info("stage %d has %s, on %s", stage, describe_layers(layers), _describe_ranks(degrees, stage))


def describe_layers(layers: range) -> str:
    return f"layer {layers[0]}" if len(layers) == 1 else f"layers {layers[0]}-{layers[-1]}"


def _describe_ranks(degrees: Degrees, stage: int) -> str:
    ranks = [str(rank) for rank in range(degrees.ranks) if degrees.place_of(rank).stage == stage]
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(ranks)}"


def log_capacity(spec: ModelSpec, options: WorkerOptions, capacity: sizing.Capacity, max_model_len: int | None) -> None:
    """`max_model_len` is what was asked for."""
    length = capacity.max_model_len
    degrees = options.degrees
    mebibytes = capacity.pages * capacity.layout.page_bytes * degrees.replica_ranks / 2**20
    kv_type = "" if capacity.layout.kv_element is None else f" in {capacity.layout.kv_element}"
    for_whom = f" for each of {degrees.data} replicas" if degrees.data > 1 else ""
    shared = f", shared out among {degrees.replica_ranks} ranks" if degrees.replica_ranks > 1 else ""
    log.info("KV cache of %.1f MiB%s%s%s; requests may have %d tokens", mebibytes, kv_type, for_whom, shared, length)
    log.info("%s", capacity.describe_scratch())
    for remark in capacity.describe_states():
        log.info("%s", remark)
    for warning in capacity.warnings() + _tier_warnings(options, capacity.layout):
        log.warning("%s", warning)
    if length < spec.length_limit(max_model_len):
        log.warning("the KV cache's size limits requests to %d of the model's %d tokens", length, spec.max_positions)


def log_speculation(
    config: SpeculativeConfig | None, drafter: FoundDrafter | None, layout: Layout, kv_only: bool
) -> None:
    if config is None:
        return
    name = "prompt lookup" if drafter is None else drafter.describe()
    if kv_only:
        log.info("prefills also fill the KV of %s", name)
    else:
        log.info("speculating with %s, up to %d drafts at a time", name, config.num_speculative_tokens)
    if drafter is not None:
        block_bytes = sum(group.used_bytes for group in layout.groups if group.spec.is_draft)
        log.info("the drafter's KV takes %d bytes of each rank for a token", block_bytes // layout.tokens_per_block)


def _tier_warnings(options: WorkerOptions, layout: Layout) -> list[str]:
    """A prefix's KV is of no use without its state, so a tier that is too small for one keeps nothing worthwhile."""
    degrees = options.degrees
    state_bytes = layout.fixed_pages * layout.page_bytes * degrees.replica_ranks
    in_each = f" in each of {degrees.data} replicas" if degrees.data > 1 else ""
    sizes = {
        "--host-cache-size": options.host_cache_size,
        "--disk-cache-size": options.disk_cache_size if options.disk_cache_path else 0,
    }
    return [
        f"{flag} has no room for a snapshot, which takes {state_bytes} bytes{in_each}"
        for flag, size in sizes.items()
        if 0 < size < state_bytes * degrees.data
    ]
