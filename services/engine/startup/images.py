"""Sets a worker up for images: its vision tower, a step that warms that up, and what its pool has room for."""

import logging
from bisect import bisect_right
from dataclasses import replace
from typing import Any

import torch

from transom import TransomError
from transom.proto.images import Tile
from transom.services.engine.execution.tile_encoder import TileCounter, TileEncoder
from transom.services.engine.startup import memory, sizing
from transom.services.engine.step import Step
from transom.services.engine.tiles import ImageSupport, TileRows
from transom.services.kvcache.layout import Layout
from transom.services.models.layers.vision_tower import VisionTower, load_vision_tower
from transom.services.models.loading.shard import Shard
from transom.services.models.vision import VisionSpec

log = logging.getLogger(__name__)


def load_tile_encoder(
    shard: Shard[Any], vision: VisionSpec | None, cache_bytes: int, device: torch.device
) -> TileEncoder | None:
    """Only the first stage loads the tower, and tells the others whether it could. All ranks must call it together."""
    if vision is None:
        return None
    encoder: TileEncoder | None
    if shard.mesh.pipeline.index == 0:
        tower = _load_tower(shard, vision)
        encoder = None if tower is None else TileEncoder(vision, tower, cache_bytes)
    else:
        dtype = shard.backend.activation_dtype
        placeholder = torch.empty(vision.tokens_per_tile, shard.hidden_size, dtype=dtype, device="meta")
        encoder = TileCounter(vision, lambda _: placeholder, cache_bytes)
    return encoder if shard.mesh.worker.min_over_ranks(int(encoder is not None), device) else None


def _load_tower(shard: Shard[Any], vision: VisionSpec) -> VisionTower[Any] | None:
    """A checkpoint whose tower was dropped or cannot be read still serves text."""
    try:
        return load_vision_tower(shard, vision)
    except TransomError as error:
        log.warning("this worker will take no images, since the vision tower cannot be loaded: %s", error)
        return None


def trial_step(vision: VisionSpec, layout: Layout, kv_only: bool) -> Step:
    """A step of one black tile."""
    tokens = slice(0, vision.tokens_per_tile)
    tile = Tile(start=0, tokens=vision.tokens_per_tile, pixels=bytes(vision.tile_bytes), digest=bytes(32))
    step = memory.trial_step([vision.tokens_per_tile], layout, kv_only)
    return replace(step, tiles=(TileRows(tile, tokens, rows=tokens),))


def image_support(vision: VisionSpec, capacity: sizing.Capacity) -> ImageSupport:
    """A chunk shrinks to fit a tight pool, but not to less than a tile whose tokens all see each other."""
    shortest_chunk = vision.tokens_per_tile if vision.is_bidirectional else 1

    def pages(tokens: int) -> int:
        return capacity.layout.prefill_pages(tokens, shortest_chunk, has_scratch=False)

    return ImageSupport(vision, bisect_right(range(1, capacity.max_model_len + 1), capacity.pages, key=pages))
