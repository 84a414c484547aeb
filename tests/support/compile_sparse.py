"""Does what `compile_ahead` does, for the sparse kernels. A group is a published case, as in "attend:v3.2:16:fp8".

After the kernel and the case's name come, if wanted, a rank's heads, the element of 8-bit KV, another top-k, as in
"top-4096", and context ranks, as in "stripes-2". A group can also be a model type of `real_widths`, and then compiles
all that a step of its layers launches.
"""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from support import compile_ahead, draft_cases, real_widths, stripe_cases
from support import sparse_cases as cases


def attend_to_stripe(ranks, backend, case, spans):
    stripe = stripe_cases.stripes_of(case.tokens_per_block, ranks)[-1]
    backend.sparse.attend(*stripe_cases.striped_sparse_inputs(cases.attend_inputs(backend, case, spans), stripe))


def compress(backend, case, spans):
    series, layer, caches = cases.compress_inputs(backend, case, spans)
    backend.sparse.compress(series, layer, caches.batch(), caches.pools)
    backend.sparse.compress(series, layer, draft_cases.as_drafts(caches.batch()), caches.pools)


def select(backend, case, spans):
    backend.sparse.select(*cases.select_inputs(backend, case, spans)[0])


def attend(backend, case, spans):
    backend.sparse.attend(*cases.attend_inputs(backend, case, spans))


KINDS = {
    "compress": (compress, cases.PUBLISHED_COMPRESSIONS),
    "select": (select, cases.PUBLISHED_SELECTIONS),
    "attend": (attend, cases.PUBLISHED_ATTENDINGS),
}


def compile_case(group, backend):
    """A worker warms up with a decode and a chunk of two tokens. No other step may compile anything."""
    kind, name, *changes = group.split(":")
    launch, published = KINDS[kind]
    case = published[name]
    for change in changes:
        if change.startswith("top-"):
            case = replace(case, top_k=int(change.removeprefix("top-")))
        elif change.startswith("stripes-"):
            launch = partial(attend_to_stripe, int(change.removeprefix("stripes-")))
        elif change.isdecimal():
            case = replace(case, heads=int(change))
        else:
            case = replace(case, kv_element=change)
    launch(backend, case, [(0, 1), (0, 2)])
    with compile_ahead.refusing_to_compile():
        launch(backend, case, [(511, 512)] * 16 + [(0, 16)] * 16)


def compile_group(group, backend):
    if group not in real_widths.CONFIGS:
        compile_case(group, backend)
        return
    with tempfile.TemporaryDirectory() as folder:
        real_widths.Layers(group, Path(folder), backend, backend.dtype).step()


if __name__ == "__main__":
    compile_ahead.GROUPS = {group: partial(compile_group, group) for group in sys.argv[4:]}
    compile_ahead.main(*sys.argv[1:])
