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

import torch
from rich.console import Console
from rich.table import Table

from gpu_check.setting import Setting

SOURCE = Path(__file__).resolve().parent.parent / "src"
# Each runs in a process of its own, since a CUDA error spoils the process.
PARTS = {
    "kernels": ("gpu_check.kernels:check_kernels", 110),
    "attention": ("gpu_check.kernels:time_attention", 55),
    "transfer": ("gpu_check.transfer:time_transfer", 25),
    "restart": ("gpu_check.restart:check_restart", 60),
    "weights": ("gpu_check.model:build_model", 45),
    "step": ("gpu_check.model:time_step", 75),
    "request": ("gpu_check.model:time_request", 145),
    "large": ("gpu_check.large:check_architectures", 90),
    "ranks": ("gpu_check.large:check_ranks", 90),
}
SECONDS_IN_ALL = 470


def run_part(name, folder, is_small, deadline):
    """Its rows, or None if it failed."""
    environment = os.environ | {"UCX_NET_DEVICES": "lo", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SOURCE), os.environ.get("PYTHONPATH")]))
    if is_small:
        environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, __file__, name, f"--inside={folder}", *["--cpu"] * is_small]
    started = time.monotonic()
    process = subprocess.Popen(command, env=environment, process_group=0)
    try:
        status = process.wait(4 * PARTS[name][1] if is_small else min(PARTS[name][1], deadline - started))
    except subprocess.TimeoutExpired:
        status = "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    print(f"{name}: {f'FAILED ({status})' if status else 'passed'} in {time.monotonic() - started:.0f} s", flush=True)
    return None if status else json.loads((folder / "rows.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of: {' '.join(PARTS)}; step and request need weights")
    parser.add_argument("--cpu", action="store_true", help="run a tiny version on Triton's interpreter")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if options.inside:
        rows = resolve_name(PARTS[options.parts[0]][0])(Setting(options.inside, options.cpu))
        (options.inside / "rows.json").write_text(json.dumps(rows))
        return
    if not (options.cpu or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. --cpu runs the same checks at a tiny size, where the speeds mean nothing.")

    deadline = time.monotonic() + SECONDS_IN_ALL
    with tempfile.TemporaryDirectory() as folder:
        results = {name: run_part(name, Path(folder), options.cpu, deadline) for name in options.parts or PARTS}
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
