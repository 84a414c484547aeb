"""Compiles, for a chip that is not here, each kernel that the triton backend launches. Prints their shared memory.

A program of its own, since kernels that were defined for the interpreter cannot be compiled.
"""

import json
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from support import kernel_cases as cases
from transom.services.kernels.triton.backend import TritonBackend
from transom.services.kernels.triton.tiles import Chip

capability, shared_bytes, *head_sizes = map(int, sys.argv[1:])
target = GPUTarget("cuda", capability, 32)
launch = JITFunction.run
used = []


def compile_only(kernel, *arguments, **options):
    compiled = launch(kernel, *arguments, **options | {"warmup": True})
    assert compiled.asm["cubin"]
    used.append((compiled.name, compiled.metadata.shared))


JITFunction.run = compile_only
driver.set_active(
    SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
)
backend = TritonBackend(torch.device("cpu"), torch.bfloat16, Chip(shared_bytes, 100))
x = cases.random(backend, 2, 1152)
backend.norm(x, cases.random_norm(backend, 1152, has_bias=True), x)
backend.activate(x, "gelu_tanh", gated=True)
backend.activate(x, "clamped", gated=True)
stack, runs = cases.stack_inputs(backend, [1] * 32, has_bias=True, outputs=256, inputs=2880)
backend.stack(*stack).multiply_runs(*runs)
shapes = [
    cases.Shape(4, 1, size, 32, 512, soft_cap=50.0 if size == 256 else None, qk_norm=True, has_sinks=size == 64)
    for size in head_sizes
]
for shape in [*shapes, cases.DEEPSEEK]:
    layer, batch, pool = cases.paged_inputs(shape, cases.RAGGED, backend)
    qkv = cases.random(backend, len(batch.tokens), (shape.query_heads + shape.sides) * shape.head_size)
    backend.attend(backend.store(qkv, layer, batch, pool), layer, batch, pool)
print(json.dumps(used))
