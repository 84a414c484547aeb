"""What fits in a KV cache, from a model's config and the options alone. Workers and `transom plan` both use this."""

from bisect import bisect_right
from dataclasses import dataclass

from transom import TransomError
from transom.services.engine.options import WorkerOptions
from transom.services.engine.scheduler import Limits
from transom.services.kvcache.layout import Layout
from transom.services.models.spec import ModelSpec

DEFAULT_KV_CACHE_BYTES = 2 << 30
MOST_STAGING_BYTES = 64 << 20
_ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Capacity:
    layout: Layout
    pages: int
    max_model_len: int
    tokens_per_step: int
    why_no_scratch: str | None

    def unhindered_tokens(self, has_scratch: bool) -> int:
        """The longest prompt that is sure to be prefilled in steps of full size. Longer ones get smaller steps."""

        def pages(tokens: int) -> int:
            return self.layout.prefill_pages(tokens, self.tokens_per_step, has_scratch)

        return bisect_right(range(1, self.max_model_len), self.pages, key=pages)

    def staging_pages(self) -> int:
        """For transfers with a worker that has smaller blocks. They are beside the pool."""
        layout, size = self.layout, self.layout.tokens_per_block
        pages = sum(
            min(self.max_model_len, (group.window or self.max_model_len) + size) // size * group.pages_per_block
            for group in layout.groups
        )
        return max(1, min(pages, MOST_STAGING_BYTES // layout.page_bytes))

    def describe_scratch(self) -> str:
        without = self.unhindered_tokens(False)
        if self.why_no_scratch:
            return f"scratch reuse is off, since {self.why_no_scratch}; prefill is at full speed up to {without} tokens"
        with_it = self.unhindered_tokens(True)
        return f"scratch reuse is on; prefill is at full speed up to {with_it} tokens with it, and {without} without"


def dtype_name(spec: ModelSpec, options: WorkerOptions) -> str:
    if (name := spec.checkpoint_dtype if options.dtype == "auto" else options.dtype) not in _ITEM_BYTES:
        raise TransomError(f"the checkpoint's dtype {name} is not supported; choose one with --dtype")
    return name


def layout_for(spec: ModelSpec, options: WorkerOptions) -> Layout:
    """Of one rank."""
    spec.check_ranks(options.tensor_parallel_size)
    item_bytes, heads = _ITEM_BYTES[dtype_name(spec, options)], max(1, spec.kv_heads // options.tensor_parallel_size)
    return Layout(
        spec.windows, heads, spec.head_size, item_bytes, options.tokens_per_block, is_latent=bool(spec.latent)
    )


def weight_bytes(spec: ModelSpec, options: WorkerOptions) -> int:
    """Of one rank, once loaded."""
    return spec.parameters(options.tensor_parallel_size) * _ITEM_BYTES[dtype_name(spec, options)]


def limits_for(options: WorkerOptions, on_gpu: bool) -> Limits:
    tokens_per_step = options.max_num_tokens or (8192 if on_gpu else 512)
    sequences = min(options.max_batch_size or (256 if on_gpu else 64), tokens_per_step)
    return Limits(tokens_per_step, sequences, options.max_concurrent_transfers, options.transfer_timeout)


def capacity_for(
    spec: ModelSpec, options: WorkerOptions, max_model_len: int | None, cache_bytes: int, on_gpu: bool
) -> Capacity:
    layout, wanted = layout_for(spec, options), spec.length_limit(max_model_len)
    pages, tokens_per_step = cache_bytes // layout.page_bytes, limits_for(options, on_gpu).tokens_per_step
    if (fitting := layout.longest_sequence(pages, wanted)) < (max_model_len or 2):
        raise TransomError(
            f"the KV cache holds a sequence of {fitting} tokens, and {wanted} need "
            f"{layout.peak_pages(wanted) * layout.page_bytes} bytes; raise --kv-cache-size or lower --max-model-len"
        )
    return Capacity(layout, pages, fitting, tokens_per_step, _why_no_scratch(layout, options, wanted, tokens_per_step))


def _why_no_scratch(layout: Layout, options: WorkerOptions, longest: int, tokens_per_step: int) -> str | None:
    windows = [group.window for group in layout.groups if group.window is not None and group.window < longest]
    obstacle = None
    if not windows:
        obstacle = "no layer has a window that is shorter than a request"
    elif options.transfer_all_blocks:
        obstacle = "--transfer-all-blocks needs the blocks outside the windows"
    match options.swa_scratch_reuse:
        case "off":
            return "--swa-scratch-reuse is off"
        case "on" if obstacle:
            raise TransomError(f"--swa-scratch-reuse on cannot work, since {obstacle}; use auto")
        case "auto" if not obstacle and tokens_per_step < min(windows) + layout.tokens_per_block - 1:
            return "no step is long enough to pass a window"
    return obstacle
