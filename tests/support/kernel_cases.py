"""Inputs on which a backend's kernels are compared with the torch backend's, on any device."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch

from transom.services.kernels.backend import Attention, Norm
from transom.services.kernels.batch import LayerSlot, flat_batch
from transom.services.kernels.moe import Routing, Scoring
from transom.services.kernels.quantization import kv_rows
from transom.services.kernels.quantization.kv_format import KvFormat
from transom.services.kernels.torch.backend import TorchBackend

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Decodes, then a fresh prompt, a one-token chunk, and chunks on a cached prefix, which cross tiles of every size.
RAGGED = ((0, 1), (70, 71), (299, 300), (0, 37), (8, 9), (150, 290), (63, 65))


@dataclass(frozen=True)
class Shape:
    query_heads: int
    kv_heads: int
    head_size: int
    tokens_per_block: int
    window: int | None
    soft_cap: float | None = None
    rotary: bool = True
    qk_norm: bool = False
    has_sinks: bool = False
    latent_size: int = 0
    kv_element: str | None = None
    """fp8 or int8, for a pool of 8-bit KV."""
    kv_scales: tuple[float, float] | None = None
    is_chunked: bool = False
    rotated: int | None = None
    """How many of a head's elements, if not all."""
    value_norm: bool = False
    scales_queries: bool = False
    stores_kv: bool = True
    projects_values: bool = True
    has_gate: bool = False
    """Then `qkv` ends with as many heads again as there are queries."""
    image_tokens: int = 0
    """Unless 0, every other run of this many positions sees all of itself that is in the step."""
    page_gap: int = 0
    """Items between the pool's pages."""
    uses_scratch: bool = False
    """Then half of the page table's entries name their place as a scratch slot."""
    has_wide_tail: bool = True
    """Whether 8-bit KV keeps what follows a latent in 16 bits."""

    @property
    def qkv_width(self):
        projected_sides = self.stores_kv * (self.sides - (not self.projects_values))
        return ((1 + self.has_gate) * self.query_heads + projected_sides * self.kv_heads) * self.head_size

    def first_key(self, position):
        if self.window is None:
            return 0
        return position // self.window * self.window if self.is_chunked else max(0, position + 1 - self.window)

    @property
    def kv_format(self):
        wide_tail = self.head_size - self.latent_size if self.latent_size and self.has_wide_tail else 0
        return self.kv_element and KvFormat(self.kv_element, self.head_size, wide_tail)

    @property
    def sides(self):
        return 1 if self.latent_size else 2


SHAPES = {
    "full": Shape(2, 2, 64, 32, None, rotary=False),
    "narrow-window": Shape(2, 1, 32, 4, 10, qk_norm=True),
    "wide-window": Shape(2, 1, 128, 16, 200, soft_cap=2.0),
    "largest-head": Shape(2, 1, 256, 8, 64, qk_norm=True),
    "uneven-sizes": Shape(6, 2, 80, 256, 100, soft_cap=30.0, qk_norm=True),
    "window-of-one": Shape(1, 1, 32, 64, 1),
    "sinks": Shape(2, 1, 64, 16, 128, has_sinks=True),
    "latent": Shape(2, 1, 48, 8, None, latent_size=40),
}
# What only some families have. Chunks and images divide neither blocks nor tiles, and are both smaller and larger.
VARIANTS = {
    "short-chunks": Shape(2, 1, 32, 4, 10, is_chunked=True, qk_norm=True, scales_queries=True),
    "long-chunks": Shape(2, 1, 32, 16, 270, is_chunked=True, page_gap=48, uses_scratch=True),
    "partial-rope": Shape(4, 2, 80, 8, None, qk_norm=True, rotated=24, has_gate=True, page_gap=16),
    "keys-as-values": Shape(2, 1, 512, 8, None, qk_norm=True, value_norm=True, projects_values=False),
    "value-norm": Shape(2, 2, 32, 32, 50, qk_norm=True, value_norm=True, rotary=False, scales_queries=True),
    "shared-kv": Shape(2, 1, 32, 8, 50, qk_norm=True, stores_kv=False, uses_scratch=True),
    "small-images": Shape(2, 1, 32, 8, None, image_tokens=7),
    "images-beyond-the-window": Shape(1, 1, 32, 8, 20, image_tokens=140),
}
# What only `store` sees of sparse attention: DeepSeek V4's window, whose norms span the latent, and an indexer's keys.
_WINDOW = Shape(9, 1, 48, 8, 10, qk_norm=True, latent_size=40, uses_scratch=True)
_INDEXER = Shape(3, 1, 42, 8, None, latent_size=34, has_wide_tail=False)
LATENT_VARIANTS = {
    "normed-window": _WINDOW,
    "normed-window-fp8": replace(_WINDOW, kv_element="fp8"),
    "indexer-fp8": replace(_INDEXER, kv_element="fp8"),
    "indexer-int8": replace(_INDEXER, kv_element="int8", page_gap=16),
}
DEEPSEEK = Shape(70, 1, 576, 32, None, latent_size=512)
# Published models' heads, which between them have most of the variants.
GEMMA_4 = Shape(16, 2, 512, 32, None, qk_norm=True, value_norm=True, projects_values=False)
QWEN_3_5 = Shape(32, 2, 256, 32, None, qk_norm=True, rotated=64, has_gate=True)
LLAMA_4 = Shape(40, 8, 128, 32, 8192, is_chunked=True, qk_norm=True, scales_queries=True)
# One long context among short ones, all decoding.
LOPSIDED = ((3, 4), (2000, 2001), (130, 131), (700, 701))
# Each with its number of experts. Between them they have sizes that are no power of two.
ROUTINGS = {
    "gpt-oss": (32, Routing(4, Scoring.SOFTMAX, groups=1, top_groups=1, renormalize=True, scale=1.0)),
    "deepseek-v2": (60, Routing(6, Scoring.SOFTMAX, groups=3, top_groups=2, renormalize=False, scale=16.0)),
    "deepseek-v3": (256, Routing(8, Scoring.SIGMOID, groups=8, top_groups=4, renormalize=True, scale=2.5)),
    "nemotron-3": (512, Routing(22, Scoring.SIGMOID, groups=1, top_groups=1, renormalize=True, scale=5.0)),
    "llama-4": (16, Routing(1, Scoring.SIGMOID, groups=1, top_groups=1, renormalize=False, scale=1.0)),
}
ROW_CASES = list(product((64, 1152, 2100), (False, True), (False, True)))


