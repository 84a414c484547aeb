"""The kernels of a context rank, which one GPU can check. Each rank compiles its own, so a case takes just one."""

from dataclasses import replace
from functools import partial

import torch

from gpu_check.kernels import gemma_heads
from gpu_check.setting import row
from gpu_check.sparse import backend_for, decodes
from support import kernel_cases, sparse_cases
from support import stripe_cases as cases

SMALL_SPANS = [(0, 1), (39, 40), (34, 36)]


def check_kernels(setting):
    check_dense_stripes(setting)
    check_sparse_stripes(setting)
    return [time_dense_decode(setting), time_sparse_decode(setting)]


def check_dense_stripes(setting):
    backend = backend_for(setting)
    cases.check_merge(backend)
    spans = setting.pick([*kernel_cases.LOPSIDED, *kernel_cases.RAGGED], SMALL_SPANS)
    every = [*cases.STRIPED_SHAPES.values(), (kernel_cases.DEEPSEEK, 32)]
    for turn, (shape, ranks) in enumerate(setting.pick(every, [cases.STRIPED_SHAPES["single-tokens"]])):
        cases.check_striped_attention(backend, shape, ranks, spans, only_rank=turn % ranks)


def check_sparse_stripes(setting):
    backend = backend_for(setting)
    spans = setting.pick([*sparse_cases.LOPSIDED, *sparse_cases.RAGGED], SMALL_SPANS)
    for turn, (case, ranks) in enumerate(list(cases.STRIPED_ATTENDINGS.values())[: setting.pick(None, 1)]):
        cases.check_striped_sparse_attention(backend, case, ranks, spans, only_rank=turn % ranks)


def time_dense_decode(setting):
    backend, shape = backend_for(setting), gemma_heads(setting)
    layer, batch, pool = kernel_cases.paged_inputs(shape, decodes(*setting.pick((64, 8192), (1, 40))), backend)
    queries = backend.store(kernel_cases.random(backend, len(batch.tokens), shape.qkv_width), layer, batch, pool)
    stripe = cases.stripes_of(shape.tokens_per_block, 2)[1]
    own = (queries, replace(layer, stripe=stripe), batch, cases.cut(pool, stripe, shape.page_gap))
    return time_stripe(setting, "Decode attention", backend, backend.attend, own, (queries, layer, batch, pool))


def time_sparse_decode(setting):
    backend = backend_for(setting)
    case = setting.pick(sparse_cases.PUBLISHED_ATTENDINGS["v3.2"], sparse_cases.ATTENDINGS["chosen-latents"])
    whole = sparse_cases.attend_inputs(backend, case, decodes(*setting.pick((64, 8192), (1, 40))))
    own = cases.striped_sparse_inputs(whole, cases.stripes_of(case.tokens_per_block, 2)[1])
    return time_stripe(setting, "Sparse decode", backend, backend.sparse.attend, own, whole)


def time_stripe(setting, name, backend, attend, own_arguments, whole_arguments):
    """In a CUDA graph, which shows that the kernels can be captured. A copy stands in for the ranks' all-gather."""

    def attend_and_merge():
        backend.merge_partials(torch.stack([attend(*own_arguments)] * 2), None)

    striped = setting.graph_seconds([attend_and_merge])
    whole = setting.graph_seconds([partial(attend, *whole_arguments)])
    return row(
        f"{name}, one of two stripes and the merge, against all keys", striped * 1e3, whole * 1e3, "ms", "<= 0.7"
    )
