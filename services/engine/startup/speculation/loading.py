"""Loads a drafter beside its target, on a rank of the last stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from transom import TransomError
from transom.services.engine.execution.drafting.networks import HeadDrafter, ModelDrafter, NetworkDrafter
from transom.services.engine.execution.drafting.passes import DraftPasses, Network
from transom.services.engine.execution.input_buffers import InputBuffers
from transom.services.engine.scheduling.limits import Limits
from transom.services.engine.startup.sizing import Capacity
from transom.services.engine.startup.speculation.finding import FoundDrafter
from transom.services.kvcache.groups import Slot
from transom.services.kvcache.layout import Layout
from transom.services.models.decoder import Decoder, load_decoder
from transom.services.models.drafters.head import Head
from transom.services.models.drafters.loading import drafters_shard, load_head, open_weights
from transom.services.models.drafters.spec import DrafterSpec
from transom.services.models.loading.files.fingerprint import Fingerprinter
from transom.services.models.loading.shard import Shard
from transom.services.models.loading.weights import Weights
from transom.services.models.vision import VisionSpec


@dataclass(frozen=True)
class LoadedDrafter:
    """Its weights outlast the small pool on which a rank warms up."""

    network: Network
    inputs: InputBuffers
    target: Decoder[Any]
    head: Head[Any] | None

    def on_pool(self, views: list[Tensor], layout: Layout, limits: Limits) -> NetworkDrafter:
        passes = DraftPasses(self.network, layout, views, self.inputs)
        head, features = self.head, self.target.features
        if head is None:
            return ModelDrafter(passes, limits)
        assert features is not None
        return HeadDrafter(passes, limits, lambda rows: head.project(features(rows)))


def open_drafter(drafter: FoundDrafter, targets_files: list[Path], fingerprinter: Fingerprinter | None) -> Weights:
    """Fetch the drafter's own files, if it has any, and start to hash them."""
    if drafter.checkpoint is None:
        return open_weights(drafter.spec, targets_files)
    files = drafter.checkpoint.weight_files()
    if fingerprinter is not None:
        fingerprinter.start(files)
    return open_weights(drafter.spec, files)


def feature_rows(limits: Limits, vision: VisionSpec | None) -> int:
    """The most tokens in a pass. The fullest trial step rounds its lengths up, and a tile may exceed the budget."""
    return limits.tokens_per_step + limits.sequences + (0 if vision is None else vision.tokens_per_tile)


def load_drafter(
    spec: DrafterSpec,
    weights: Weights,
    targets_shard: Shard[Any],
    target: Decoder[Any],
    at_most: Capacity,
    device: torch.device,
) -> LoadedDrafter:
    """Beside a target that only makes KV, so does the drafter."""
    slots = at_most.layout.slots[-len(spec.caches) :]
    head = None
    if spec.head is None:
        shard = drafters_shard(targets_shard, spec, weights)
        network = _load_model(spec, shard, slots, at_most.max_model_len, kv_only=target.head is None)
    else:
        head = load_head(targets_shard, target, spec, weights, slots, at_most.max_model_len)
        network = Network(
            head.backend, head.forward, head.greedy, spec.target.vocab_size, spec.model.decoder.hidden_size
        )
    return LoadedDrafter(network, InputBuffers(device), target, head)


def _load_model(
    spec: DrafterSpec, shard: Shard[Any], slots: Sequence[Slot | None], max_length: int, kv_only: bool
) -> Network:
    try:
        decoder = load_decoder(shard, spec.model.decoder, slots, max_length, kv_only)
    except TransomError as error:
        raise TransomError(f"cannot load the drafter: {error}") from None
    # Models with one tokenizer often pad their vocabularies to different sizes.
    shared_ids = min(spec.model.vocab_size, spec.target.vocab_size)
    return Network(
        backend=decoder.backend,
        forward=lambda batch, _, pools: decoder.forward(batch, pools, images=()),
        greedy=lambda hidden: decoder.logits(hidden)[:, :shared_ids].argmax(dim=1).int(),
        vocab_size=shared_ids,
        state_size=0,
    )
