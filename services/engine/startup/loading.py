"""Sizes a worker from its options, and loads its model."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch

from transom import TransomError
from transom.proto.identity import model_scope
from transom.proto.workers import RoleName
from transom.services.engine.execution.graphs import recorder_for
from transom.services.engine.execution.input_buffers import InputBuffers
from transom.services.engine.execution.model_runner import ModelRunner, allocate_host_pool, allocate_pool
from transom.services.engine.offload.block_copier import BlockCopier
from transom.services.engine.offload.disk import DiskStore
from transom.services.engine.options import Share, WorkerOptions
from transom.services.engine.scheduler import Scheduler
from transom.services.engine.startup import devices, memory, sizing
from transom.services.kernels.batch import LayerSlot
from transom.services.kvcache.layout import Layout
from transom.services.kvcache.manager import CacheManager
from transom.services.models.config import read_spec
from transom.services.models.loader import Loader
from transom.services.models.loading.checkpoint import Checkpoint
from transom.services.models.loading.shard import Shard
from transom.services.models.loading.weights import Weights, fingerprint
from transom.services.models.ranks import Ranks
from transom.services.models.spec import ModelSpec
from transom.transceiver.ucx.link import UcxLink
from transom.transceiver.ucx.staging import StagingBuffers

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 2.0
FEWEST_LOGIT_ROWS = 32


@dataclass(frozen=True)
class Task:
    """What each of a worker's ranks is to load."""

    role: RoleName
    checkpoint: Checkpoint
    options: WorkerOptions
    max_model_len: int | None = None
    share: Share = field(default_factory=Share)
    loopback_only: bool = True
    secret: bytes = b""


@dataclass(frozen=True)
class LoadedRank:
    spec: ModelSpec
    runner: ModelRunner
    capacity: sizing.Capacity


@dataclass(frozen=True)
class LoadedModel(LoadedRank):
    scheduler: Scheduler
    identity: dict[str, str]


def load_rank(task: Task, ranks: Ranks) -> LoadedRank:
    spec, options, kv_only = read_spec(task.checkpoint.folder), task.options, task.role == "context"
    share = task.share if task.share.devices else Share(0, options.rank_devices())
    device = devices.choose_device(options.device, share, ranks)
    dtype_name = sizing.dtype_name(spec, options)
    dtype: torch.dtype = getattr(torch, dtype_name)
    backend_name = devices.choose_backend(options.backend, device, dtype, spec.head_size, spec.latent)
    on_gpu = device.type == "cuda"
    layout, limits = sizing.layout_for(spec, options), sizing.limits_for(options, on_gpu)
    cache_bytes: int | None = options.kv_cache_size
    if cache_bytes is None and not on_gpu:
        cache_bytes = sizing.DEFAULT_KV_CACHE_BYTES
    # Whatever can be checked is, before the weights are fetched.
    longest = sizing.capacity_for(
        spec, options, task.max_model_len, sys.maxsize if cache_bytes is None else cache_bytes, on_gpu
    ).max_model_len

    weights = Weights(task.checkpoint.weight_files())
    log.info("loading %d layers as %s on %s, %s backend", len(spec.windows), dtype_name, device, backend_name)
    with _reporting_lack_of_memory(device):
        devices.enter_device(device)
        ranks.join(device)
        backend = devices.create_backend(backend_name, device, dtype, options.threads or devices.share_of_cores(share))
        loader = Loader(Shard(spec, weights, backend, dtype, ranks), longest)
        decoder = loader.load(_with_progress(layout.slots), kv_only)
        log.info("warming up; kernels are compiled on the first start, and cached")
        staging, logit_rows = InputBuffers(device), max(limits.sequences, FEWEST_LOGIT_ROWS)
        trial = ModelRunner(decoder, allocate_pool(layout, 1, dtype, device), staging, logit_rows)
        trial.run(memory.trial_step([1, 2], layout, kv_only))
        if cache_bytes is None:
            used = memory.measure(trial, memory.trial_step(memory.fullest_batch(limits, longest), layout, kv_only))
            workers = devices.ranks_on_gpu(device.index, share, torch.cuda.device_count())
            cache_bytes = ranks.least(memory.cache_bytes_left(used, options.gpu_memory_fraction, workers), device)

    capacity = sizing.capacity_for(spec, options, task.max_model_len, cache_bytes, on_gpu)
    runner = ModelRunner(decoder, allocate_pool(layout, capacity.pages, dtype, device), staging, logit_rows)
    runner.block_copier = BlockCopier(
        runner.pool, allocate_host_pool(layout, _host_pages(options, layout), runner.pool), ranks
    )
    if backend_name == "triton" and not (kv_only or options.no_cuda_graphs):
        runner.record_graphs(layout, limits.sequences, recorder_for(device))
    return LoadedRank(spec, runner, capacity)


