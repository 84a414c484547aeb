"""Inputs on which a backend's kernels for context ranks are compared with the torch backend's, on any device.

The ranks' pools are cut out of a whole one, and their merged partials must also be what attention over that gives.
"""

from dataclasses import replace

import torch

from support import kernel_cases, sparse_cases
from support.kernel_cases import (
    SHAPES,
    TOLERANCES,
    VARIANTS,
    assert_close,
    assert_same_kv,
    paged_inputs,
    random,
    reference_for,
    spread_out,
)
from support.sparse_cases import ATTENDINGS
from transom.services.kernels.stripes import Stripe

# Each with its number of ranks.
STRIPED_SHAPES = {
    "full": (SHAPES["full"], 2),
    "single-tokens": (SHAPES["narrow-window"], 4),
    "soft-cap": (SHAPES["wide-window"], 4),
    "window-within-a-stripe": (SHAPES["uneven-sizes"], 2),
    "window-of-one": (SHAPES["window-of-one"], 2),
    "sinks": (SHAPES["sinks"], 2),
    "latent": (SHAPES["latent"], 4),
    "short-chunks": (VARIANTS["short-chunks"], 2),
    "long-chunks-in-scratch": (VARIANTS["long-chunks"], 2),
    "gated": (VARIANTS["partial-rope"], 2),
    "value-norm": (VARIANTS["value-norm"], 2),
    "shared-kv": (VARIANTS["shared-kv"], 2),
    "small-images": (VARIANTS["small-images"], 4),
    "images-beyond-the-window": (VARIANTS["images-beyond-the-window"], 2),
    "fp8": (replace(SHAPES["sinks"], kv_element="fp8"), 2),
    "int8-latent": (replace(SHAPES["latent"], kv_element="int8", page_gap=16), 8),
}
# As in the models, entries are cut where there is no window, and otherwise only the window is.
STRIPED_ATTENDINGS = {
    "chosen-latents": (ATTENDINGS["chosen-latents"], 2),
    "many-chosen-single-tokens": (ATTENDINGS["many-chosen"], 8),
    "window-only": (ATTENDINGS["window-only"], 2),
    "chosen-and-window": (ATTENDINGS["chosen-and-window"], 4),
    "all-and-window": (ATTENDINGS["all-and-window"], 2),
    "wide-window": (ATTENDINGS["wide-window"], 2),
    "fp8-latents": (ATTENDINGS["fp8-latents"], 2),
    "int8-and-window": (ATTENDINGS["int8-and-window"], 2),
}


def stripes_of(tokens_per_block, ranks):
    return [Stripe(rank, ranks, tokens_per_block // ranks) for rank in range(ranks)]


def cut(pool, stripe, page_gap):
    """A copy of a rank's rows of a whole pool."""
    return spread_out(pool.narrow(4, stripe.rank * stripe.tokens, stripe.tokens), page_gap)


def assert_same_partial(actual, expected, dtype):
    """They are float32, but only as exact as the products were."""
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    assert not actual[expected[..., -1] == -torch.inf][:, :-1].any()


def check_striped_attention(backend, shape, ranks, spans=kernel_cases.RAGGED, only_rank=None):
    """Check `store`, `attend` and `merge_partials`. With `only_rank`, the reference stands in for the others."""
    reference = reference_for(backend)
    layer, batch, before = paged_inputs(shape, spans, backend)
    qkv = random(backend, len(batch.tokens), shape.qkv_width)
    after = spread_out(before, shape.page_gap)
    queries = reference.store(qkv, layer, batch, after).contiguous()

    partials = []
    for stripe in stripes_of(shape.tokens_per_block, ranks):
        own_layer = replace(layer, stripe=stripe)
        written, pool = (cut(whole, stripe, shape.page_gap) for whole in (before, after))
        partials.append(reference.attend(queries, own_layer, batch, pool))
        if only_rank in (None, stripe.rank):
            assert_close(backend.store(qkv, own_layer, batch, written), queries)
            assert_same_kv(written, pool, layer.kv_format, backend.dtype)
            assert_same_partial(backend.attend(queries, own_layer, batch, pool), partials[-1], backend.dtype)
    merged = backend.merge_partials(torch.stack(partials), layer.sinks)
    assert_close(merged, reference.attend(queries, layer, batch, after))


def striped_sparse_inputs(arguments, stripe, page_gap=0):
    """Turn the arguments of the sparse `attend` into a rank's."""
    queries, layer, chosen, batch, pools = arguments
    rows = (layer.window.entries if layer.window else layer.entries)._replace(is_cut=True)
    changed = {"window": layer.window._replace(entries=rows)} if layer.window else {"entries": rows}
    pools = [cut(pool, stripe, page_gap) if group == rows.slot.group else pool for group, pool in enumerate(pools)]
    return queries, replace(layer, stripe=stripe, **changed), chosen, batch, pools


def check_striped_sparse_attention(backend, case, ranks, spans=sparse_cases.RAGGED, only_rank=None):
    reference = reference_for(backend)
    arguments = sparse_cases.attend_inputs(backend, case, spans)
    partials = []
    for stripe in stripes_of(case.tokens_per_block, ranks):
        own = striped_sparse_inputs(arguments, stripe, case.page_gap)
        partials.append(reference.sparse.attend(*own))
        if only_rank in (None, stripe.rank):
            assert_same_partial(backend.sparse.attend(*own), partials[-1], backend.dtype)
    merged = backend.merge_partials(torch.stack(partials), arguments[1].sinks)
    assert_close(merged, reference.sparse.attend(*arguments))


def check_merge(backend, ranks=4, heads=3, value_size=40):
    """Token 0 sees no key at all, token 1 only the last rank's, and token 2 has scores whose exp would overflow."""
    reference = reference_for(backend)
    partials = torch.randn(ranks, 5, heads, value_size + 1, device=backend.device)
    for unseen in (partials[:, 0], partials[:-1, 1]):
        unseen[..., :-1] = 0
        unseen[..., -1] = -torch.inf
    partials[:, 2, :, -1] += 500
    for sinks in (None, 3 * torch.randn(heads, device=backend.device)):
        merged = backend.merge_partials(partials, sinks)
        assert_close(merged, reference.merge_partials(partials, sinks))
        assert not merged[0].any()

    # A NaN must spoil an answer as openly as it does on one rank.
    partials[0, 3, 0] = torch.nan
    assert backend.merge_partials(partials, None)[3, :value_size].isnan().all()
