"""Copies a rank's shard of the model to its device, with its vision tower, drafter and adapter slots."""

import logging
from contextlib import nullcontext
from typing import Any

import torch

from transom.services.engine.execution.tile_encoder import TileEncoder
from transom.services.engine.startup import devices, images, sizing, summary
from transom.services.engine.startup.progress import showing_progress
from transom.services.engine.startup.speculation.loading import LoadedDrafter, feature_rows, load_drafter
from transom.services.engine.startup.task import Placement, Task
from transom.services.models.adapters.device_slots import DeviceSlots
from transom.services.models.decoder import Decoder, load_decoder
from transom.services.models.expert_exchange import ExpertExchange
from transom.services.models.loading.shard import Shard
from transom.services.models.loading.weights import Weights
from transom.services.models.mesh import Mesh
from transom.services.models.spec import ModelSpec

log = logging.getLogger(__name__)


def load_weights(
    task: Task,
    spec: ModelSpec,
    placement: Placement,
    mesh: Mesh,
    at_most: sizing.Capacity,
    weights: Weights,
    drafters_weights: Weights | None,
) -> tuple[Decoder[Any], TileEncoder | None, LoadedDrafter | None]:
    """Copy this rank's shard to its device."""
    device = placement.device
    options = task.options
    layers = sizing.stages_for(spec, options)[mesh.pipeline.index]
    which = f"{len(layers)} layers" if mesh.pipeline.count == 1 else summary.describe_layers(layers)
    form = sizing.quantization_name(spec, options) or sizing.dtype_name(spec, options)
    log.info("loading %s as %s on %s, %s backend", which, form, device, placement.backend_name)
    advise_on_dtype(device, placement.dtype)
    cores = devices.choose_cores(options.threads, placement.share, mesh.worker)
    backend = devices.create_backend(placement.backend_name, device, placement.dtype, cores)
    limits = sizing.limits_for(options, placement.on_gpu)
    vision = sizing.vision_for(spec, options)
    verifies_drafts = options.speculative_config is not None and not task.kv_only
    shard = Shard(
        weights,
        backend,
        placement.dtype,
        mesh.stage,
        spec.decoder.hidden_size,
        at_most.layout.tokens_per_block,
        at_most.layout.kv_element,
        options.quantization,
        mesh,
        options.enable_expert_parallel,
        ExpertExchange() if options.enable_expert_parallel and mesh.data.count > 1 else None,
        most_decode_rows=limits.decode_rows if verifies_drafts else 0,
    )
    # A GPU's memory is all shared out at the start. A CPU can take that of the slots with the first adapter.
    has_slots = options.enable_lora or not placement.on_gpu
    adapters = DeviceSlots(backend, task.max_loras, options.max_lora_rank) if has_slots else None
    with showing_progress("loading weights", weights, task.may_draw) if mesh.worker.index == 0 else nullcontext():
        decoder = load_decoder(
            shard,
            spec.decoder,
            at_most.layout.slots,
            at_most.max_model_len,
            task.kv_only,
            layers,
            task.taps,
            feature_rows(limits, vision),
            adapters,
        )
        encoder = images.load_tile_encoder(shard, vision, options.image_cache_size, device)
    if adapters is not None and options.enable_lora:
        adapters.allocate()
    if task.drafter is None or drafters_weights is None or layers.stop < len(spec.decoder.layers):
        return decoder, encoder, None
    log.info("loading %s", task.drafter.describe())
    return decoder, encoder, load_drafter(task.drafter.spec, drafters_weights, shard, decoder, at_most, device)


def advise_on_dtype(device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "cuda" and dtype == torch.float32:
        log.warning("float32 does not use the GPU's tensor cores; --dtype bfloat16 is faster, in half the memory")
