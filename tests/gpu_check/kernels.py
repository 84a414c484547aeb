"""The kernels alone: that they match the torch backend, and how fast attention is."""

import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import cycle

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from gpu_check.setting import row
from support import hyper_connection_cases, moe_cases, row_cases
from support import kernel_cases as cases
from transom.services.kernels.batch import LayerSlot
from transom.services.kernels.triton.backend import TritonBackend, chip_of

QUERY_HEADS = 4


def check_kernels(setting):
    backend = TritonBackend(setting.device, setting.dtype, chip_of(setting.device))
    for shape in setting.pick(cases.SHAPES.values(), [cases.SHAPES["window-of-one"]]):
        cases.check_store_and_attend(backend, shape)
    cases.check_store_and_attend(backend, cases.DEEPSEEK, setting.pick(cases.RAGGED, [(3, 4)]))
    split_shape = setting.pick(cases.SHAPES["sinks"], cases.SHAPES["window-of-one"])
    cases.check_store_and_attend(backend, replace(split_shape, window=None), setting.pick(cases.LOPSIDED, [(200, 201)]))
    # The longest chunk has more than one slice of keys.
    spans = setting.pick([*cases.RAGGED, (1900, 2300)], [(3, 6)])
    cases.check_expanded(backend, setting.pick(cases.DEEPSEEK, cases.SHAPES["latent"]), spans, 128, 128)
    cases.check_runs(backend, has_bias=True)
    for name in setting.pick(cases.ROUTINGS, ["gpt-oss"]):
        cases.check_moe(backend, *cases.ROUTINGS[name], tokens=setting.pick(700, 2))
    for case in cases.ROW_CASES[: setting.pick(None, 1)]:
        cases.check_norm(backend, *case)
        cases.check_activation(backend, *case)
    for dtype in setting.pick([torch.float16, torch.float32], []):
        other = TritonBackend(setting.device, dtype, chip_of(setting.device))
        cases.check_store_and_attend(other, cases.SHAPES["largest-head"])
    return []


def check_variants(setting):
    """What only some families have. Each case compiles kernels of its own, so only some get 8-bit KV too."""
    backend = TritonBackend(setting.device, setting.dtype, chip_of(setting.device))
    cases.check_elementwise(backend, 1100)
    spans = setting.pick(cases.RAGGED, [(12, 13), (8, 12)])
    for name in setting.pick(cases.VARIANTS, ["short-chunks"]):
        cases.check_store_and_attend(backend, cases.VARIANTS[name], spans)
    for name in setting.pick(["long-chunks", "partial-rope", "small-images"], []):
        cases.check_store_and_attend(backend, replace(cases.VARIANTS[name], kv_element="int8"), spans)
    published = [cases.GEMMA_4, replace(cases.GEMMA_4, kv_element="fp8"), cases.QWEN_3_5, cases.LLAMA_4]
    for shape in setting.pick(published, []):
        cases.check_store_and_attend(backend, shape, [(8191, 8192), (8192, 8193), *cases.LOPSIDED, (8000, 8300)])
    timed = setting.pick(
        {"Gemma 4": cases.GEMMA_4, "Qwen3.5": cases.QWEN_3_5}, {"tiny": cases.VARIANTS["partial-rope"]}
    )
    return [time_decode(setting, setting.pick(32, 1), shape, f"{name} heads") for name, shape in timed.items()]


def check_flagship_kernels(setting):
    """What the largest families need besides their attention: residual streams, many experts, norms across ranks."""
    backend = TritonBackend(setting.device, setting.dtype, chip_of(setting.device))
    tokens = setting.pick(70, 1)
    for streams in [hyper_connection_cases.UNEVEN, *setting.pick([hyper_connection_cases.DEEPSEEK_V4_FLASH], [])]:
        hyper_connection_cases.check_hyper_connections(backend, streams, tokens=tokens)
    for experts, routing in setting.pick(moe_cases.MANY_EXPERTS.values(), []):
        cases.check_moe(backend, experts, routing, tokens=700)
        moe_cases.check_ties(backend, experts, routing, tokens=tokens)
    moe_cases.check_look_up(backend, setting.pick(256, 8), moe_cases.MANY_EXPERTS["deepseek-v4"][1], tokens=tokens)
    moe_cases.check_some_experts(backend, tokens=setting.pick(700, 3), width=1100)
    moe_cases.check_few_of_many_runs(backend)
    moe_cases.check_activation_limit(backend, 1100)
    row_cases.check_norms_across_ranks(backend)
    return []


def check_narrow_kv(setting):
    """The shapes take the two elements in turn, since each case compiles kernels of its own."""
    backend = TritonBackend(setting.device, setting.dtype, chip_of(setting.device))
    spans = setting.pick(cases.RAGGED, [(3, 4), (0, 3)])
    shapes = setting.pick([*cases.SHAPES.values(), cases.DEEPSEEK], [cases.SHAPES["window-of-one"]])
    for shape, element in zip(shapes, cycle(["fp8", "int8"])):
        cases.check_store_and_attend(backend, replace(shape, kv_element=element), spans)
    cases.check_store_and_attend(backend, replace(shapes[0], kv_element="fp8", kv_scales=(0.004, 0.03)), spans)
    for element in setting.pick(["fp8", "int8"], ["int8"]):
        cases.check_expanded(backend, replace(cases.SHAPES["latent"], kv_element=element), spans)
    # Twice the streams of wide KV's measure make as many bytes.
    timed = [replace(gemma_heads(setting), kv_element=element) for element in setting.pick(["fp8", "int8"], ["fp8"])]
    return [time_decode(setting, setting.pick(128, 2), shape, f"{shape.kv_element} KV") for shape in timed]