def few_spans(shape):
    """As few tokens as will do, for the interpreter. Two decodes lie on the two sides of a chunk's end.

    The first prefill crosses that end, or holds an image that crosses tiles. It also has keys that need no mask.
    """
    long = (140, 280) if shape.image_tokens > 128 else (262, 275)
    return [(269, 270), (270, 271), long, (5, 12)]


def paged_inputs(shape, spans, backend, slot=LayerSlot(1, 2, 1, 1)):  # noqa: B008
    """A layer, a batch and a pool. Pages are scattered, and only the slots that the batch may read are not NaN."""
    device = backend.device
    block = shape.tokens_per_block
    size = shape.head_size
    firsts = [shape.first_key(start) for start, _ in spans]
    counts = np.array([(end - 1) // block + 1 - first // block for first, (_, end) in zip(firsts, spans, strict=True)])
    table = np.random.default_rng(0).permutation(counts.sum() * slot.pages_per_block).astype(np.int32)
    offsets = np.zeros((slot.group + 1, len(spans)), np.int32)
    offsets[slot.group] = (counts.cumsum() - counts - np.array(firsts) // block) * slot.pages_per_block
    pool = torch.full(
        (len(table), shape.kv_heads, slot.layer + 1, shape.sides, block, size),
        torch.nan,
        dtype=backend.dtype,
        device=device,
    )
    for offset, first, (start, end) in zip(offsets[slot.group], firsts, spans, strict=True):
        cached = np.arange(first, start if shape.stores_kv else end)
        pages = table[offset + cached // block * slot.pages_per_block + slot.column]
        pool[pages, :, slot.layer, :, cached % block] = random(backend, len(cached), shape.kv_heads, shape.sides, size)
    if shape.kv_format:
        pool = narrowed(pool, shape.kv_format)
    pool = spread_out(pool, shape.page_gap)
    if shape.uses_scratch:
        table = np.where(table % 2, ~(table * (slot.layer + 1) + slot.layer), table)

    tokens = np.zeros(sum(end - start for start, end in spans), np.int32)
    starts, ends = np.array(list(spans), np.int32).T
    batch = flat_batch(tokens, starts, ends - starts, np.empty(0, np.int32), offsets, table)
    if shape.image_tokens:
        runs = batch.positions // shape.image_tokens
        image_ends = np.minimum((runs + 1) * shape.image_tokens, ends[batch.sequence_of_token])
        batch = replace(batch, visible_ends=np.where(runs % 2, image_ends, batch.positions + 1))
    batch = batch.converted(lambda a: torch.from_numpy(a).to(device))
    angles = torch.randn(ends.max(), (shape.rotated or size - shape.latent_size) // 2, device=device)
    norms = [random_norm(backend, size) if shape.qk_norm else None for _ in "qk"]
    rotation = torch.cat([angles.cos(), angles.sin()], 1) if shape.rotary else None
    sinks = 3 * torch.randn(shape.query_heads, device=device) if shape.has_sinks else None
    scoring = (shape.window, shape.query_heads, size**-0.5, shape.soft_cap)
    layer = Attention(slot, *scoring, rotation, *norms, sinks, shape.latent_size, shape.kv_format, shape.kv_scales)
    layer = replace(
        layer,
        is_chunked=shape.is_chunked,
        key_norm=layer.key_norm if shape.stores_kv else None,
        value_norm=random_norm(backend, size) if shape.value_norm else None,
        query_scales=0.5 + torch.rand(ends.max(), device=device) if shape.scales_queries else None,
        stores_kv=shape.stores_kv,
        projects_values=shape.projects_values,
    )
    return layer, batch, pool


def spread_out(pool, gap):
    """A copy of the pool with `gap` unwritten items after each page."""
    pages = pool.new_full((len(pool), pool[0].numel() + gap), torch.nan if pool.is_floating_point() else 0xFF)
    return pages[:, : pool[0].numel()].view(pool.shape).copy_(pool)


def narrowed(pool, kv_format):
    """The pool as 8-bit KV, whose rows differ in scale. The slots that were NaN are NaN in every part."""
    rows = torch.full((*pool.shape[:-1], kv_format.row_bytes), 0xFF, dtype=torch.uint8, device=pool.device)
    is_written = ~pool[..., 0].isnan()
    values = pool[is_written]
    rows[is_written] = kv_rows.encode(values * (0.25 + torch.rand_like(values[:, :1])), kv_format)
    return rows


def random(backend, *size):
    return torch.randn(size, device=backend.device).to(backend.dtype)


def random_norm(backend, width, has_bias=False):
    weight, bias = 0.3 * torch.randn(2, width, device=backend.device)
    return Norm(1 + weight, bias.clone() if has_bias else None, 1e-2)


def reference_for(backend):
    torch.manual_seed(0)
    return TorchBackend(backend.device, backend.dtype)


def assert_close(actual, expected, equal_nan=False):
    tolerance = TOLERANCES[expected.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=equal_nan)


def assert_same_kv(actual, expected, kv_format, dtype):
    """Compare pools. Backends round RoPE differently, so in 8 bits a few elements may fall on a neighbouring code."""
    if kv_format is None:
        assert_close(actual, expected, equal_nan=True)
        return
    is_written = (expected != 0xFF).any(dim=-1)
    assert (actual[~is_written] == 0xFF).all()
    ours, theirs = (kv_rows.decode(pool[is_written], kv_format) for pool in (actual, expected))
    peaks = theirs.abs().amax(dim=-1, keepdim=True)
    errors = (ours - theirs).abs() / peaks
    assert errors.max() < {"fp8": 1 / 8, "int8": 1 / 100}[kv_format.element]
    assert (errors > TOLERANCES[dtype]).float().mean() < 0.01


def check_store(backend, shape, spans=RAGGED):
    """Returns the arguments of `attend`."""
    reference = reference_for(backend)
    layer, batch, pool = paged_inputs(shape, spans, backend)
    qkv = random(backend, len(batch.tokens), shape.qkv_width)
    own_pool = spread_out(pool, shape.page_gap)
    queries = reference.store(qkv, layer, batch, pool).contiguous()
    assert_close(backend.store(qkv, layer, batch, own_pool), queries)
    assert_same_kv(own_pool, pool, layer.kv_format, backend.dtype)
    return queries, layer, batch, pool


def check_store_and_attend(backend, shape, spans=RAGGED):
    arguments = check_store(backend, shape, spans)
    assert_close(backend.attend(*arguments), reference_for(backend).attend(*arguments))


def expanded_inputs(backend, shape, spans, key_size, value_size):
    """The arguments of `store_latents`, and the two stacks of `attend_expanded`."""
    layer, batch, pool = paged_inputs(shape, spans, backend)
    heads, latent_size = shape.query_heads, shape.latent_size
    queries = random(backend, len(batch.tokens), heads, key_size + shape.head_size - latent_size)
    cached = random(backend, len(batch.tokens), shape.head_size)
    keys = random(backend, heads, latent_size, key_size) / key_size**0.5
    values = random(backend, heads, value_size, latent_size) / latent_size**0.5
    stacks = [backend.stack(heads, lambda head, each=each: [each[head]], None) for each in (keys, values)]
    return (queries, cached, layer, batch, pool), stacks


def check_expanded(backend, shape, spans=RAGGED, key_size=12, value_size=20):
    """Compare MLA's expanded form with the torch backend's absorbed one."""
    reference = reference_for(backend)
    (queries, cached, layer, batch, pool), (keys, values) = expanded_inputs(backend, shape, spans, key_size, value_size)
    absorbed = torch.einsum("thk,hlk->thl", queries[..., :key_size].float(), keys.weights.float())
    qkv = torch.cat([torch.cat([absorbed, queries[..., key_size:]], dim=2).flatten(1), cached], dim=1)
    expected_pool = pool.clone()
    absorbed_queries = reference.store(qkv, layer, batch, expected_pool)
    latents = reference.attend(absorbed_queries, layer, batch, expected_pool)
    expected = torch.einsum("thl,hvl->thv", latents.unflatten(1, (shape.query_heads, -1)), values.weights.float())

    backend.store_latents(queries, cached, layer, batch, pool)
    assert_same_kv(pool, expected_pool, layer.kv_format, backend.dtype)
    attended = backend.attend_expanded(queries[batch.decodes :], keys, values, layer, batch, expected_pool)
    assert_close(attended, expected[batch.decodes :].flatten(1).to(backend.dtype))


def check_norm(backend, width, has_bias, has_update):
    reference = reference_for(backend)
    x = random(backend, 3, width) + 1
    norm = random_norm(backend, width, has_bias)
    own_x = x.clone()
    update = random(backend, 3, width) if has_update else None
    assert_close(backend.norm(own_x, norm, update), reference.norm(x, norm, update))
    assert own_x.equal(x)


def check_activation(backend, width, is_gelu, gated):
    reference = reference_for(backend)
    x = 3 * random(backend, 3, 2 * width if gated else width)
    activations = ["gelu_tanh"] if is_gelu else ["silu", "relu2"]
    if gated and not is_gelu:
        activations.append("clamped")
    for activation in activations:
        expected = reference.activate(x.float(), activation, gated).to(x.dtype)
        assert_close(backend.activate(x, activation, gated), expected)


def check_elementwise(backend, width):
    reference = reference_for(backend)
    x, update, wider = (3 * random(backend, 3, columns) for columns in (width, width, 2 * width + 5))
    for logits in (wider, update, torch.randn(3, 1, device=backend.device)):
        assert_close(backend.gate(x, logits), reference.gate(x, logits))
    expected = reference.activate_times(x.float(), "gelu_tanh", wider.float(), width).to(x.dtype)
    assert_close(backend.activate_times(x, "gelu_tanh", wider, width), expected)
    assert backend.concatenate([x, wider, update]).equal(torch.cat([x, wider, update], dim=1))
    own_x = x.clone()
    backend.add(own_x, update, 0.3)
    reference.add(x, update, 0.3)
    assert_close(own_x, x)


def stack_inputs(backend, lengths, has_bias, outputs=150, inputs=100):
    """The arguments of `Backend.stack`, and those of `multiply_runs` for runs of these lengths."""
    weights = random(backend, len(lengths), outputs, inputs) / 10
    bias = random(backend, len(lengths), outputs)
    starts = torch.tensor([0, *np.cumsum(lengths)], dtype=torch.int32, device=backend.device)
    stack = (len(lengths), lambda run: [weights[run]], bias if has_bias else None)
    runs = (random(backend, sum(lengths), inputs), starts)
    return stack, runs


def check_runs(backend, has_bias):
    reference = reference_for(backend)
    for lengths in ([0, 1, 0], [64, 0, 130, 1, 63], [2] * 17 + [70]):
        stack, runs = stack_inputs(backend, lengths, has_bias)
        assert_close(backend.stack(*stack).multiply_runs(*runs), reference.stack(*stack).multiply_runs(*runs))


def check_moe(backend, experts, routing, tokens, width=1100):
    """Each expert multiplies by its own number, so a row that is in the wrong run shows in the result."""
    reference = reference_for(backend)
    logits = torch.randn(tokens, experts, device=backend.device)
    bias = None if routing.is_softmax else 0.1 * torch.randn(experts, device=backend.device)
    x = random(backend, tokens, width)
    shared = random(backend, tokens, width) if routing.groups > 1 else None
    # As Llama 4 does. Gemma 4's scales for each expert come along.
    weighs_inputs = routing.top_k == 1
    expert_scales = 0.5 + torch.rand(experts, device=backend.device) if weighs_inputs else None

    def run(moe):
        expert_ids, weights = moe.choose(logits, bias, routing, expert_scales)
        inputs, starts, places = moe.dispatch(x, expert_ids, experts, weights if weighs_inputs else None)
        factors = torch.linspace(-1, 1, experts, device=backend.device).repeat_interleave(starts.diff())
        sums = moe.combine((inputs * factors[:, None]).to(x.dtype), places, None if weighs_inputs else weights, shared)
        return expert_ids, starts, weights, sums

    ours, theirs = run(backend.moe), run(reference.moe)
    assert ours[0].tolist() == theirs[0].tolist() and ours[1].tolist() == theirs[1].tolist()
    assert_close(ours[2], theirs[2])
    assert_close(ours[3], theirs[3])

    logits[0] = torch.nan
    expert_ids, weights = backend.moe.choose(logits[:1], bias, routing)
    assert len(set(expert_ids[0].tolist()) & set(range(experts))) == routing.top_k and weights.isnan().all()
