"""Shows a plan's figures to a person."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from rich.console import Console
from rich.table import Table

from transom.proto.precision import is_exact
from transom.services.cli.plan.figures import Plan

_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_ROLES = ("context", "generation")


def print_tables(plan: Plan, is_default_size: bool) -> None:
    *remarks, scratch = (f"{each[0].upper()}{each[1:]}." for each in plan["remarks"])
    longest = (
        f"The longest prompt has {plan['max_prompt_tokens']:,} tokens, "
        f"of the model's {plan['max_positions']:,} positions."
    )
    console = Console(markup=False, highlight=False)
    console.print(
        _describe_cache(plan, is_default_size),
        "\n".join([_describe_memory(plan), *_describe_drafter(plan["drafter"]), *_describe_adapters(plan)]),
        _describe_roles(plan),
        _groups_table(plan),
        "\n".join([*remarks, longest, scratch]),
        _lengths_table(plan),
    )
    if any(len(plan[role]["ranks"]) > 1 for role in _ROLES):
        console.print(*(_ranks_table(role, plan[role]) for role in _ROLES), _pairs_table(plan))
    elif plan["context"]["max_prompt_tokens"] < plan["max_prompt_tokens"]:
        console.print(f"The context worker takes prompts of only {plan['context']['max_prompt_tokens']:,} tokens.")


def _describe_cache(plan: Plan, is_default_size: bool) -> str:
    note = " (the default on a CPU; for a GPU give --kv-cache-size)" if is_default_size else ""
    size = _format_size(plan["kv_cache_bytes"])
    kv_type = "" if is_exact(plan["kv_cache_dtype"]) else f" in {plan['kv_cache_dtype']}"
    weights = f"{plan['parameters']:,} parameters as {plan['quantization'] or plan['dtype']}"
    return f"{plan['model']}: {weights}, with a KV cache{kv_type} of {size}{note}."


def _describe_memory(plan: Plan) -> str:
    ranks = plan["generation"]["ranks"]
    holder = f"Each of {len(ranks)} ranks" if len(ranks) > 1 else "A worker"
    weights = _format_size(plan["weight_bytes"])
    if any(rank["weight_bytes"] < plan["weight_bytes"] for rank in ranks):
        weights = f"up to {weights}"
    rope = _format_size(plan["rope_bytes"])
    staging = _format_size(plan["staging_bytes"])
    return f"{holder} holds that, {weights} of weights, {rope} of RoPE tables, and {staging} of staging buffers."


def _describe_drafter(drafter: Plan | None) -> list[str]:
    if drafter is None:
        return []
    weights = f"The drafter ({drafter['method']}) has {_format_size(drafter['weight_bytes'])} of those weights"
    lines = [f"{weights}, and a draft reads {drafter['relative_cost']:.1%} as much as a token of the model."]
    if not drafter["kv_is_sent"]:
        lines.append("The context worker lacks this drafter, so a remote prefill leaves its KV empty.")
    return lines


def _describe_adapters(plan: Plan) -> list[str]:
    most = max(rank["adapter_bytes"] for rank in plan["generation"]["ranks"])
    return [f"Slots for adapters take {_format_size(most)} more, by --max-loras and --max-lora-rank."] if most else []


def _describe_roles(plan: Plan) -> str:
    why_fixed = {role: plan[role]["why_role_is_fixed"] for role in _ROLES}
    lines = [f"The {role} worker cannot change role: {why}." for role, why in why_fixed.items() if why]
    if not why_fixed["context"]:
        size = _format_size(plan["context"]["decoding_weight_bytes"])
        lines.append(f"With --fixed-role, a rank that only prefills would leave out up to {size} of the weights.")
    return "\n".join(lines)


def _groups_table(plan: Plan) -> Table:
    on_link = "On the link, to all ranks" if len(plan["generation"]["ranks"]) > 1 else "On the link"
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
    at_once = (
        "Requests at once, in each replica" if plan["generation"]["data_parallel_size"] > 1 else "Requests at once"
    )
    table = Table("Tokens", at_once, "Unused", "Transfer", "With all blocks", "Saving")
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


def _ranks_table(role: str, worker: Plan) -> Table:
    """Ranks that are alike share a row."""
    alike = defaultdict(list)
    for rank in worker["ranks"]:
        layers = _format_numbers(range(rank["first_layer"], rank["first_layer"] + rank["layers"]))
        sizes = (_format_size(rank[f"{part}_bytes"]) for part in ("weight", "kv_cache", "memory"))
        alike[str(rank["machine"]), layers, *sizes].append(rank["rank"])

    title = f"The {role} worker takes prompts of {worker['max_prompt_tokens']:,} tokens"
    table = Table("Ranks", "Machine", "Layers", "Weights of each", "KV cache", "In all", title=title)
    for cells, ranks in alike.items():
        table.add_row(_format_numbers(ranks), *cells)
    return table


def _pairs_table(plan: Plan) -> Table:
    """A sender's receivers share a row if they get equally much."""
    lengths = plan["lengths"]
    by_pair: defaultdict[tuple[int, int], list[int]] = defaultdict(lambda: [0] * len(lengths))
    for column, figures in enumerate(lengths):
        for pair in figures["pairs"]:
            by_pair[pair["context_rank"], pair["generation_rank"]][column] = pair["bytes"]
    alike = defaultdict(list)
    for (sender, receiver), sizes in sorted(by_pair.items()):
        alike[sender, tuple(sizes)].append(receiver)

    title = "From the context worker's ranks to the generation worker's, by tokens"
    table = Table("From", "To each of", *(f"{figures['tokens']:,}" for figures in lengths), title=title)
    for (sender, its_sizes), receivers in alike.items():
        table.add_row(str(sender), _format_numbers(receivers), *map(_format_size, its_sizes))
    return table


def _format_numbers(rising: Iterable[int]) -> str:
    """Such as "0-3, 8"."""
    runs = []
    for _, run in groupby(enumerate(rising), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ", ".join(runs)


def _format_size(size_bytes: int) -> str:
    amount = float(size_bytes)
    for unit in _SIZE_UNITS[:-1]:
        if amount < 1024:
            return f"{amount:.4g} {unit}"
        amount /= 1024
    return f"{amount:.4g} {_SIZE_UNITS[-1]}"
