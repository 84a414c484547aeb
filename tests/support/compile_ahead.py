"""Compiles the Triton kernels for a chip that is not here, and prints a line of JSON about each.

Its arguments are the compute capability, the chip's shared memory, the dtype, and some of `GROUPS` or none for all.
It is a program of its own, since kernels that were defined for the interpreter cannot be compiled.
"""

import io
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from support import hyper_connection_cases, lora_cases, moe_cases, row_cases, stripe_cases
from support import kernel_cases as cases
from support.quantized_cases import FORMATS, random_weight
from transom.services.kernels.batch import LayerSlot
from transom.services.kernels.stripes import Stripe
from transom.services.kernels.triton import sampling
from transom.services.kernels.triton.backend import TritonBackend
from transom.services.kernels.triton.paging import Geometry
from transom.services.kernels.triton.quantized.tiles import Tile
from transom.services.kernels.triton.tiles import Chip, Tiles

# Gemma's has both its norms and its soft cap.
GPT_OSS = cases.Shape(64, 8, 64, 32, 128, has_sinks=True)
LLAMA = cases.Shape(32, 8, 128, 32, None)
GEMMA = cases.Shape(4, 1, 256, 32, 512, soft_cap=50.0, qk_norm=True)

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}

launch = JITFunction.run


def compiled_kernels(program, capability, dtype, groups):
    """Run this program or one like it, and return its facts. All kernels must fit in shared memory and registers."""
    limit = SHARED_BYTES[capability]
    command = [sys.executable, "-m", f"support.{program}", str(capability), str(limit), dtype, *groups]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=os.environ | {"TRITON_INTERPRET": "0"})
    kernels = [json.loads(line) for line in output.splitlines()]
    assert 0 < max(kernel["shared_bytes"] for kernel in kernels) <= limit, kernels
    assert not [kernel for kernel in kernels if kernel["spilled_bytes"]]
    return kernels


def compile_only(kernel, *arguments, **options):
    with redirect_stdout(io.StringIO()) as ptxas_report:
        compiled = launch(kernel, *arguments, **options | {"warmup": True})
    if not ptxas_report.getvalue():
        return  # This process has compiled it before.
    [spilled_bytes] = re.findall(r"(\d+) bytes spill stores", ptxas_report.getvalue())
    buffers = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x(?:b?f\d+|i8)", compiled.asm["ttgir"])
    facts = {
        "name": compiled.name,
        "constants": [str(argument) for argument in arguments if isinstance(argument, Geometry | Tiles | Tile)],
        "shared_bytes": compiled.metadata.shared,
        "spilled_bytes": int(spilled_bytes),
        "buffers": min(map(int, buffers), default=0),
    }
    if isinstance(arguments[-1], Tile):
        facts |= product_facts(compiled, ptxas_report.getvalue())
    print(json.dumps(facts), flush=True)


def product_facts(compiled, ptxas_report):
    """What the speed of a product with quantized weights rests on. Triton gives up on each without a word."""
    loop = re.search(r"scf\.for.*?scf\.yield", compiled.asm["ttgir"], re.DOTALL)[0]
    return {
        "waits_for_loads": bool(re.search(r"tt\.load|tt\.descriptor_load", loop)),
        "unpacks_through_memory": bool(re.search(r"local_alloc|local_store|convert_layout[^\n]*#blocked", loop)),
        "serializes_wgmma": "serialized" in ptxas_report,
        "uses_fp8_wgmma": bool(re.search(r"wgmma\.mma_async\S*e4m3\.e4m3", compiled.asm["ptx"])),
    }


def rows(backend):
    x = cases.random(backend, 2, 1152)
    backend.norm(x, cases.random_norm(backend, 1152, has_bias=True), x)
    backend.activate(x, "gelu_tanh", gated=True)
    backend.activate(x, "clamped", gated=True)
    backend.activate(x, "relu2", gated=False)
    backend.activate_times(x, "gelu_tanh", x, first_column=0)
    backend.gate(x, x)
    backend.gate(x, torch.zeros(2, 1))
    backend.add(x, x, 0.5)
    stack, runs = cases.stack_inputs(backend, [1] * 32, has_bias=True, outputs=256, inputs=2880)
    backend.stack(*stack).multiply_runs(*runs)


def moe(backend):
    x = cases.random(backend, 2, 2880)
    for experts, routing in cases.ROUTINGS.values():
        bias = None if routing.is_softmax else torch.zeros(experts)
        backend.moe.choose(torch.zeros(2, experts), bias, routing)
    experts, routing = cases.ROUTINGS["nemotron-3"]
    expert_ids, weights = backend.moe.choose(torch.zeros(2, experts), None, routing, torch.ones(experts))
    for input_weights, output_weights in ((None, weights), (weights, None)):
        inputs, _, places = backend.moe.dispatch(x, expert_ids, experts, input_weights)
        backend.moe.combine(inputs, places, output_weights, x)
    stack, runs = cases.stack_inputs(backend, [1] * experts, has_bias=False, outputs=128, inputs=1024)
    backend.stack(*stack).multiply_runs(*runs)


def sample(_):
    probabilities = torch.zeros(1, 262_144)
    sampling.truncate(probabilities, torch.arange(1), torch.zeros(1, 3))
    sampling.draw(probabilities, torch.ones(1, dtype=torch.float64))


