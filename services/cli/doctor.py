"""`transom doctor`: checks this machine, or a running fleet. Each problem comes with its fix."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import click

from transom import TransomError

ENOUGH_SHARED_BYTES = 1 << 30
_PAGES, _PAGE_BYTES = 256, 256 << 10
SLOW_TRANSPORT_FIX = (
    "on one host, give both workers the same PID and IPC namespaces, SYS_PTRACE and all GPUs, and leave UCX_TLS "
    "unset; between hosts, see InfiniBand in docs/deploy.md"
)


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    text: str
    fix: str = ""


def report(findings: Iterable[Finding]) -> None:
    has_problem = False
    for level, text, fix in findings:
        label = click.style(f"{level:<8}", fg={"ok": "green", "warning": "yellow", "problem": "red"}[level])
        click.echo(f"{label}{text}" + (f"\n        Fix: {fix}" if fix else ""))
        has_problem |= level == "problem"
    sys.exit(has_problem)


def check_machine() -> Iterator[Finding]:
    checks: list[tuple[Callable[[], Iterator[Finding]], str]] = [
        (_devices, "reinstall torch for this machine's CUDA driver, or its CPU build"),
        (_shared_memory, "mount a tmpfs at /dev/shm"),
        (_ucx, "correct or unset the UCX_ variables, or reinstall ucxx-cu13"),
    ]
    for check, fix in checks:
        try:
            yield from check()
        except (TransomError, ImportError, OSError, RuntimeError) as error:
            yield Finding("problem", str(error), fix)


def _devices() -> Iterator[Finding]:
    import torch

    yield Finding("ok", f"torch {torch.__version__}, with {len(os.sched_getaffinity(0))} CPU cores")
    if not (gpus := torch.cuda.device_count()):
        if Path("/dev/nvidiactl").exists():
            fix = "install a CUDA 13 build of torch and a driver of 580 or later, and check CUDA_VISIBLE_DEVICES"
            yield Finding("problem", "this machine has an NVIDIA driver, but torch sees no GPU", fix)
        else:
            yield Finding("ok", "there is no GPU, so workers use the cpu backend")
        return
    for index in range(gpus):
        free, total = torch.cuda.mem_get_info(index)
        yield Finding(
            "ok", f"cuda:{index} is {torch.cuda.get_device_name(index)}, with {free >> 30} of {total >> 30} GiB free"
        )
    if gpus > 1 and not torch.cuda.can_device_access_peer(0, 1):
        yield Finding(
            "warning", "cuda:0 and cuda:1 cannot copy directly", "pick GPUs that `nvidia-smi topo -p2p r` marks OK"
        )
    if not find_spec("triton") or not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
        yield Finding("problem", "the triton backend needs triton and a C compiler", "install triton and gcc")


def _shared_memory() -> Iterator[Finding]:
    if (free := shutil.disk_usage("/dev/shm").free) < ENOUGH_SHARED_BYTES:
        yield Finding("warning", f"/dev/shm has only {free >> 20} MiB free", "run the container with --shm-size 1g")
    else:
        yield Finding("ok", f"/dev/shm has {free >> 30} GiB free")


def _ucx() -> Iterator[Finding]:
    import torch

    from transom.services.cli.bench.link import time_transfer
    from transom.transceiver.ucx.link import describe_ucx

    gpus = torch.cuda.device_count()
    seconds, transport = time_transfer(
        _PAGES, _PAGE_BYTES, ("cuda:0", f"cuda:{min(1, gpus - 1)}") if gpus else ("cpu", "cpu")
    )
    (version, transports), library = describe_ucx(), re.search(r"/\S*libucp\S*", Path("/proc/self/maps").read_text())
    yield Finding("ok", f"UCX {version} at {library and library[0]}, with {', '.join(transports)}")
    if any(Path("/sys/class/infiniband").glob("*")) and not any(name.startswith(("rc_", "dc_")) for name in transports):
        yield Finding(
            "warning", "this machine has InfiniBand, and this UCX does not use it", "see InfiniBand in docs/deploy.md"
        )
    speed = (
        f"between two processes here, pages move at {_PAGES * _PAGE_BYTES / seconds / 1e9:.1f} GB/s over {transport}"
    )
    yield Finding("warning", speed, SLOW_TRANSPORT_FIX) if transport == "tcp" else Finding("ok", speed)