def time_attention(setting):
    length = setting.pick(8192, 40)
    rows = [time_decode(setting, streams, gemma_heads(setting), "wide KV") for streams in setting.pick((64, 1), (2,))]
    rows.append(time_lopsided_decode(setting))
    rows += time_mla(setting)
    for window, name, goal in ((None, "full", ">= 0.8"), (setting.window, "windowed", "> 1")):
        ours = attention_seconds(setting, gemma_heads(setting, window), [(0, length)])
        theirs = torch_seconds(setting, window, length)
        measure = f"Prefill attention, {name}, against torch's fastest"
        rows.append(row(measure, length / ours / 1e6, length / theirs / 1e6, "M tokens/s", goal))
    return rows


def time_decode(setting, streams, shape, name):
    length = setting.pick(8192, 40)
    seconds = attention_seconds(setting, shape, [(length - 1, length)] * streams)
    row_bytes = shape.kv_format.row_bytes if shape.kv_element else shape.head_size * setting.dtype.itemsize
    size = streams * length * shape.kv_heads * shape.sides * row_bytes
    measure = f"Decode attention, {streams} x {length} tokens of {name}, against copy bandwidth"
    return row(measure, size / seconds / 1e9, setting.bandwidth() / 1e9, "GB/s", ">= 0.8" if streams > 1 else "")


def time_lopsided_decode(setting):
    streams, short, long = setting.pick((256, 1000, 128_000), (2, 10, 30))
    even = (short * (streams - 1) + long) // streams
    lopsided_spans = [(short - 1, short)] * (streams - 1) + [(long - 1, long)]
    lopsided_seconds = attention_seconds(setting, gemma_heads(setting), lopsided_spans)
    even_seconds = attention_seconds(setting, gemma_heads(setting), [(even - 1, even)] * streams)
    measure = f"Decode attention, one stream of {streams} at {long} tokens, against equal lengths"
    return row(measure, lopsided_seconds * 1e3, even_seconds * 1e3, "ms", "<= 1.5")


def time_mla(setting):
    shape = setting.pick(replace(cases.DEEPSEEK, query_heads=128), cases.SHAPES["latent"])
    streams, length = setting.pick((64, 4096), (1, 8))
    decode_seconds = attention_seconds(setting, shape, [(length - 1, length)] * streams)
    size = streams * length * shape.head_size * setting.dtype.itemsize
    measure = f"MLA decode, {shape.query_heads} heads, {streams} x {length} tokens, against copy bandwidth"
    decode_row = row(measure, size / decode_seconds / 1e9, setting.bandwidth() / 1e9, "GB/s")

    backend = TritonBackend(setting.device, setting.dtype, chip_of(setting.device))
    (queries, cached, *paged), stacks = cases.expanded_inputs(backend, shape, [(0, length)], 128, 128)
    backend.store_latents(queries, cached, *paged)
    expanded = setting.kernel_seconds(partial(backend.attend_expanded, queries, *stacks, *paged))
    absorbed = attention_seconds(setting, shape, [(0, length)])
    measure = f"MLA prefill of {length} tokens, expanded against absorbed"
    return [decode_row, row(measure, expanded * 1e3, absorbed * 1e3, "ms", "< 1")]


def gemma_heads(setting, window=None):
    return cases.Shape(QUERY_HEADS, 1, setting.head_size, 32, window)


def attention_seconds(setting, shape, spans):
    backend = TritonBackend(setting.device, setting.dtype, chip_of(setting.device))
    layer, batch, pool = cases.paged_inputs(shape, spans, backend, LayerSlot(0, 1, 0, 0))
    qkv = cases.random(backend, len(batch.tokens), shape.qkv_width)
    attend = partial(backend.attend, backend.store(qkv, layer, batch, pool), layer, batch, pool)
    cases.assert_close(attend(), cases.reference_for(backend).attend(*attend.args))
    return setting.kernel_seconds(attend)


def torch_seconds(setting, window, length):
    """The best of scaled_dot_product_attention's fused kernels, on contiguous K and V. A window needs a mask."""
    q, k, v = torch.randn(3, 1, QUERY_HEADS, length, setting.head_size, device=setting.device, dtype=setting.dtype)
    everything = torch.ones(length, length, dtype=torch.bool, device=setting.device)
    mask = everything.tril().triu(1 - window) if window else None
    times = []
    for kernel in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        with sdpa_kernel(kernel), suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            attend = partial(scaled_dot_product_attention, q, k, v, mask, is_causal=not window)
            times.append(setting.kernel_seconds(attend))
    return min(times)
