"""LoRA's kernels: that they match the torch backend, also from a graph, and what they add to the base's time."""

from functools import partial

import torch
from torch.nn import functional

from gpu_check.setting import row
from support import lora_cases as cases
from support.kernel_cases import random
from transom.services.engine.execution.graphs import recorder_for
from transom.services.kernels.triton.backend import TritonBackend, chip_of


def check_kernels(setting):
    for dtype in setting.pick([torch.bfloat16, torch.float16, torch.float32], [setting.dtype]):
        backend = TritonBackend(setting.device, dtype, chip_of(setting.device))
        for adapters in setting.pick([*cases.ADAPTERS.values(), *cases.LLAMA_8B_LAYER], [cases.ADAPTERS["narrow"]]):
            for decodes, chunk in setting.pick([(1, 0), (200, 0), (9, 700)], [(3, 0)]):
                cases.check_lora(backend, adapters, cases.mixed_slots(adapters, decodes, chunk))
    check_graph(setting)
    return []


def check_graph(setting):
    """A graph serves other rows and other adapters than it was recorded with."""
    backend = TritonBackend(setting.device, setting.dtype, chip_of(setting.device))
    adapters = cases.ADAPTERS["narrow"]
    table = cases.filled_table(backend.lora, adapters)
    x = random(backend, 3, adapters.inputs)
    row_slots = torch.zeros(3, dtype=torch.int32, device=setting.device)

    def updates():
        out = x.new_zeros(len(x), sum(adapters.outputs))
        table.add(x, out, backend.lora.group(row_slots, len(adapters.ranks)))
        return out

    replay = recorder_for(setting.device)(updates)
    before = replay().clone()
    row_slots.copy_(cases.mixed_slots(adapters, 3))
    table.write(0, cases.random_parts(adapters, [3]))
    after = replay()
    assert after.equal(updates()) and (after != before).any(dim=1).all()


def time_kernels(setting):
    """Two layers, whose base is several times an H100's L2 cache."""
    backend = TritonBackend(setting.device, setting.dtype, chip_of(setting.device))
    layers = setting.pick(2 * cases.LLAMA_8B_LAYER, [cases.ADAPTERS["narrow"]])
    weights = [random(backend, sum(adapters.outputs), adapters.inputs) for adapters in layers]
    tables = [cases.filled_table(backend.lora, adapters) for adapters in layers]
    slots = len(layers[0].ranks)
    rows = []
    for tokens in setting.pick([8, 256, 4096], [2]):
        row_slots = torch.arange(tokens, dtype=torch.int32, device=setting.device) * slots // tokens
        grouped = backend.lora.group(row_slots, slots)
        inputs = [random(backend, tokens, adapters.inputs) for adapters in layers]
        base = setting.graph_seconds([partial(functional.linear, *each) for each in zip(inputs, weights, strict=True)])
        adapted = setting.graph_seconds(
            [partial(project, *each, grouped) for each in zip(inputs, weights, tables, strict=True)]
        )
        measure = f"{tokens} tokens through Llama-8B's matrices with {slots} adapters of rank 16, against none"
        rows.append(row(measure, tokens / adapted / 1e6, tokens / base / 1e6, "M tokens/s", ">= 0.8"))
    return rows


def project(x, weight, table, rows):
    table.add(x, functional.linear(x, weight), rows)
