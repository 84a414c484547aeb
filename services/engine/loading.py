"""Sizes a worker from its options, and loads its model."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from transom import TransomError
from transom.proto.generate import Sampling
from transom.proto.tokens import token_buffer
from transom.services.engine import devices
from transom.services.engine.options import Share, WorkerOptions
from transom.services.engine.runner import Runner, allocate_pool
from transom.services.engine.scheduler import Limits, Scheduler, Sequence
from transom.services.engine.step import build_step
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
    backend_name = devices.choose_backend(options.backend, device)
    layout = Layout(spec.windows, spec.kv_heads, spec.head_size, dtype.itemsize, options.tokens_per_block)
    cache_bytes = DEFAULT_KV_CACHE_BYTES if options.kv_cache_size is None else options.kv_cache_size
    pages = cache_bytes // layout.page_bytes
    length = _length_limit(spec, layout, pages, max_model_len)
    pool = allocate_pool(layout, pages, dtype, device)

    files = checkpoint.weight_files()
    dtype_name = str(dtype).removeprefix("torch.")
    log.info("loading %d layers as %s on %s, %s backend", len(spec.windows), dtype_name, device, backend_name)
    backend = devices.create_backend(backend_name, device, dtype, options.threads or devices.share_of_cores(share))
    decoder = Loader(spec, Weights(files), backend, dtype, length).load(_with_progress(layout.slots), kv_only)
    identity = {**spec.identity(), "dtype": dtype_name, "weights": fingerprint(files)}

    tokens_per_step = options.max_num_tokens or (512 if device.type == "cpu" else 8192)
    sequences = min(options.max_batch_size or (64 if device.type == "cpu" else 256), tokens_per_step)
    limits = Limits(tokens_per_step, sequences, options.max_concurrent_transfers)
    runner, scheduler = Runner(decoder, pool), Scheduler(CacheManager(layout, pages), limits)
    log.info("warming up; kernels are compiled on the first start, and cached")
    _warm_up(runner, scheduler, kv_only)
    log.info("KV cache of %.1f MiB; requests may have %d tokens", pages * layout.page_bytes / 2**20, length)
    return LoadedModel(spec, runner, scheduler, length, identity)


def _length_limit(spec: ModelSpec, layout: Layout, pages: int, requested: int | None) -> int:
    wanted = spec.length_limit(requested)
    fitting = layout.longest_sequence(pages, wanted)
    if fitting < (requested or 2):
        needed = layout.peak_pages(wanted) * layout.page_bytes
        raise TransomError(
            f"the KV cache holds a sequence of {fitting} tokens, and {wanted} need {needed} bytes; "
            "raise --kv-cache-size or lower --max-model-len"
        )
    if fitting < wanted:
        log.warning("--kv-cache-size limits requests to %d of the model's %d tokens", fitting, wanted)
    return fitting


def _with_progress(slots: list[LayerSlot]) -> Iterator[LayerSlot]:
    """Log lines rather than a bar, since several workers may share a terminal."""
    reported_at = time.monotonic()
    for loaded, slot in enumerate(slots):
        if time.monotonic() - reported_at > PROGRESS_SECONDS:
            reported_at = time.monotonic()
            log.info("loaded %d of %d layers", loaded, len(slots))
        yield slot


def _warm_up(runner: Runner, scheduler: Scheduler, kv_only: bool) -> None:
    sequence = Sequence(token_buffer([0]), None if kv_only else Sampling(seed=0))
    scheduler.add(sequence)
    scheduler.admit()
    runner.run(build_step(scheduler.schedule(), scheduler.cache))
    scheduler.finish(sequence)
