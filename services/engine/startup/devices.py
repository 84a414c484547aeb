"""Turns the options' `auto` values into a device, a dtype and a backend."""

import os
import re
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import torch

from transom import TransomError
from transom.services.engine.options import Share
from transom.services.kernels.backend import Backend
from transom.services.kernels.cpu.cores import Cores, FixedCores, SharedCores
from transom.services.kernels.torch.backend import TorchBackend
from transom.services.models.ranks import Ranks
from transom.transceiver.cache_specs import CacheSpec, EntrySpec, KvSpec

LARGEST_TRITON_HEAD = 512
LARGEST_TRITON_LATENT = 512
LARGEST_TRITON_ENTRY = 576
LARGEST_TRITON_INDEXER_KEY = 256


def choose_cores(threads: int | None, share: Share, ranks: Ranks) -> Cores:
    """Resolve --threads. By default the ranks on the machine split its cores equally, and lend those that are idle."""
    total = len(os.sched_getaffinity(0))
    all_ranks = len(share.devices.split(","))
    if threads:
        return FixedCores(min(threads, total))
    # A worker's ranks wait for each other in every layer, so more cores for one of them would gain nothing.
    if share.board is None or ranks.count > 1:
        return FixedCores(max(1, total // all_ranks))
    return SharedCores(share.board, share.place, all_ranks, total)


def choose_device(name: str, share: Share, ranks: Ranks) -> torch.device:
    """Find the device of one rank of a worker whose --device is `name`.

    All GPUs stay visible to every rank, so that UCX can copy between them.
    """
    match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]+))?", name)
    if match is None:
        raise TransomError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    gpus = torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and gpus == 0):
        return torch.device("cpu")

    first_gpu = int(match[1] or 0)
    if first_gpu >= gpus:
        raise TransomError(f"--device is {name}, but torch sees {gpus} GPUs")
    if first_gpu + ranks.count > gpus:
        raise TransomError(
            f"a worker needs a GPU for each rank, and has {ranks.count} ranks on this machine, "
            f"but --device is {name} and torch sees {gpus} GPUs"
        )
    return torch.device("cuda", (_gpu_of(name, share.place) + ranks.index) % gpus)


def ranks_on_gpu(index: int, share: Share, gpus: int) -> int:
    """Count the ranks on this machine that share a GPU's memory."""
    names = share.devices.split(",")
    taken = [_gpu_of(name, place) % gpus for place, name in enumerate(names) if name != "cpu"]
    return taken.count(index)


def _gpu_of(name: str, place: int) -> int:
    """A rank takes the GPU that is named. Otherwise ranks take the GPUs in turn, by their place on the machine."""
    _, _, number = name.partition(":")
    return int(number) if number.isdecimal() else place


def enter_device(device: torch.device) -> None:
    """Make the device's CUDA context current on this thread, which Triton and UCX both go by."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.synchronize(device)  # set_device does nothing for a new thread's default GPU


def choose_backend(name: str, device: torch.device, dtype: torch.dtype, caches: Iterable[CacheSpec | None]) -> str:
    """Resolve --backend, and refuse one that cannot run this model on this device."""
    if name == "auto":
        name = "cpu" if device.type == "cpu" else "triton"
    if name == "cpu" and device.type != "cpu":
        raise TransomError(f"--backend cpu cannot run on --device {device}")
    if name == "triton":
        _check_triton(device, dtype, caches)
    return name


def _check_triton(device: torch.device, dtype: torch.dtype, caches: Iterable[CacheSpec | None]) -> None:
    if find_spec("triton") is None:
        raise TransomError("the triton package is not installed; install it, or use --backend torch")
    for cache in caches:
        if isinstance(cache, KvSpec):
            _check_triton_attention(cache)
        elif isinstance(cache, EntrySpec):
            _check_triton_entries(cache)
    if device.type == "cpu" and dtype == torch.bfloat16:
        raise TransomError("Triton's interpreter multiplies bfloat16 wrongly; use --dtype float32 or float16")


def _check_triton_attention(cache: KvSpec) -> None:
    head_size = cache.head_size
    if cache.is_latent:
        # The latent has a limit of its own, and the limit for a head applies to the rest of the row.
        head_size = cache.rope_size
        latent_size = cache.head_size - cache.rope_size
        if latent_size > LARGEST_TRITON_LATENT:
            raise TransomError(
                f"the triton backend takes latents up to {LARGEST_TRITON_LATENT}, not {latent_size}; "
                "use --backend torch"
            )
    if head_size % 2 or head_size > LARGEST_TRITON_HEAD:
        raise TransomError(
            f"the triton backend takes even head sizes up to {LARGEST_TRITON_HEAD}, not {head_size}; "
            "use --backend torch"
        )


def _check_triton_entries(cache: EntrySpec) -> None:
    largest = LARGEST_TRITON_INDEXER_KEY if cache.is_indexer else LARGEST_TRITON_ENTRY
    if cache.size > largest:
        raise TransomError(
            f"the triton backend takes '{cache.label}' entries up to {largest}, not {cache.size}; use --backend torch"
        )


def create_backend(name: str, device: torch.device, dtype: torch.dtype, cores: Cores) -> Backend[Any]:
    """Only the chosen backend is imported, since Numba and Triton are slow to import and Triton may be absent."""
    torch.set_num_threads(cores.own)
    if name == "cpu":
        from transom.services.kernels.cpu.backend import CpuBackend

        return CpuBackend(dtype, cores)
    if name == "triton":
        if device.type == "cpu":
            os.environ["TRITON_INTERPRET"] = "1"  # read as each kernel is defined
        from transom.services.kernels.triton.backend import TritonBackend, chip_of

        return TritonBackend(device, dtype, chip_of(device))
    return TorchBackend(device, dtype)
