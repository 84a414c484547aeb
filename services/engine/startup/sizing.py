"""What fits in a KV cache, from a model's config and the options alone. Workers and `transom plan` both use this."""

from bisect import bisect_right
from dataclasses import dataclass
from operator import add
from typing import NamedTuple

from transom import TransomError
from transom.proto.transfer import PACKED_MESSAGE_BYTES
from transom.services.engine.options import WorkerOptions
from transom.services.engine.scheduling.limits import Limits
from transom.services.engine.speculation.config import MOST_DRAFTS
from transom.services.engine.startup.parallelism import check_parallelism
from transom.services.kvcache.layout import Layout
from transom.services.models.adapters.sizes import slot_width
from transom.services.models.drafters.sizes import drafter_bytes
from transom.services.models.drafters.spec import DrafterSpec
from transom.services.models.spec import ModelSpec
from transom.services.models.stages import first_caches, stage_layers
from transom.services.models.vision import VisionSpec
from transom.services.models.weight_sizes import Division, shard_bytes
from transom.transceiver.sharding import Sharding

DEFAULT_KV_CACHE_BYTES = 2 << 30
STAGING_BUFFERS = 8
_SHORTEST_REQUEST = 2  # one token of prompt, and one of answer
_MOST_UNUSED = 1 / 3
_ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


class Staging(NamedTuple):
    """The buffers, beside a rank's pool, through which its link packs and unpacks messages."""

    buffers: int
    buffer_bytes: int

    @property
    def size_bytes(self) -> int:
        return self.buffers * self.buffer_bytes


def staging_for(slice_bytes: int, pool_bytes: int) -> Staging:
    """A buffer holds any message: a packed one or a single slice, but neither can be larger than the pool."""
    largest_message = max(PACKED_MESSAGE_BYTES, slice_bytes)
    return Staging(STAGING_BUFFERS, min(largest_message, pool_bytes))


@dataclass(frozen=True)
class Capacity:
    """The size of one rank's KV cache, and what follows from it for requests."""

    layout: Layout
    pages: int
    max_model_len: int
    tokens_per_step: int
    why_no_scratch: str | None
    """None if scratch reuse is on."""

    def unhindered_tokens(self, has_scratch: bool) -> int:
        """The longest prompt that is sure to be prefilled in steps of full size. Longer ones get smaller steps."""

        def pages(tokens: int) -> int:
            return self.layout.prefill_pages(tokens, self.tokens_per_step, has_scratch)

        return bisect_right(range(1, self.max_model_len), self.pages, key=pages)

    @property
    def staging(self) -> Staging:
        return staging_for(self.layout.largest_slice_bytes, self.pages * self.layout.page_bytes)

    def describe_states(self) -> list[str]:
        """What a request takes before its first token, and so limits the batch."""
        return [
            f"each request and each snapshot takes {_mebibytes(self.layout, group.pages_per_block)} for its "
            f"{group.label}, whatever its length; the cache has room for {self.pages // group.pages_per_block:,}"
            for group in self.layout.fixed_groups
        ]

    def warnings(self) -> list[str]:
        """What works with these options, but badly."""
        layout = self.layout
        found = []
        if self.pages < layout.peak_pages(_SHORTEST_REQUEST) + layout.fixed_pages:
            found.append("no snapshot fits beside a running request, so little will be reused; raise --kv-cache-size")
        # A page is at least as large as a state's matrix, which a short block of KV does not fill.
        for group in layout.target_groups if layout.fixed_groups else ():
            unused = group.unused_bytes / (group.pages_per_block * layout.page_bytes)
            if unused > _MOST_UNUSED and group.spec.can_rewind:
                found.append(f"{unused:.0%} of each '{group.label}' block is unused; raise --tokens-per-block")
        return found

    def describe_scratch(self) -> str:
        without = self.unhindered_tokens(has_scratch=False)
        if self.why_no_scratch:
            return f"scratch reuse is off, since {self.why_no_scratch}; prefill is at full speed up to {without} tokens"
        with_it = self.unhindered_tokens(has_scratch=True)
        return f"scratch reuse is on; prefill is at full speed up to {with_it} tokens with it, and {without} without"


def _mebibytes(layout: Layout, pages: int) -> str:
    return f"{pages * layout.page_bytes / 2**20:.4g} MiB"


def dtype_name(spec: ModelSpec, options: WorkerOptions) -> str:
    name = spec.checkpoint_dtype if options.dtype == "auto" else options.dtype
    if name not in _ITEM_BYTES:
        raise TransomError(f"the checkpoint's dtype {name} is not supported; choose one with --dtype")
    return name


def item_bytes(spec: ModelSpec, options: WorkerOptions) -> int:
    return _ITEM_BYTES[dtype_name(spec, options)]


def quantization_name(spec: ModelSpec, options: WorkerOptions) -> str | None:
    """How the weights are quantized in memory, or None if they are wide."""
    return options.quantization or spec.quantization.describe() or None


def stages_for(spec: ModelSpec, options: WorkerOptions) -> list[range]:
    """The layers of each stage."""
    return stage_layers(spec.decoder, options.pipeline_parallel_size, options.layer_counts)


def sharding_for(spec: ModelSpec, options: WorkerOptions) -> Sharding:
    stage_starts = first_caches(spec.decoder, stages_for(spec, options))
    return Sharding(options.tensor_parallel_size, options.tokens_per_block, options.context_parallel_size, stage_starts)


