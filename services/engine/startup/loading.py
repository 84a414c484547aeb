"""Sizes a worker from its options, and loads its model."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from transom import TransomError
from transom.proto.identity import model_scope
from transom.proto.precision import is_exact
from transom.proto.workers import DrafterInfo, with_drafter
from transom.services.engine.execution.drafting.prompt_lookup import PromptLookup
from transom.services.engine.execution.drafting.runner import SpeculativeRunner
from transom.services.engine.execution.graphs import recorder_for
from transom.services.engine.execution.handover import Handover
from transom.services.engine.execution.input_buffers import InputBuffers
from transom.services.engine.execution.model_runner import ModelRunner, allocate_host_pool, allocate_pool
from transom.services.engine.execution.rendezvous import Rendezvous
from transom.services.engine.execution.sampling.random_sampling import sampling_kernels
from transom.services.engine.execution.sampling.sampler import Sampler
from transom.services.engine.offload.block_copier import BlockCopier
from transom.services.engine.offload.claim_files import ClaimFiles
from transom.services.engine.offload.disk import DiskStore
from transom.services.engine.options import WorkerOptions
from transom.services.engine.scheduling.scheduler import Scheduler
from transom.services.engine.speculation.speculator import Speculation
from transom.services.engine.startup import devices, images, memory, sizing, summary
from transom.services.engine.startup.link_converter import GroupPool, LinkConverter
from transom.services.engine.startup.link_memory import link_memory
from transom.services.engine.startup.progress import showing_progress
from transom.services.engine.startup.speculation.costs import speculation_for
from transom.services.engine.startup.speculation.loading import open_drafter
from transom.services.engine.startup.speculation.trials import DraftingTrials
from transom.services.engine.startup.task import Placement, Task, place
from transom.services.engine.startup.warm_up import WarmUp
from transom.services.engine.startup.weights import load_weights
from transom.services.engine.tiles import ImageSupport
from transom.services.kvcache.layout import Layout
from transom.services.kvcache.manager import CacheManager
from transom.services.kvstore.client import StoreClient
from transom.services.kvstore.opening import open_store
from transom.services.models.config import read_spec
from transom.services.models.decoder import handed_width
from transom.services.models.loading.files.fingerprint import Fingerprinter
from transom.services.models.loading.weights import Weights
from transom.services.models.mesh import Mesh
from transom.services.models.spec import ModelSpec
from transom.transceiver.ucx.link import UcxLink

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedRank:
    """What every rank has: its shard of the model, ready to run, and its KV pool."""

    spec: ModelSpec
    mesh: Mesh
    runner: ModelRunner
    capacity: sizing.Capacity
    speculation: Speculation | None
    task: Task
    """As `Task.checked` has completed it."""


@dataclass(frozen=True)
class LoadedModel(LoadedRank):
    """The first rank, which also schedules for the others and speaks for the worker."""

    scheduler: Scheduler
    identity: dict[str, str]
    images: ImageSupport | None
    drafter: DrafterInfo | None
    store_client: StoreClient | None


def load_rank(
    task: Task,
    rendezvous: Rendezvous,
    fingerprinter: Fingerprinter | None = None,
    drafters_fingerprinter: Fingerprinter | None = None,
) -> LoadedRank:
    """Load one rank's weights, warm up its kernels, and allocate its KV pool. All ranks must call it together.

    A fingerprinter is started as soon as its files have been fetched.
    """
    options = task.options
    spec = read_spec(task.checkpoint.folder)
    spec.check_quantization(options.quantization)
    task = task.checked(spec)
    if task.drafter is not None:
        spec = task.drafter.beside(spec)
    placement = place(task, spec, rendezvous)
    device = placement.device
    cache_bytes: int | None = options.kv_cache_size
    if cache_bytes is None and not placement.on_gpu:
        cache_bytes = sizing.DEFAULT_KV_CACHE_BYTES

    # Check what can be checked before the weights are fetched. On a GPU the cache's size may not be known yet.
    most_bytes = sys.maxsize if cache_bytes is None else cache_bytes
    at_most = sizing.capacity_for(spec, options, task.max_model_len, most_bytes, placement.on_gpu)
    layout = at_most.layout
    limits = sizing.limits_for(options, placement.on_gpu)

    files = task.checkpoint.weight_files()
    if fingerprinter is not None:
        fingerprinter.start(files)
    weights = Weights(files, spec.tensor_names, spec.quantization)
    drafters_weights = task.drafter and open_drafter(task.drafter, files, drafters_fingerprinter)

    if rendezvous.rank == 0:
        summary.log_layout(spec, options)
    with _reporting_lack_of_memory(device):
        devices.enter_device(device)
        mesh = rendezvous.join(device)
        decoder, tile_encoder, drafter = load_weights(task, spec, placement, mesh, at_most, weights, drafters_weights)
        activation_dtype = decoder.backend.activation_dtype
        width = handed_width(spec.decoder, activation_dtype.itemsize, task.taps)
        handover = Handover(mesh, width, activation_dtype, device)
        input_buffers = InputBuffers(device)
        sampler = None
        if mesh.replica.index == 0 and not task.kv_only:
            kernels = sampling_kernels(placement.backend_name, device)
            sampler = Sampler(limits.sequences, spec.vocab_size, device, kernels)

        config = task.speculative_config

        def runner_with(pages: int, max_model_len: int) -> ModelRunner:
            pool = allocate_pool(layout, pages, device)
            parts = (decoder, mesh, handover, layout, pool, placement.dtype, input_buffers, sampler, limits.sequences)
            if config is None:
                runner = ModelRunner(*parts)
            else:
                runner = SpeculativeRunner(*parts, most_drafts=config.num_speculative_tokens)
                if drafter is not None:
                    runner.drafter = drafter.on_pool(runner.views, layout, limits)
                elif sampler is not None:
                    runner.drafter = PromptLookup(config, limits.sequences, max_model_len, device)
            runner.tile_encoder = tile_encoder and tile_encoder.emptied()
            return runner

        log.info("warming up; kernels are compiled on the first start, and cached")
        trials = DraftingTrials(limits, at_most, task.kv_only, config.num_speculative_tokens) if config else None
        # With one page, torch's views would drop the gap between pages, for which kernels are compiled.
        trial_pages = max(2, layout.blank_pages)
        warm_up = WarmUp(runner_with(trial_pages, at_most.max_model_len), limits, at_most, task.kv_only, trials)
        warm_up.run_short_steps()
        if cache_bytes is None:
            # A replica's ranks share one page table, and its replicas one limit on length, so all pools are equal.
            cache_bytes = mesh.worker.min_over_ranks(_profile_cache_bytes(task, placement, warm_up, handover), device)
        elif placement.on_gpu:
            warm_up.run_long_steps()
        # The profile has counted one runner, and prompt lookup's tokens can take gigabytes.
        del warm_up

    capacity = sizing.capacity_for(spec, options, task.max_model_len, cache_bytes, placement.on_gpu)
    runner = runner_with(capacity.pages, capacity.max_model_len)
    host_pool = allocate_host_pool(layout, _host_pages(options, layout), runner.pool)
    runner.block_copier = BlockCopier(runner.pool, host_pool, mesh.replica)
    if placement.backend_name == "triton" and not task.kv_only and not options.no_cuda_graphs:
        runner.record_graphs(layout, limits.decode_rows, recorder_for(device))
    speculation = speculation_for(spec, options, layout, placement.on_gpu, task.drafter) if config else None
    return LoadedRank(spec, mesh, runner, capacity, speculation, task)


def _profile_cache_bytes(task: Task, placement: Placement, warm_up: WarmUp, handover: Handover) -> int:
    """Run the largest steps that the limits allow, and return what they leave of the GPU for this rank's KV cache."""
    used = warm_up.measure()
    sharers = devices.ranks_on_gpu(placement.device.index, placement.share, torch.cuda.device_count())
    # The link's buffers, the cache of images and a full queue of sends come later, so they are not in the measurement.
    later_bytes = warm_up.at_most.staging.size_bytes + handover.held_bytes(warm_up.limits.tokens_per_step)
    if warm_up.runner.tile_encoder is not None:
        later_bytes += warm_up.runner.tile_encoder.most_bytes
    used = used._replace(own=used.own + later_bytes, free=used.free - later_bytes)
    return memory.cache_bytes_left(used, task.options.gpu_memory_fraction, sharers)


