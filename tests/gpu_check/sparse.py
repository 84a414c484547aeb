"""Sparse and compressed attention: that its kernels and whole models are right, and how fast the kernels are."""

from dataclasses import replace
from functools import partial

import torch

from gpu_check.answers import check_streams
from gpu_check.kernels import attention_seconds
from gpu_check.setting import row
from support import kernel_cases
from support import sparse_cases as cases
from support.checkpoints import build_checkpoint
from transom.services.kernels.triton.backend import TritonBackend, chip_of

# Each case compiles kernels of its own, so these are only those that the published shapes do not stand in for.
ODD_COMPRESSIONS = ("rate-3-in-blocks-of-4", "longer-than-a-block", "fp8", "int8-indexer")
ODD_SELECTIONS = ("rate-3-in-blocks-of-4", "ties", "zeros", "periodic", "fp8")
ODD_ATTENDINGS = ("chosen-and-window", "all-and-window", "window-only", "fp8-latents", "int8-and-window")
SMALL_SPANS = [(39, 40), (34, 36)]
SHORT_GLM = {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "first_k_dense_replace": 2, "index_topk": 2}


def backend_for(setting):
    return TritonBackend(setting.device, setting.dtype, chip_of(setting.device))


def check_kernels(setting):
    backend = backend_for(setting)
    spans = setting.pick(cases.RAGGED, SMALL_SPANS)
    cases.check_rotations(backend, spans=spans)
    for shape in list(kernel_cases.LATENT_VARIANTS.values())[: setting.pick(None, 1)]:
        kernel_cases.check_store(backend, shape, spans)
    for name in ODD_COMPRESSIONS[: setting.pick(None, 1)]:
        cases.check_compress(backend, cases.COMPRESSIONS[name], spans)
        cases.check_compress(backend, cases.COMPRESSIONS[name], spans, has_drafts=True)
    # The long ones have more entries than the top-k has lanes.
    long_spans = setting.pick([(19_999, 20_000), *spans, (9000, 9100)], spans)
    for name in ODD_SELECTIONS[: setting.pick(None, 1)]:
        cases.check_select(backend, cases.SELECTIONS[name], long_spans)
    for name in ODD_ATTENDINGS[: setting.pick(None, 1)]:
        cases.check_attend(backend, cases.ATTENDINGS[name], spans)
    for case in setting.pick(cases.PUBLISHED_COMPRESSIONS.values(), []):
        cases.check_compress(backend, case, [(127, 128), *spans])
    return []


def time_kernels(setting):
    """Each is checked before it is timed. They are timed in a CUDA graph, which shows that they can be captured."""
    return [*time_indexers(setting), *time_attention(setting), time_growth(setting)]


def time_indexers(setting):
    rows = []
    bandwidth = setting.bandwidth() / 1e9
    for name, streams, length in setting.pick([("v3.2", 32, 40_000), ("v4", 1, 1_000_000)], [("v4", 1, 80)]):
        case = selection(setting, name)
        size = streams * length // case.tokens_per_entry * case.size * setting.dtype.itemsize
        speed = size / select_seconds(setting, case, decodes(streams, length)) / 1e9
        measure = f"Indexer with top-k, {name}, {streams} x {length} tokens, against copy bandwidth"
        rows.append(row(measure, speed, bandwidth, "GB/s", ">= 0.6" if streams > 1 else ""))

    case = selection(setting, "v3.2")
    tokens, length = setting.pick((1024, 40_000), (2, 40))
    operations = 2 * tokens * length * case.heads * case.size
    speed = operations / select_seconds(setting, case, [(length - tokens, length)]) / 1e12
    measure = f"Indexer with top-k, v3.2, a chunk of {tokens} at {length} tokens, against cuBLAS"
    return [*rows, row(measure, speed, cublas_speed(setting), "TFLOP/s", ">= 0.4")]


def time_attention(setting):
    rows = []
    bandwidth, cublas = setting.bandwidth() / 1e9, cublas_speed(setting)
    streams, tokens = setting.pick((128, 1024), (1, 2))
    timed = [("v3.2", 16, 8192), ("v3.2", 128, 8192), ("v4-rate-4", 64, 8192), ("v4-rate-128", 8, 65_536)]
    for name, heads, length in setting.pick(timed, [("v4-rate-4", 2, 40)]):
        case = attending(setting, name, heads)
        keys = (case.window or 0) + (case.top_k or length // case.tokens_per_entry)
        size = streams * keys * case.size * setting.dtype.itemsize
        speed = size / attend_seconds(setting, case, decodes(streams, length)) / 1e9
        measure = f"Sparse decode, {name}, {heads} heads, {streams} streams, against copy bandwidth"
        rows.append(row(measure, speed, bandwidth, "GB/s", ">= 0.6" if heads <= 16 else ""))
        operations = 2 * tokens * heads * keys * (case.size + (case.value_size or case.size))
        speed = operations / attend_seconds(setting, case, [(length - tokens, length)]) / 1e12
        rows.append(row(f"Sparse prefill, {name}, {heads} heads, against cuBLAS", speed, cublas, "TFLOP/s"))
    return rows


def time_growth(setting):
    streams, lengths, heads = setting.pick((16, (4000, 40_000), 16), (1, (10, 40), 2))
    dense_shape = setting.pick(replace(kernel_cases.DEEPSEEK, query_heads=heads), kernel_cases.SHAPES["latent"])
    sparse, dense = [], []
    for length in lengths:
        spans = decodes(streams, length)
        choosing = select_seconds(setting, selection(setting, "v3.2"), spans)
        sparse.append(choosing + attend_seconds(setting, attending(setting, "v3.2", heads), spans))
        dense.append(attention_seconds(setting, dense_shape, spans))
    measure = f"What going from {lengths[0]} to {lengths[1]} tokens adds to {streams} decodes, against dense MLA"
    return row(measure, (sparse[1] - sparse[0]) * 1e3, (dense[1] - dense[0]) * 1e3, "ms", "<= 0.5")


def check_answers(setting):
    for name, fields in setting.pick({"deepseek-v3.2": {}, "deepseek-v4": {}}, {"glm-5": SHORT_GLM}).items():
        model = build_checkpoint(name, setting.folder / name, **fields)
        check_streams(setting, model, setting.pick((100, 37, 3), (4,)), max_tokens=setting.pick(16, 1))
    return []


def decodes(streams, length):
    return [(length - 1, length)] * streams


def selection(setting, name):
    return setting.pick(cases.PUBLISHED_SELECTIONS[name], cases.SELECTIONS["rate-3-in-blocks-of-4"])


def attending(setting, name, heads):
    return replace(setting.pick(cases.PUBLISHED_ATTENDINGS[name], cases.ATTENDINGS["chosen-and-window"]), heads=heads)


def select_seconds(setting, case, spans):
    backend = backend_for(setting)
    return setting.graph_seconds([partial(backend.sparse.select, *cases.check_select(backend, case, spans))])


def attend_seconds(setting, case, spans):
    backend = backend_for(setting)
    return setting.graph_seconds([partial(backend.sparse.attend, *cases.check_attend(backend, case, spans))])


def cublas_speed(setting):
    """In TFLOP/s, for a large square product."""
    side = setting.pick(8192, 16)
    matrix = torch.randn(side, side, device=setting.device, dtype=setting.dtype)
    return 2 * side**3 / setting.kernel_seconds(lambda: matrix @ matrix) / 1e12
