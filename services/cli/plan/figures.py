"""Sizes two workers as they would size themselves, but without weights or a device."""

from typing import Any

from transom import TransomError
from transom.proto.identity import difference
from transom.proto.precision import link_dtype
from transom.proto.workers import RoleName
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup import sizing
from transom.services.engine.startup.parallelism import check_parallelism
from transom.services.kvcache.layout import Layout
from transom.services.models.config import read_spec
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.models.spec import ModelSpec
from transom.services.models.weight_sizes import parameter_count, rope_bytes
from transom.services.server.options import ServerOptions
from transom.transceiver.parts import Geometry
from transom.transceiver.sharding import Sharding
from transom.transceiver.traffic import pair_bytes

USUAL_LENGTHS = (512, 2048, 8192, 32768, 131072)

Plan = dict[str, Any]
"""What `--json` prints. The tables show the same figures. Those at the top are the generation worker's."""


def make_plan(
    model: str, server: ServerOptions, context_options: WorkerOptions, options: WorkerOptions, lengths: tuple[int, ...]
) -> Plan:
    spec = read_spec(find_checkpoint(model, server.revision).folder, by_type_alone=True)
    capacity = _capacity(spec, options, server.max_model_len)
    try:
        check_parallelism(spec, context_options, "context")
        context_capacity = _capacity(spec, context_options, max_model_len=None)
    except TransomError as error:
        raise TransomError(f"for the context worker, {error}") from None
    fault = difference(_paired_options(spec, options), _paired_options(spec, context_options))
    if fault:
        raise TransomError(f"the context worker cannot pair with the generation worker: its {fault}")

    layout = capacity.layout
    on_link = link_dtype(
        context_options.kv_cache_dtype, options.kv_cache_dtype, options.transfer_dtype, context_options.transfer_dtype
    )
    link_layout = sizing.layout_for(spec, options.model_copy(update={"kv_cache_dtype": on_link}))
    sender = context_capacity.layout.sharding
    max_prompt_tokens = capacity.max_model_len - 1
    if not lengths:
        shorter = [length for length in USUAL_LENGTHS if length < max_prompt_tokens]
        lengths = (*shorter, max_prompt_tokens)
    return {
        "model": model,
        "parameters": parameter_count(spec),
        "dtype": sizing.dtype_name(spec, options),
        "quantization": sizing.quantization_name(spec, options),
        "kv_cache_dtype": options.kv_cache_dtype,
        "transfer_dtype": on_link,
        "tensor_parallel_size": options.tensor_parallel_size,
        "weight_bytes": sizing.weight_bytes(spec, options),
        "rope_bytes": rope_bytes(spec, capacity.max_model_len),
        "staging_bytes": capacity.staging.size_bytes,
        "kv_cache_bytes": capacity.pages * layout.page_bytes,
        "tokens_per_block": layout.tokens_per_block,
        "page_bytes": layout.page_bytes,
        "groups": [
            {
                "window": group.label,
                "layers": sum(group.spec in layer.caches for layer in spec.decoder.layers),
                "caches": group.caches,
                "block_bytes": group.pages_per_block * layout.page_bytes,
                "unused_block_bytes": group.unused_bytes,
                "transfer_block_bytes": _average_block_bytes(geometry, layout.sharding),
            }
            for group, geometry in zip(layout.groups, link_layout.geometries, strict=True)
        ],
        "max_prompt_tokens": max_prompt_tokens,
        "max_positions": spec.max_positions,
        "remarks": [*capacity.describe_states(), *capacity.warnings(), capacity.describe_scratch()],
        "scratch_reuse": capacity.why_no_scratch is None,
        "lengths": [_figures_at_length(capacity, length, link_layout, sender) for length in lengths],
        "context": _worker_figures(spec, "context", context_options, context_capacity, server.max_model_len),
        "generation": _worker_figures(spec, "generation", options, capacity, server.max_model_len),
    }


def _paired_options(spec: ModelSpec, options: WorkerOptions) -> dict[str, str]:
    return {"dtype": sizing.dtype_name(spec, options), "quantization": options.quantization or "unset"}


def _capacity(spec: ModelSpec, options: WorkerOptions, max_model_len: int | None) -> sizing.Capacity:
    cache_bytes = sizing.DEFAULT_KV_CACHE_BYTES if options.kv_cache_size is None else options.kv_cache_size
    return sizing.capacity_for(spec, options, max_model_len, cache_bytes, on_gpu=options.device.startswith("cuda"))


def _worker_figures(
    spec: ModelSpec, role: RoleName, options: WorkerOptions, capacity: sizing.Capacity, max_model_len: int | None
) -> Plan:
    degrees = options.degrees
    stages = sizing.stages_for(spec, options)
    longest = min(capacity.max_model_len, spec.length_limit(max_model_len))
    beside_weights = {
        "kv_cache_bytes": capacity.pages * capacity.layout.page_bytes,
        "rope_bytes": rope_bytes(spec, longest),
        "staging_bytes": capacity.staging.size_bytes,
    }
    ranks = []
    for rank, weight_bytes in enumerate(sizing.weight_bytes_by_rank(spec, options, kv_only=role == "context")):
        stage = degrees.place_of(rank).stage
        ranks.append(
            {
                "rank": rank,
                "machine": rank // options.local_ranks,
                "replica": rank // degrees.replica_ranks,
                "stage": stage,
                "first_layer": stages[stage].start,
                "layers": len(stages[stage]),
                "weight_bytes": weight_bytes,
                **beside_weights,
                "memory_bytes": weight_bytes + sum(beside_weights.values()),
            }
        )
    sizes = {f"{kind}_parallel_size": size for kind, size in degrees._asdict().items()}
    return {
        **sizes,
        "enable_expert_parallel": options.enable_expert_parallel,
        "max_prompt_tokens": longest - 1,
        "ranks": ranks,
    }


def _average_block_bytes(geometry: Geometry, sharding: Sharding) -> int:
    """On the link. Blocks may differ in how many entries end in them, in a cycle of `tokens_per_row` blocks."""
    blocks = geometry.spec.tokens_per_row
    return geometry.blocks_bytes(sharding, sharding, range(blocks), blocks * sharding.tokens_per_block) // blocks


def _figures_at_length(capacity: sizing.Capacity, tokens: int, on_link: Layout, sender: Sharding) -> Plan:
    layout = capacity.layout
    concurrent_requests = 0
    if tokens <= capacity.max_model_len:
        concurrent_requests = capacity.pages // layout.peak_pages(tokens)

    # A context worker prefills all but the last token of a prompt.
    prefilled = tokens - 1
    live = pair_bytes(on_link.geometries, sender, layout.sharding, layout.live_blocks(prefilled), prefilled)
    of_all_blocks = pair_bytes(on_link.geometries, sender, layout.sharding, layout.all_blocks(prefilled), prefilled)
    return {
        "tokens": tokens,
        "concurrent_requests": concurrent_requests,
        "cache_bytes": layout.peak_pages(tokens) * layout.page_bytes,
        "unused_bytes": layout.unused_bytes(tokens),
        "transfer_bytes": live.total(),
        "transfer_bytes_all_blocks": of_all_blocks.total(),
        "pairs": [
            {"context_rank": sending, "generation_rank": receiving, "bytes": size}
            for (sending, receiving), size in sorted(live.items())
        ],
    }