def load_model(task: Task, rendezvous: Rendezvous, fingerprinter: Fingerprinter | None = None) -> LoadedModel:
    """Load a replica's first rank, and give it the replica's cache manager, scheduler and identity."""
    options = task.options
    store_client = None if options.kv_store_settings is None else open_store(options.kv_store_settings)
    with fingerprinter or Fingerprinter() as fingerprinter, Fingerprinter() as drafters_fingerprinter:
        loaded = load_rank(task, rendezvous, fingerprinter, drafters_fingerprinter)
        with showing_progress("hashing weights", fingerprinter, task.may_draw and rendezvous.rank == 0):
            fingerprint = fingerprinter.result()
        task = loaded.task
        found = task.drafter
        drafter = found and found.info(
            drafters_fingerprinter.result() if found.checkpoint else fingerprint, options.quantization
        )
    capacity = loaded.capacity
    ranks = loaded.mesh.replica
    if rendezvous.rank == 0:
        summary.log_capacity(loaded.spec, options, capacity, task.max_model_len)
        summary.log_speculation(task.speculative_config, found, capacity.layout, task.kv_only)
    identity = loaded.spec.identity()
    identity["dtype"] = sizing.dtype_name(loaded.spec, options)
    identity["weights"] = loaded.spec.weights_identity(fingerprint, options.quantization)
    cache = CacheManager(
        capacity.layout,
        capacity.pages,
        reuse=not options.no_block_reuse,
        scratch=capacity.why_no_scratch is None,
        host_pages=_host_pages(options, capacity.layout),
        disk_bytes=options.disk_cache_size // options.degrees.ranks,
        retention_share=options.kv_retention_share,
        speculates=loaded.speculation is not None and not task.kv_only,
    )
    if options.disk_cache_path:
        scope = model_scope(with_drafter(identity, drafter))
        disk = DiskStore(options.disk_cache_path, task.role, scope, capacity.layout, ranks.count)
        _attach_disk(disk, cache, loaded.runner.block_copier)
    limits = sizing.limits_for(options, loaded.runner.pool.is_cuda)._replace(adapters=task.max_loras)
    image_support = None
    if loaded.runner.tile_encoder is not None:
        image_support = images.image_support(loaded.runner.tile_encoder.vision, capacity)
        limits = limits._replace(has_indivisible_tiles=image_support.vision.is_bidirectional)
    return LoadedModel(
        loaded.spec,
        loaded.mesh,
        loaded.runner,
        capacity,
        loaded.speculation,
        task,
        Scheduler(cache, limits),
        identity,
        image_support,
        drafter,
        store_client,
    )


