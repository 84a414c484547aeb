"""Sizes a worker from its options, and loads its model."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from transom import TransomError
from transom.services.engine import devices, memory, sizing
from transom.services.engine.disk import DiskStore
from transom.services.engine.graphs import recorder_for
from transom.services.engine.mover import Mover
from transom.services.engine.options import Share, WorkerOptions
from transom.services.engine.runner import Runner, allocate_host_pool, allocate_pool
from transom.services.engine.scheduler import Scheduler
from transom.services.engine.staging import Staging
from transom.services.kernels.batch import LayerSlot
from transom.services.kvcache.keys import model_scope
from transom.services.kvcache.manager import CacheManager
from transom.services.models.checkpoint import Checkpoint
from transom.services.models.config import read_spec
from transom.services.models.loader import Loader
from transom.services.models.spec import ModelSpec
from transom.services.models.weights import Weights, fingerprint

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 2.0
FEWEST_LOGIT_ROWS = 32


@dataclass(frozen=True)
class LoadedModel:
    spec: ModelSpec
    runner: Runner
    scheduler: Scheduler
    max_model_len: int
    identity: dict[str, str]


def load_model(
    checkpoint: Checkpoint, options: WorkerOptions, max_model_len: int | None, kv_only: bool, share: Share
) -> LoadedModel:
    spec = read_spec(checkpoint.folder)
    device = devices.choose_device(options.device, share)
    dtype_name = sizing.dtype_name(spec, options)
    dtype: torch.dtype = getattr(torch, dtype_name)
    backend_name = devices.choose_backend(options.backend, device, dtype, spec.head_size)
    on_gpu = device.type == "cuda"
    layout, limits = sizing.layout_for(spec, options), sizing.limits_for(options, on_gpu)
    cache_bytes: int | None = options.kv_cache_size
    if cache_bytes is None and not on_gpu:
        cache_bytes = sizing.DEFAULT_KV_CACHE_BYTES
    # Whatever can be checked is, before the weights are fetched.
    longest = sizing.capacity_for(
        spec, options, max_model_len, sys.maxsize if cache_bytes is None else cache_bytes, on_gpu
    ).max_model_len

    files = checkpoint.weight_files()
    log.info("loading %d layers as %s on %s, %s backend", len(spec.windows), dtype_name, device, backend_name)
    with _reporting_lack_of_memory(device):
        devices.enter_device(device)
        backend = devices.create_backend(backend_name, device, dtype, options.threads or devices.share_of_cores(share))
        decoder = Loader(spec, Weights(files), backend, dtype, longest).load(_with_progress(layout.slots), kv_only)
        log.info("warming up; kernels are compiled on the first start, and cached")
        staging, logit_rows = Staging(device), max(limits.sequences, FEWEST_LOGIT_ROWS)
        trial = Runner(decoder, allocate_pool(layout, 1, dtype, device), staging, logit_rows)
        trial.run(memory.trial_step([1, 2], layout, kv_only))
        if cache_bytes is None:
            used = memory.measure(trial, memory.trial_step(memory.fullest_batch(limits, longest), layout, kv_only))
            workers = devices.workers_on_gpu(options.device, share, torch.cuda.device_count())
            cache_bytes = memory.cache_bytes_left(used, options.gpu_memory_fraction, workers)

    capacity = sizing.capacity_for(spec, options, max_model_len, cache_bytes, on_gpu)
    pages, length = capacity.pages, capacity.max_model_len
    runner = Runner(decoder, allocate_pool(layout, pages, dtype, device), staging, logit_rows)
    if backend_name == "triton" and not (kv_only or options.no_cuda_graphs):
        runner.record_graphs(layout, limits.sequences, recorder_for(device))
    log.info("KV cache of %.1f MiB; requests may have %d tokens", pages * layout.page_bytes / 2**20, length)
    log.info("%s", capacity.describe_scratch())
    if length < spec.length_limit(max_model_len):
        log.warning("the KV cache's size limits requests to %d of the model's %d tokens", length, spec.max_positions)
    identity = {**spec.identity(), "dtype": dtype_name, "weights": fingerprint(files)}
    cache = _with_tiers(runner, capacity, options, "context" if kv_only else "generation", model_scope(identity))
    return LoadedModel(spec, runner, Scheduler(cache, limits), length, identity)


def _with_tiers(
    runner: Runner, capacity: sizing.Capacity, options: WorkerOptions, role: str, scope: bytes
) -> CacheManager:
    layout = capacity.layout
    cache = CacheManager(
        layout,
        capacity.pages,
        reuse=not options.no_block_reuse,
        scratch=capacity.why_no_scratch is None,
        host_pages=(host_pages := options.host_cache_size // layout.page_bytes),
        disk_bytes=options.disk_cache_size,
    )
    disk = DiskStore(options.disk_cache_path, role, scope, layout) if options.disk_cache_path else None
    runner.mover = Mover(runner.pool, allocate_host_pool(layout, host_pages, runner.pool), disk)
    if disk is not None:
        cache.tiers.adopt(disk.entries())
        runner.mover.make(cache.take_moves())
        log.info("the disk cache in %s has %d blocks", disk.folder, len(cache.tiers.disk))
    return cache


@contextmanager
def _reporting_lack_of_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise TransomError(
            f"{device} has no room for the weights and one step; free it, or lower --max-num-tokens or --max-batch-size"
        ) from None


def _with_progress(slots: list[LayerSlot]) -> Iterator[LayerSlot]:
    """Log lines rather than a bar, since several workers may share a terminal."""
    reported_at = time.monotonic()
    for loaded, slot in enumerate(slots):
        if time.monotonic() - reported_at > PROGRESS_SECONDS:
            reported_at = time.monotonic()
            log.info("loaded %d of %d layers", loaded, len(slots))
        yield slot
