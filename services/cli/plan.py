"""`transom plan`: what a KV cache would hold, and what a transfer would move."""

import json
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from transom.proto.precision import is_exact, link_dtype
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup import sizing
from transom.services.kvcache.layout import Layout
from transom.services.models.config import read_spec
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.models.spec import ModelSpec
from transom.services.models.weight_sizes import parameter_count, rope_bytes
from transom.services.server.options import ServerOptions
from transom.transceiver.parts import Geometry
from transom.transceiver.sharding import Sharding

USUAL_LENGTHS = (512, 2048, 8192, 32768, 131072)
_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")

Plan = dict[str, Any]
"""What `--json` prints. The tables show the same figures."""


def print_plan(
    model: str,
    server: ServerOptions,
    options: WorkerOptions,
    lengths: tuple[int, ...],
    as_json: bool,
    context_options: WorkerOptions | None = None,
) -> None:
    """Size a worker's KV cache as the worker itself would, but without weights or a device, and print the result."""
    checkpoint = find_checkpoint(model, server.revision)
    spec = read_spec(checkpoint.folder, by_type_alone=True)
    cache_bytes = sizing.DEFAULT_KV_CACHE_BYTES if options.kv_cache_size is None else options.kv_cache_size
    on_gpu = options.device.startswith("cuda")
    capacity = sizing.capacity_for(spec, options, server.max_model_len, cache_bytes, on_gpu)
    plan = _make_plan(model, spec, options, capacity, lengths)
    if as_json:
        click.echo(json.dumps(plan, indent=2))
        return
    remarks = [f"{each[0].upper()}{each[1:]}.\n" for each in capacity.describe_states() + capacity.warnings()]
    Console(markup=False, highlight=False).print(
        _describe_cache(plan, is_default_size=options.kv_cache_size is None),
        _describe_memory(plan),
        _groups_table(plan),
        f"{''.join(remarks)}The longest prompt has {plan['max_prompt_tokens']:,} tokens, "
        f"of the model's {spec.max_positions:,} positions.\n"
        f"{capacity.describe_scratch().capitalize()}.",
        _lengths_table(plan),
    )


def _make_plan(
    model: str, spec: ModelSpec, options: WorkerOptions, capacity: sizing.Capacity, lengths: tuple[int, ...]
) -> Plan:
    layout = capacity.layout
    ranks = options.tensor_parallel_size
    on_link = link_dtype(options.kv_cache_dtype, options.transfer_dtype)
    link_layout = sizing.layout_for(spec, options.model_copy(update={"kv_cache_dtype": on_link}))
    receiver = Sharding(ranks, layout.tokens_per_block)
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
        "tensor_parallel_size": ranks,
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
                "transfer_block_bytes": _average_block_bytes(geometry, receiver),
            }
            for group, geometry in zip(layout.groups, link_layout.geometries, strict=True)
        ],
        "max_prompt_tokens": max_prompt_tokens,
        "scratch_reuse": capacity.why_no_scratch is None,
        "lengths": [_figures_at_length(capacity, length, link_layout, receiver) for length in lengths],
    }


def _average_block_bytes(geometry: Geometry, receiver: Sharding) -> int:
    """On the link. Blocks may differ in how many entries end in them, in a cycle of `tokens_per_row` blocks."""
    blocks = geometry.spec.tokens_per_row
    return geometry.blocks_bytes(receiver, range(blocks), blocks * receiver.tokens_per_block) // blocks


def _figures_at_length(capacity: sizing.Capacity, tokens: int, on_link: Layout, receiver: Sharding) -> dict[str, int]:
    layout = capacity.layout
    concurrent_requests = 0
    if tokens <= capacity.max_model_len:
        concurrent_requests = capacity.pages // layout.peak_pages(tokens)

    # A context worker prefills all but the last token of a prompt.
    prefilled = tokens - 1

    def bytes_of(blocks: list[range]) -> int:
        groups = zip(on_link.geometries, blocks, strict=True)
        return sum(geometry.blocks_bytes(receiver, positions, prefilled) for geometry, positions in groups)

    return {
        "tokens": tokens,
        "concurrent_requests": concurrent_requests,
        "cache_bytes": layout.peak_pages(tokens) * layout.page_bytes,
        "unused_bytes": layout.unused_bytes(tokens),
        "transfer_bytes": bytes_of(layout.live_blocks(prefilled)),
        "transfer_bytes_all_blocks": bytes_of(layout.all_blocks(prefilled)),
    }


def _describe_cache(plan: Plan, is_default_size: bool) -> str:
    note = " (the default on a CPU; for a GPU give --kv-cache-size)" if is_default_size else ""
    size = _format_size(plan["kv_cache_bytes"])
    kv_type = "" if is_exact(plan["kv_cache_dtype"]) else f" in {plan['kv_cache_dtype']}"
    weights = f"{plan['parameters']:,} parameters as {plan['quantization'] or plan['dtype']}"
    return f"{plan['model']}: {weights}, with a KV cache{kv_type} of {size}{note}."


def _describe_memory(plan: Plan) -> str:
    ranks = plan["tensor_parallel_size"]
    holder = f"Each of {ranks} ranks" if ranks > 1 else "A worker"
    weights = _format_size(plan["weight_bytes"])
    rope = _format_size(plan["rope_bytes"])
    staging = _format_size(plan["staging_bytes"])
    return f"{holder} holds that, {weights} of weights, {rope} of RoPE tables, and {staging} of staging buffers."


def _groups_table(plan: Plan) -> Table:
    on_link = "On the link, to all ranks" if plan["tensor_parallel_size"] > 1 else "On the link"
    table = Table(
        "Group", "Layers", f"A block ({plan['tokens_per_block']} tokens, or a whole state)", "Unused", on_link
    )
    for group in plan["groups"]:
        table.add_row(
            group["window"],
            str(group["layers"]),
            _format_size(group["block_bytes"]),
            f"{group['unused_block_bytes'] / group['block_bytes']:.0%}",
            _format_size(group["transfer_block_bytes"]),
        )
    return table


def _lengths_table(plan: Plan) -> Table:
    table = Table("Tokens", "Requests at once", "Unused", "Transfer", "With all blocks", "Saving")
    for row in plan["lengths"]:
        live_bytes = row["transfer_bytes"]
        all_bytes = row["transfer_bytes_all_blocks"]
        saving = f"{all_bytes / live_bytes:.1f}x" if live_bytes else ""
        table.add_row(
            f"{row['tokens']:,}",
            f"{row['concurrent_requests']:,}",
            f"{row['unused_bytes'] / row['cache_bytes']:.0%}",
            _format_size(live_bytes),
            _format_size(all_bytes),
            saving,
        )
    return table


def _format_size(size_bytes: int) -> str:
    amount = float(size_bytes)
    for unit in _SIZE_UNITS[:-1]:
        if amount < 1024:
            return f"{amount:.4g} {unit}"
        amount /= 1024
    return f"{amount:.4g} {_SIZE_UNITS[-1]}"