def layout_for(spec: ModelSpec, options: WorkerOptions) -> Layout:
    """Lay out the pages of one rank, which hold that rank's layers, heads and stripe."""
    check_parallelism(spec, options)
    kv_element = None if options.kv_cache_dtype == "auto" else options.kv_cache_dtype
    try:
        return Layout.for_sharding(spec.caches, sharding_for(spec, options), item_bytes(spec, options), kv_element)
    except ValueError as error:
        raise TransomError(f"the model's cache is not supported: {error}") from None


def vision_for(spec: ModelSpec, options: WorkerOptions) -> VisionSpec | None:
    """The vision tower that a worker loads, if any."""
    return None if options.language_model_only else spec.vision


def weight_bytes(spec: ModelSpec, options: WorkerOptions, drafter: DrafterSpec | None = None) -> int:
    """The size of the weights of the rank that has most, once they are loaded."""
    return max(weight_bytes_by_rank(spec, options, drafter=drafter))


def weight_bytes_by_rank(
    spec: ModelSpec, options: WorkerOptions, kv_only: bool = False, drafter: DrafterSpec | None = None
) -> list[int]:
    item_size = item_bytes(spec, options)
    vision = vision_for(spec, options)
    tower_bytes = 0 if vision is None else vision.parameters(spec.decoder.hidden_size) * item_size
    degrees = options.degrees
    division = Division(degrees, stages_for(spec, options), options.enable_expert_parallel, kv_only)
    sizes = shard_bytes(spec, division, item_size, options.quantization)
    if drafter is not None:
        sizes = list(map(add, sizes, drafter_bytes(drafter, division, item_size, options.quantization)))
    return [size + (tower_bytes if degrees.place_of(rank).stage == 0 else 0) for rank, size in enumerate(sizes)]


def adapter_bytes_by_rank(spec: ModelSpec, options: WorkerOptions, slots: int, kv_only: bool = False) -> list[int]:
    """The size of each rank's adapter slots, but for the kernels' padding."""
    division = Division(options.degrees, stages_for(spec, options), options.enable_expert_parallel, kv_only)
    widths = [slot_width(spec.decoder, division, rank) for rank in range(options.degrees.ranks)]
    return [slots * options.max_lora_rank * width * item_bytes(spec, options) for width in widths]


def limits_for(options: WorkerOptions, on_gpu: bool) -> Limits:
    """The scheduler's limits, with the device's defaults for those that the options leave open."""
    tokens_per_step = options.max_num_tokens or (8192 if on_gpu else 512)
    sequences = options.max_batch_size or (256 if on_gpu else 64)
    sequences = min(sequences, tokens_per_step)
    tiles = 8 if on_gpu else 1  # A CPU takes seconds over each.
    limits = Limits(
        tokens_per_step, sequences, options.max_concurrent_transfers, options.transfer_timeout, tiles_per_step=tiles
    )
    if options.speculative_config is None:
        return limits
    # Every row needs room for its logits, and each size a graph. A full batch gains little from more than two each.
    useful_rows = max(2 * sequences, MOST_DRAFTS * 4)
    wanted_rows = sequences * options.speculative_config.num_speculative_tokens
    return limits._replace(draft_rows=min(wanted_rows, useful_rows, tokens_per_step - sequences))


def capacity_for(
    spec: ModelSpec, options: WorkerOptions, max_model_len: int | None, cache_bytes: int, on_gpu: bool
) -> Capacity:
    """Work out what a KV cache of `cache_bytes` can hold.

    A `max_model_len` that does not fit is refused. Without one, requests are limited to what does fit.
    """
    layout = layout_for(spec, options)
    wanted = spec.length_limit(max_model_len)
    pages = cache_bytes // layout.page_bytes
    fitting = layout.longest_sequence(pages, wanted)
    if fitting < _SHORTEST_REQUEST and layout.fixed_groups:
        least_bytes = layout.peak_pages(_SHORTEST_REQUEST) * layout.page_bytes
        raise TransomError(
            f"the KV cache has {cache_bytes} bytes, and even the shortest request needs {least_bytes}, of which "
            f"{layout.fixed_pages * layout.page_bytes} are its state; raise --kv-cache-size, "
            "--tensor-parallel-size or --pipeline-parallel-size"
        )
    if fitting < (max_model_len or _SHORTEST_REQUEST):
        raise TransomError(
            f"the KV cache holds a sequence of {fitting} tokens, and {wanted} need "
            f"{layout.peak_pages(wanted) * layout.page_bytes} bytes; raise --kv-cache-size or lower --max-model-len"
        )
    tokens_per_step = limits_for(options, on_gpu).tokens_per_step
    return Capacity(layout, pages, fitting, tokens_per_step, _why_no_scratch(layout, options, wanted, tokens_per_step))


def _why_no_scratch(layout: Layout, options: WorkerOptions, longest: int, tokens_per_step: int) -> str | None:
    """Resolve --swa-scratch-reuse. Return the reason that it is off, or None if it is on."""
    if options.swa_scratch_reuse == "off":
        return "--swa-scratch-reuse is off"

    windows = [window for window in layout.windows if window < longest]
    obstacle = None
    if not windows:
        obstacle = "no layer has a window that is shorter than a request"
    elif options.pipeline_parallel_size > 1:
        obstacle = "the stages of a pipeline work on several of a prompt's chunks at once"
    elif options.transfer_all_blocks:
        obstacle = "--transfer-all-blocks needs the blocks outside the windows"

    if options.swa_scratch_reuse == "on":
        if obstacle:
            raise TransomError(f"--swa-scratch-reuse on cannot work, since {obstacle}; use auto")
        return None
    if obstacle is None and tokens_per_step < min(windows) + layout.tokens_per_block - 1:
        return "no step is long enough to pass a window"
    return obstacle
