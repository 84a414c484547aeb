"""Sizes two workers as they would size themselves, but without weights or a device."""

from itertools import compress
from operator import sub
from pathlib import Path
from typing import Any, NamedTuple

from transom import TransomError
from transom.proto.identity import difference
from transom.proto.precision import link_dtype
from transom.proto.workers import RoleName
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup import sizing
from transom.services.engine.startup.fixed_role import makes_only_kv, why_role_is_fixed
from transom.services.engine.startup.parallelism import check_parallelism
from transom.services.engine.startup.speculation.finding import check_speculation, find_drafter
from transom.services.kvcache.layout import Layout
from transom.services.models.adapters.reader import read_adapter
from transom.services.models.config import read_spec
from transom.services.models.drafters.sizes import relative_cost
from transom.services.models.drafters.spec import DrafterSpec
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.models.spec import ModelSpec
from transom.services.models.weight_sizes import parameter_count, rope_bytes
from transom.services.server.options import ServerOptions
from transom.transceiver.cache_specs import CacheSpec
from transom.transceiver.parts import Geometry
from transom.transceiver.sharding import Sharding
from transom.transceiver.traffic import pair_bytes

USUAL_LENGTHS = (512, 2048, 8192, 32768, 131072)

Plan = dict[str, Any]
"""What `--json` prints. The tables show the same figures. Those at the top are the generation worker's."""


class _Worker(NamedTuple):
    spec: ModelSpec
    """With its drafter's caches."""
    drafter: DrafterSpec | None
    options: WorkerOptions
    capacity: sizing.Capacity


def make_plan(
    model: str, server: ServerOptions, context_options: WorkerOptions, options: WorkerOptions, lengths: tuple[int, ...]
) -> Plan:
    checkpoint = find_checkpoint(model, server.revision)
    folder = checkpoint.folder
    target = read_spec(folder, by_type_alone=True)
    check_speculation(target, options)
    for module in server.lora_modules:
        if Path(module.path).is_dir():  # A plan may be for other machines' files.
            with module.named_in_errors():
                read_adapter(module.path, checkpoint, target, min(options.max_lora_rank, context_options.max_lora_rank))
    generation = _size_worker(target, folder, options, server.max_model_len)
    spec, drafter, _, capacity = generation
    try:
        check_parallelism(target, context_options, "context")
        context = _size_worker(target, folder, context_options, max_model_len=None)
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
    sender = context.capacity.layout.sharding
    travels = [not group.spec.is_draft or _share_a_drafter(context, generation) for group in layout.groups]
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
        "weight_bytes": sizing.weight_bytes(spec, options, drafter),
        "drafter": drafter and _drafter_figures(generation, drafter, is_sent=all(travels)),
        "rope_bytes": _rope_bytes(generation, capacity.max_model_len),
        "staging_bytes": capacity.staging.size_bytes,
        "kv_cache_bytes": capacity.pages * layout.page_bytes,
        "tokens_per_block": layout.tokens_per_block,
        "page_bytes": layout.page_bytes,
        "groups": [
            {
                "window": group.label,
                "layers": _layers_with(group.spec, generation),
                "caches": group.caches,
                "block_bytes": group.pages_per_block * layout.page_bytes,
                "unused_block_bytes": group.unused_bytes,
                "transfer_block_bytes": _average_block_bytes(geometry, layout.sharding) if is_sent else 0,
            }
            for group, geometry, is_sent in zip(layout.groups, link_layout.geometries, travels, strict=True)
        ],
        "max_prompt_tokens": max_prompt_tokens,
        "max_positions": spec.max_positions,
        "remarks": [*capacity.describe_states(), *capacity.warnings(), capacity.describe_scratch()],
        "scratch_reuse": capacity.why_no_scratch is None,
        "lengths": [_figures_at_length(capacity, length, link_layout, sender, travels) for length in lengths],
        "context": _worker_figures("context", context, server),
        "generation": _worker_figures("generation", generation, server),
    }


def _paired_options(spec: ModelSpec, options: WorkerOptions) -> dict[str, str]:
    return {"dtype": sizing.dtype_name(spec, options), "quantization": options.quantization or "unset"}


