"""`transom plan`: what a KV cache would hold, and what a transfer would move."""

import json
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup import sizing
from transom.services.models.config import read_spec
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.server.options import ServerOptions

USUAL_LENGTHS = (512, 2048, 8192, 32768, 131072)


def print_plan(
    model: str, server: ServerOptions, options: WorkerOptions, lengths: tuple[int, ...], as_json: bool
) -> None:
    spec = read_spec(find_checkpoint(model, server.revision).folder, by_type_alone=True)
    cache_bytes = sizing.DEFAULT_KV_CACHE_BYTES if options.kv_cache_size is None else options.kv_cache_size
    capacity = sizing.capacity_for(spec, options, server.max_model_len, cache_bytes, options.device.startswith("cuda"))
    layout, longest = capacity.layout, capacity.max_model_len - 1
    plan: dict[str, Any] = {
        "model": model,
        "dtype": sizing.dtype_name(spec, options),
        "tensor_parallel_size": (ranks := options.tensor_parallel_size),
        "weight_bytes": sizing.weight_bytes(spec, options),
        "staging_bytes": capacity.staging_pages() * layout.page_bytes,
        "kv_cache_bytes": capacity.pages * layout.page_bytes,
        "tokens_per_block": layout.tokens_per_block,
        "groups": [
            {"window": group.label, "layers": group.layers, "block_bytes": group.pages_per_block * layout.page_bytes}
            for group in layout.groups
        ],
        "max_prompt_tokens": longest,
        "scratch_reuse": capacity.why_no_scratch is None,
        "lengths": [
            _at_length(capacity, each, ranks)
            for each in lengths or [*(n for n in USUAL_LENGTHS if n < longest), longest]
        ],
    }
    if as_json:
        return click.echo(json.dumps(plan, indent=2))
    groups = Table("Window", "Layers", f"A block of {layout.tokens_per_block} tokens")
    for group in plan["groups"]:
        groups.add_row(group["window"], str(group["layers"]), _size(group["block_bytes"]))
    requests = Table("Tokens", "Requests at once", "Transfer", "With all blocks", "Saving")
    for row in plan["lengths"]:
        sent, everything = row["transfer_bytes"], row["transfer_bytes_all_blocks"]
        saving = f"{everything / sent:.1f}x" if sent else ""
        requests.add_row(
            f"{row['tokens']:,}", f"{row['concurrent_requests']:,}", _size(sent), _size(everything), saving
        )
    source = " (the default on a CPU; for a GPU give --kv-cache-size)" if options.kv_cache_size is None else ""
    holder = f"Each of {ranks} ranks" if ranks > 1 else "A worker"
    Console(markup=False, highlight=False).print(
        f"{model} as {plan['dtype']}, with a KV cache of {_size(plan['kv_cache_bytes'])}{source}",
        f"{holder} holds that, {_size(plan['weight_bytes'])} of weights, "
        f"and {_size(plan['staging_bytes'])} of staging buffers.",
        groups,
        f"The longest prompt has {longest:,} tokens, of the model's {spec.max_positions:,} positions.\n"
        f"{capacity.describe_scratch().capitalize()}.",
        requests,
    )


def _at_length(capacity: sizing.Capacity, tokens: int, ranks: int) -> dict[str, int]:
    layout = capacity.layout
    return {
        "tokens": tokens,
        "concurrent_requests": capacity.pages // layout.peak_pages(tokens) if tokens <= capacity.max_model_len else 0,
        "transfer_bytes": layout.pages_in(layout.live_blocks(tokens - 1)) * layout.page_bytes * ranks,
        "transfer_bytes_all_blocks": layout.pages_in(layout.all_blocks(tokens - 1)) * layout.page_bytes * ranks,
    }


def _size(size: int) -> str:
    power = min(4, max(0, size.bit_length() - 1) // 10)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