def load_model(task: Task, ranks: Ranks) -> LoadedModel:
    """The first rank, which also keeps the books."""
    loaded, options = load_rank(task, ranks), task.options
    spec, runner, capacity, layout = loaded.spec, loaded.runner, loaded.capacity, loaded.capacity.layout
    length, mebibytes = capacity.max_model_len, capacity.pages * layout.page_bytes * ranks.count / 2**20
    log.info("KV cache of %.1f MiB; requests may have %d tokens", mebibytes, length)
    log.info("%s", capacity.describe_scratch())
    if length < spec.length_limit(task.max_model_len):
        log.warning("the KV cache's size limits requests to %d of the model's %d tokens", length, spec.max_positions)
    weights = fingerprint(task.checkpoint.weight_files())
    identity = {**spec.identity(), "dtype": sizing.dtype_name(spec, options), "weights": weights}
    cache = CacheManager(
        layout,
        capacity.pages,
        reuse=not options.no_block_reuse,
        scratch=capacity.why_no_scratch is None,
        host_pages=_host_pages(options, layout),
        disk_bytes=options.disk_cache_size // ranks.count,
    )
    if options.disk_cache_path:
        disk = DiskStore(options.disk_cache_path, task.role, model_scope(identity), layout, ranks.count)
        runner.block_copier.disk = disk
        cache.tiers.adopt(disk.entries())
        runner.block_copier.make(cache.take_moves())
        log.info("the disk cache in %s has %d blocks", disk.folder, len(cache.tiers.disk))
    scheduler = Scheduler(cache, sizing.limits_for(options, runner.pool.is_cuda))
    return LoadedModel(spec, runner, capacity, scheduler, identity)


def open_link(task: Task, loaded: LoadedRank, rank: int) -> UcxLink:
    pool, capacity = loaded.runner.pool, loaded.capacity
    pages = pool.view(torch.uint8).flatten(2, 3)
    buffers = allocate_pool(capacity.layout, capacity.staging_pages(), pool.dtype, pool.device)
    buffers = buffers.view(torch.uint8).flatten(1)
    if not pool.is_cuda:
        staging = StagingBuffers(buffers.numpy())
        return UcxLink(pages.numpy(), task.loopback_only, secret=task.secret, rank=rank, staging=staging)
    staging = StagingBuffers(buffers, devices.copier(pool.device))
    return UcxLink(pages, task.loopback_only, partial(devices.enter_device, pool.device), task.secret, rank, staging)


def _host_pages(options: WorkerOptions, layout: Layout) -> int:
    return options.host_cache_size // (layout.page_bytes * options.tensor_parallel_size)


@contextmanager
def _reporting_lack_of_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise TransomError(
            f"{device} has no room for the weights and one step; free it, raise --tensor-parallel-size, "
            "or lower --max-num-tokens or --max-batch-size"
        ) from None


def _with_progress(slots: list[LayerSlot]) -> Iterator[LayerSlot]:
    """Log lines rather than a bar, since several workers may share a terminal."""
    reported_at = time.monotonic()
    for loaded, slot in enumerate(slots):
        if time.monotonic() - reported_at > PROGRESS_SECONDS:
            reported_at = time.monotonic()
            log.info("loaded %d of %d layers", loaded, len(slots))
        yield slot