def _size_worker(target: ModelSpec, folder: Path, options: WorkerOptions, max_model_len: int | None) -> _Worker:
    found = find_drafter(target, folder, options, by_type_alone=True)
    spec = target if found is None else found.beside(target)
    cache_bytes = sizing.DEFAULT_KV_CACHE_BYTES if options.kv_cache_size is None else options.kv_cache_size
    capacity = sizing.capacity_for(spec, options, max_model_len, cache_bytes, on_gpu=options.device.startswith("cuda"))
    return _Worker(spec, found and found.spec, options, capacity)


def _share_a_drafter(context: _Worker, generation: _Worker) -> bool:
    """As far as the configs tell. Workers also compare the weights."""
    if context.drafter is None or generation.drafter is None:
        return False
    return context.drafter.identity() == generation.drafter.identity()


def _drafter_figures(worker: _Worker, drafter: DrafterSpec, is_sent: bool) -> Plan:
    spec, _, options, _ = worker
    return {
        "method": drafter.method,
        "weight_bytes": sizing.weight_bytes(spec, options, drafter) - sizing.weight_bytes(spec, options),
        "relative_cost": relative_cost(drafter, sizing.item_bytes(spec, options), options.quantization),
        "kv_is_sent": is_sent,
    }


def _layers_with(cache: CacheSpec, worker: _Worker) -> int:
    if worker.drafter is None or not cache.is_draft:
        return sum(cache in layer.caches for layer in worker.spec.decoder.layers)
    return sum(cache in [each.as_draft() for each in layer.caches] for layer in worker.drafter.model.decoder.layers)


def _rope_bytes(worker: _Worker, positions: int) -> int:
    return rope_bytes(worker.spec, positions) + (rope_bytes(worker.drafter.model, positions) if worker.drafter else 0)


def _worker_figures(role: RoleName, worker: _Worker, server: ServerOptions) -> Plan:
    spec, drafter, options, capacity = worker
    degrees = options.degrees
    stages = sizing.stages_for(spec, options)
    longest = min(capacity.max_model_len, spec.length_limit(server.max_model_len))
    beside_weights = {
        "kv_cache_bytes": capacity.pages * capacity.layout.page_bytes,
        "rope_bytes": _rope_bytes(worker, longest),
        "staging_bytes": capacity.staging.size_bytes,
    }
    slots = server.max_loras if options.enable_lora or server.lora_modules else 0
    why_fixed = why_role_is_fixed(spec, options, role)
    kv_only = makes_only_kv(role, why_fixed)
    adapter_bytes = sizing.adapter_bytes_by_rank(spec, options, slots, kv_only)
    weights = sizing.weight_bytes_by_rank(spec, options, kv_only, drafter)
    weights_for_kv = sizing.weight_bytes_by_rank(spec, options, kv_only=True, drafter=drafter)
    ranks = []
    for rank, weight_bytes in enumerate(weights):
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
                "adapter_bytes": adapter_bytes[rank],
                "memory_bytes": weight_bytes + adapter_bytes[rank] + sum(beside_weights.values()),
            }
        )
    sizes = {f"{kind}_parallel_size": size for kind, size in degrees._asdict().items()}
    return {
        **sizes,
        "enable_expert_parallel": options.enable_expert_parallel,
        "why_role_is_fixed": why_fixed or None,
        "decoding_weight_bytes": max(map(sub, weights, weights_for_kv)),
        "max_prompt_tokens": longest - 1,
        "ranks": ranks,
    }


def _average_block_bytes(geometry: Geometry, sharding: Sharding) -> int:
    """On the link. Blocks may differ in how many entries end in them, in a cycle of `tokens_per_row` blocks."""
    blocks = geometry.spec.tokens_per_row
    return geometry.blocks_bytes(sharding, sharding, range(blocks), blocks * sharding.tokens_per_block) // blocks


def _figures_at_length(
    capacity: sizing.Capacity, tokens: int, on_link: Layout, sender: Sharding, travels: list[bool]
) -> Plan:
    """`travels` says for each group whether the context worker has it."""
    layout = capacity.layout
    concurrent_requests = 0
    if tokens <= capacity.max_model_len:
        concurrent_requests = capacity.pages // layout.peak_pages(tokens)

    # A context worker prefills all but the last token of a prompt.
    prefilled = tokens - 1
    geometries = list(compress(on_link.geometries, travels))
    live, of_all_blocks = (
        pair_bytes(geometries, sender, layout.sharding, list(compress(blocks, travels)), prefilled)
        for blocks in (layout.live_blocks(prefilled), layout.all_blocks(prefilled))
    )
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
