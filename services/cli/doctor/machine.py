"""Checks this machine: its devices, its shared memory, and a real UCX transfer between two processes.

Each check imports torch and UCX for itself, so that a broken installation is a finding rather than a traceback.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

from transom import TransomError
from transom.services.cli.doctor.findings import Finding, transfer_finding

ENOUGH_SHARED_BYTES = 1 << 30
_TRANSFER_PAGES = 256
_PAGE_BYTES = 256 << 10


def check_machine() -> Iterator[Finding]:
    # Each check, with the fix to suggest if it raises.
    checks: list[tuple[Callable[[], Iterator[Finding]], str]] = [
        (_check_devices, "reinstall torch for this machine's CUDA driver, or its CPU build"),
        (_check_shared_memory, "mount a tmpfs at /dev/shm"),
        (_check_ucx, "correct or unset the UCX_ variables, or reinstall ucxx-cu13"),
    ]
    for check, fix in checks:
        try:
            yield from check()
        except (TransomError, ImportError, OSError, RuntimeError) as error:
            yield Finding("problem", str(error), fix)


def _check_devices() -> Iterator[Finding]:
    import torch

    cores = len(os.sched_getaffinity(0))
    yield Finding("ok", f"torch {torch.__version__}, with {cores} CPU cores")
    if torch.cuda.device_count():
        yield from _check_gpus()
    elif Path("/dev/nvidiactl").exists():
        fix = "install a CUDA 13 build of torch and a driver of 580 or later, and check CUDA_VISIBLE_DEVICES"
        yield Finding("problem", "this machine has an NVIDIA driver, but torch sees no GPU", fix)
    else:
        yield Finding("ok", "there is no GPU, so workers use the cpu backend")


def _check_gpus() -> Iterator[Finding]:
    import torch

    gpus = torch.cuda.device_count()
    for index in range(gpus):
        free_bytes, total_bytes = torch.cuda.mem_get_info(index)
        name = torch.cuda.get_device_name(index)
        yield Finding("ok", f"cuda:{index} is {name}, with {free_bytes >> 30} of {total_bytes >> 30} GiB free")
    if gpus > 1 and not torch.cuda.can_device_access_peer(0, 1):
        fix = "pick GPUs that `nvidia-smi topo -p2p r` marks OK"
        yield Finding("warning", "cuda:0 and cuda:1 cannot copy directly", fix)
    compilers = (os.environ.get("CC", "gcc"), "clang")
    has_compiler = any(shutil.which(compiler) for compiler in compilers)
    if not find_spec("triton") or not has_compiler:
        yield Finding("problem", "the triton backend needs triton and a C compiler", "install triton and gcc")


def _check_shared_memory() -> Iterator[Finding]:
    free_bytes = shutil.disk_usage("/dev/shm").free
    if free_bytes < ENOUGH_SHARED_BYTES:
        fix = "run the container with --shm-size 1g"
        yield Finding("warning", f"/dev/shm has only {free_bytes >> 20} MiB free", fix)
    else:
        yield Finding("ok", f"/dev/shm has {free_bytes >> 30} GiB free")


def _check_ucx() -> Iterator[Finding]:
    devices = _transfer_devices()

    from transom.services.cli.bench.link import Workload, time_transfer
    from transom.transceiver.ucx.link import describe_ucx

    seconds, transport = time_transfer(Workload(_TRANSFER_PAGES, _PAGE_BYTES), devices)
    version, transports = describe_ucx()
    yield Finding("ok", f"UCX {version} at {_loaded_ucx_library()}, with {', '.join(transports)}")

    has_infiniband = any(Path("/sys/class/infiniband").glob("*"))
    uses_infiniband = any(name.startswith(("rc_", "dc_")) for name in transports)
    if has_infiniband and not uses_infiniband:
        fix = "see InfiniBand in docs/deploy.md"
        yield Finding("warning", "this machine has InfiniBand, and this UCX does not use it", fix)

    gigabytes_per_second = _TRANSFER_PAGES * _PAGE_BYTES / seconds / 1e9
    text = f"between two processes here, pages move at {gigabytes_per_second:.1f} GB/s over {transport}"
    yield transfer_finding(text, [transport])


def _transfer_devices() -> tuple[str, str]:
    """Choose the sender's and the receiver's device: two GPUs, or else the only one, or else the CPU."""
    import torch

    match torch.cuda.device_count():
        case 0:
            return "cpu", "cpu"
        case 1:
            return "cuda:0", "cuda:0"
        case _:
            return "cuda:0", "cuda:1"


def _loaded_ucx_library() -> str | None:
    mapped_files = Path("/proc/self/maps").read_text()
    match = re.search(r"/\S*libucp\S*", mapped_files)
    return match[0] if match else None