def _attach_disk(disk: DiskStore, cache: CacheManager, block_copier: BlockCopier) -> None:
    """Take over the blocks that an earlier run left on disk, and delete those that exceed the quota."""
    block_copier.disk = disk
    cache.tiers.adopt(disk.entries())
    block_copier.make(cache.take_moves())
    ClaimFiles(disk, cache).restore(time.monotonic())
    log.info("the disk cache in %s has %d blocks", disk.folder, len(cache.tiers.disk))


def open_link(task: Task, loaded: LoadedRank, rank: int) -> UcxLink:
    """Allocate a rank's staging buffers, and open its UCX link."""
    pool = loaded.runner.pool
    with _reporting_lack_of_memory(pool.device):
        pool_memory = link_memory(pool, loaded.capacity.staging)
        return UcxLink(pool_memory, task.loopback_only, task.secret, rank, link_converter(task, loaded))


def link_converter(task: Task, loaded: LoadedRank) -> LinkConverter:
    groups = zip(loaded.capacity.layout.groups, loaded.runner.views, strict=True)
    converter = LinkConverter([GroupPool(view, group.kv_format, group.narrow_formats) for group, view in groups])
    if not is_exact(task.options.transfer_dtype):
        converter.start_compiling()
    return converter


def _host_pages(options: WorkerOptions, layout: Layout) -> int:
    return options.host_cache_size // (layout.page_bytes * options.degrees.ranks)


@contextmanager
def _reporting_lack_of_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise TransomError(
            f"{device} has no room for the weights and one step; free it, raise --tensor-parallel-size or "
            "--pipeline-parallel-size, spread a model's experts with --data-parallel-size and "
            "--enable-expert-parallel, or lower --max-num-tokens or --max-batch-size"
        ) from None
