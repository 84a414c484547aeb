"""Sizes a worker from its options, and loads its model."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from transom import TransomError
from transom.services.engine import devices, memory
from transom.services.engine.graphs import recorder_for
from transom.services.engine.options import Share, WorkerOptions
from transom.services.engine.runner import Runner, allocate_pool
from transom.services.engine.scheduler import Limits, Scheduler
from transom.services.engine.staging import Staging
from transom.services.kernels.batch import LayerSlot
from transom.services.kvcache.layout import Layout
from transom.services.kvcache.manager import CacheManager
from transom.services.models.checkpoint import Checkpoint
from transom.services.models.config import read_spec
from transom.services.models.loader import Loader
from transom.services.models.spec import ModelSpec
from transom.services.models.weights import Weights, fingerprint

log = logging.getLogger(__name__)

DEFAULT_KV_CACHE_BYTES = 2 << 30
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
    dtype = devices.choose_dtype(options.dtype, spec.checkpoint_dtype)
    backend_name = devices.choose_backend(options.backend, device, dtype, spec.head_size)
    layout = Layout(spec.windows, spec.kv_heads, spec.head_size, dtype.itemsize, options.tokens_per_block)
    limits = _limits(options, device)
    cache_bytes: int | None = options.kv_cache_size
    if cache_bytes is None and device.type == "cpu":
        cache_bytes = DEFAULT_KV_CACHE_BYTES
    # A size that is known already is checked before the weights are fetched.
    longest = spec.length_limit(max_model_len)
    if cache_bytes is not None:
        longest = _length_limit(spec, layout, cache_bytes // layout.page_bytes, max_model_len)

    files = checkpoint.weight_files()
    dtype_name = str(dtype).removeprefix("torch.")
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

    pages = cache_bytes // layout.page_bytes
    length = _length_limit(spec, layout, pages, max_model_len)
    runner = Runner(decoder, allocate_pool(layout, pages, dtype, device), staging, logit_rows)
    if backend_name == "triton" and not (kv_only or options.no_cuda_graphs):
        runner.record_graphs(layout, limits.sequences, recorder_for(device))
    log.info("KV cache of %.1f MiB; requests may have %d tokens", pages * layout.page_bytes / 2**20, length)
    if length < spec.length_limit(max_model_len):
        log.warning("the KV cache's size limits requests to %d of the model's %d tokens", length, spec.max_positions)
    identity = {**spec.identity(), "dtype": dtype_name, "weights": fingerprint(files)}
    return LoadedModel(spec, runner, Scheduler(CacheManager(layout, pages), limits), length, identity)


def _limits(options: WorkerOptions, device: torch.device) -> Limits:
    tokens_per_step = options.max_num_tokens or (512 if device.type == "cpu" else 8192)
    sequences = min(options.max_batch_size or (64 if device.type == "cpu" else 256), tokens_per_step)
    return Limits(tokens_per_step, sequences, options.max_concurrent_transfers)


@contextmanager
def _reporting_lack_of_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise TransomError(
            f"{device} has no room for the weights and one step; free it, or lower --max-num-tokens or --max-batch-size"
        ) from None


def _length_limit(spec: ModelSpec, layout: Layout, pages: int, requested: int | None) -> int:
    wanted = spec.length_limit(requested)
    fitting = layout.longest_sequence(pages, wanted)
    if fitting < (requested or 2):
        needed = layout.peak_pages(wanted) * layout.page_bytes
        raise TransomError(
            f"the KV cache holds a sequence of {fitting} tokens, and {wanted} need {needed} bytes; "
            "raise --kv-cache-size or lower --max-model-len"
        )
    return fitting


def _with_progress(slots: list[LayerSlot]) -> Iterator[LayerSlot]:
    """Log lines rather than a bar, since several workers may share a terminal."""
    reported_at = time.monotonic()
    for loaded, slot in enumerate(slots):
        if time.monotonic() - reported_at > PROGRESS_SECONDS:
            reported_at = time.monotonic()
            log.info("loaded %d of %d layers", loaded, len(slots))
        yield slot