def attention(shape, backend, layers_in_page=2):
    layer, batch, pool = cases.paged_inputs(shape, [(0, 1), (0, 2)], backend, LayerSlot(1, 2, 1, layers_in_page - 1))
    qkv = cases.random(backend, len(batch.tokens), shape.qkv_width)
    backend.attend(backend.store(qkv, layer, batch, pool), layer, batch, pool)


def striped_attention(shape, ranks, backend):
    """That of the last of `ranks` context ranks, with the merge."""
    stripe = Stripe(ranks - 1, ranks, shape.tokens_per_block // ranks)
    layer, batch, pool = cases.paged_inputs(shape, [(0, 1), (0, 2)], backend)
    paged = (replace(layer, stripe=stripe), batch, stripe_cases.cut(pool, stripe, shape.page_gap))
    qkv = cases.random(backend, len(batch.tokens), shape.qkv_width)
    attended = backend.attend(backend.store(qkv, *paged), *paged)
    backend.merge_partials(torch.stack([attended] * ranks), layer.sinks)


def stripes(backend):
    """To save time, this keeps to the cases that come closest to spilling, and to stripes of a single token."""
    striped_attention(GEMMA, 2, backend)
    if backend.dtype.itemsize == 2:
        striped_attention(replace(cases.DEEPSEEK, query_heads=128, kv_element="fp8"), 32, backend)


def variants(backend):
    """To save time, this keeps to the cases that come closest to spilling."""
    attention(cases.GEMMA_4, backend)
    attention(replace(GEMMA, image_tokens=256), backend)
    if backend.dtype.itemsize == 2:
        attention(replace(cases.GEMMA_4, kv_element="fp8", page_gap=1024), backend)
        attention(cases.QWEN_3_5, backend)
        attention(replace(cases.LLAMA_4, kv_element="fp8"), backend, layers_in_page=12)


def mla(backend):
    """DeepSeek V3 whole, and the decode of one of its eight ranks."""
    shape = replace(cases.DEEPSEEK, query_heads=128)
    attention(shape, backend)
    (queries, cached, *paged), stacks = cases.expanded_inputs(backend, shape, [(0, 2)], key_size=128, value_size=128)
    backend.store_latents(queries, cached, *paged)
    backend.attend_expanded(queries, *stacks, *paged)
    layer, batch, pool = cases.paged_inputs(replace(shape, query_heads=16), [(0, 1)], backend)
    backend.attend(cases.random(backend, 1, 16 * shape.head_size), layer, batch, pool)


def narrow_kv(backend):
    """To save time, float32 gets only the heads that come closest to spilling."""
    attention(replace(GEMMA, kv_element="int8"), backend)
    if backend.dtype.itemsize == 2:
        attention(replace(LLAMA, kv_element="fp8"), backend)
        attention(replace(cases.DEEPSEEK, query_heads=128, kv_element="fp8"), backend)


def weights(backend):
    """Every tile of a few formats, and some of the others. Each takes a second to compile."""
    for name in ["int4", "fp8-by-block"] if backend.dtype.itemsize == 2 else ["int4"]:
        matrix = backend.quantized_matrix(random_weight(FORMATS[name], 4096, 1024), None)
        matrix.warm_up(None)
        with refusing_to_compile():
            for tokens in (1, 2, 16, 33, 100, 2048):
                matrix.multiply(cases.random(backend, tokens, 1024))
    matrix.rows(torch.zeros(1, dtype=torch.int32))
    if backend.dtype.itemsize > 2:
        return
    x = cases.random(backend, 1, 1024)
    experts = backend.quantized_experts(32, lambda _: random_weight(FORMATS["mxfp4"], 32, 1024), torch.zeros(32, 32))
    for tile in (experts.tiles[0], experts.tiles[-1]):
        experts.launch(x, torch.zeros(33, dtype=torch.int32), tile)
    for name in ("awq", "nvfp4", "int8"):
        backend.quantized_matrix(random_weight(FORMATS[name], 32, 1024), None).multiply(x)


@contextmanager
def refusing_to_compile():
    def refuse(*, repr, **_):
        raise AssertionError(f"warming up did not compile {repr}")

    with knobs.runtime.scope():
        knobs.runtime.jit_cache_hook = refuse
        yield


GROUPS = {
    "rows": rows,
    "moe": moe,
    "sampling": sample,
    "64": partial(attention, GPT_OSS),
    "128": partial(attention, LLAMA),
    "256": partial(attention, GEMMA),
    "variants": variants,
    "stripes": stripes,
    "mla": mla,
    "kv": narrow_kv,
    "weights": weights,
    "streams": hyper_connection_cases.launch_hyper_connections,
    "experts": moe_cases.launch_many_experts,
    "packed-experts": moe_cases.launch_many_packed_experts,
    "qk-norms": row_cases.launch_norms_across_ranks,
    "lora": lora_cases.launch_lora,
}


def main(capability, shared_bytes, dtype, *groups):
    # A kernel from the disk's cache would come without a report.
    knobs.compilation.always_compile = True
    knobs.nvidia.dump_ptxas_log = True
    JITFunction.run = compile_only
    target = GPUTarget("cuda", int(capability), 32)
    driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    chip = Chip(int(shared_bytes), processors=100, has_wgmma=capability == "90")
    backend = TritonBackend(torch.device("cpu"), getattr(torch, dtype), chip)
    for group in groups or GROUPS:
        GROUPS[group](backend)


if __name__ == "__main__":
    main(*sys.argv[1:])
