"""Checks the GPU path and prints its speed. It needs no network, and each part runs even if another fails."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table

from gpu_check.setting import Setting, is_skipped
from support.layout_pairs import PAIRS

TESTS = Path(__file__).resolve().parent
SOURCE = TESTS.parent / "src"
# A group leaves half a minute of a ten-minute job for starting, and for the table.
SECONDS_FOR_A_GROUP = 570
SLOWDOWN_ON_A_CPU = 4
SECONDS_FOR_A_PAIR = 140


class Part(NamedTuple):
    """Each runs in a process of its own, since a CUDA error spoils the process."""

    function: str
    seconds: int
    """Its time limit, which allows for an empty cache of compiled kernels."""
    arguments: tuple = ()
    """The function's, after the Setting."""
    has_small_version: bool = True


def groups_of(pairs):
    """As many as the pairs need. Each is one part, which has its name. The first one's small version stands for all."""
    size = SECONDS_FOR_A_GROUP // SECONDS_FOR_A_PAIR
    groups = {}
    for number, first in enumerate(range(0, len(pairs), size), start=1):
        part = Part("gpu_check.layouts:check_pairs", SECONDS_FOR_A_GROUP, (pairs[first : first + size],), first == 0)
        groups[f"pairs-{number}"] = {f"pairs-{number}": part}
    return groups


GROUPS = {
    "basics": {
        "kernels": Part("gpu_check.kernels:check_kernels", 150),
        "attention": Part("gpu_check.kernels:time_attention", 75),
        "sampling": Part("gpu_check.sampling:check_sampling", 45),
        "transfer": Part("gpu_check.transfer:time_transfer", 25),
        "restart": Part("gpu_check.restart:check_restart", 60),
        "large": Part("gpu_check.large:check_architectures", 95),
        "ranks": Part("gpu_check.large:check_ranks", 120),
    },
    "serving": {
        "weights": Part("gpu_check.model:build_model", 45),
        "step": Part("gpu_check.model:time_step", 75),
        "request": Part("gpu_check.model:time_request", 145),
        "llama": Part("gpu_check.throughput:time_llama", 135),
        "gpt-oss": Part("gpu_check.throughput:time_gpt_oss", 170),
    },
    "quantized": {
        "products": Part("gpu_check.quantized:check_products", 200),
        "product-speed": Part("gpu_check.quantized:time_products", 120),
        "narrow-kv": Part("gpu_check.kernels:check_narrow_kv", 140),
        "quantized-answers": Part("gpu_check.quantized:check_answers", 110),
    },
    "caches": {
        "variants": Part("gpu_check.kernels:check_variants", 150),
        "scan": Part("gpu_check.recurrent:check_scans", 180),
        "scan-speed": Part("gpu_check.recurrent:time_scans", 90),
        "recurrent-answers": Part("gpu_check.recurrent:check_answers", 150),
    },
    "sparse": {
        "sparse-kernels": Part("gpu_check.sparse:check_kernels", 200),
        "sparse-speed": Part("gpu_check.sparse:time_kernels", 170),
        "sparse-answers": Part("gpu_check.sparse:check_answers", 200),
    },
    "flagships": {
        "flagship-kernels": Part("gpu_check.kernels:check_flagship_kernels", 120),
        "real-widths": Part("gpu_check.large:check_real_widths", 300),
    },
    "stripes": {"stripe-kernels": Part("gpu_check.stripes:check_kernels", 450)},
    "lora": {
        "lora-kernels": Part("gpu_check.lora:check_kernels", 240),
        "lora-speed": Part("gpu_check.lora:time_kernels", 90),
    },
    "speculation": {"drafted-answers": Part("gpu_check.speculation:check_answers", 450)},
    **groups_of(PAIRS),
}
PARTS = {name: part for group in GROUPS.values() for name, part in group.items()}


def parts_named(names):
    """The parts that these groups and parts stand for, in the order in which they run."""
    wanted = {part for name in names or GROUPS for part in GROUPS.get(name, [name])}
    if wanted & {"step", "request"}:
        wanted.add("weights")
    return [name for name in PARTS if name in wanted]


def run_part(name, folder, is_small):
    """Its rows, or None if it failed."""
    environment = os.environ | {"UCX_NET_DEVICES": "lo", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SOURCE), str(TESTS), os.environ.get("PYTHONPATH")]))
    if is_small:
        environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, __file__, name, f"--inside={folder}", *["--cpu"] * is_small]
    limit = PARTS[name].seconds * (SLOWDOWN_ON_A_CPU if is_small else 1)
    started = time.monotonic()
    process = subprocess.Popen(command, env=environment, process_group=0)
    try:
        status = process.wait(limit)
    except subprocess.TimeoutExpired:
        status = "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    rows = None if status else json.loads((folder / "rows.json").read_text())
    verdict = f"FAILED ({status})" if status else verdict_on(rows)
    print(f"{name}: {verdict} in {time.monotonic() - started:.0f} s of {limit}", flush=True)
    return rows


def verdict_on(rows):
    """That of a part which has not failed. One that could check nothing has not passed either."""
    skips = sum(map(is_skipped, rows))
    if not skips:
        return "passed"
    return "skipped" if skips == len(rows) else f"passed {len(rows) - skips} and skipped {skips}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    groups = "; ".join(f"{name} is {' '.join(parts)}" for name, parts in GROUPS.items())
    parser.add_argument("parts", nargs="*", help=f"parts, or groups that take under ten minutes each: {groups}")
    parser.add_argument("--cpu", action="store_true", help="run a tiny version on Triton's interpreter")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - {*PARTS, *GROUPS}:
        parser.error(f"there is no part or group {min(unknown)}")
    if options.inside:
        part = PARTS[options.parts[0]]
        rows = resolve_name(part.function)(Setting(options.inside, options.cpu), *part.arguments)
        (options.inside / "rows.json").write_text(json.dumps(rows))
        return
    if not (options.cpu or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. --cpu runs the same checks at a tiny size, where the speeds mean nothing.")

    names = [name for name in parts_named(options.parts) if PARTS[name].has_small_version or not options.cpu]
    if not names:
        parser.error("those parts have no tiny version; pairs-1 has one")
    with tempfile.TemporaryDirectory() as folder:
        results = {name: run_part(name, Path(folder), options.cpu) for name in names}
    device = "Triton's interpreter: the speeds mean nothing" if options.cpu else torch.cuda.get_device_name()
    table = Table("Measure", "Transom", "Other", "Ratio", "Goal", title=f"{device}; torch {torch.__version__}")
    for rows in filter(None, results.values()):
        for row in rows:
            table.add_row(*row)
    Console(width=140).print(table)
    if failed := [name for name, rows in results.items() if rows is None]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
