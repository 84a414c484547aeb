"""The random fleets: their model's caches, and each worker's pool, tiers, sharding and drafter."""

from dataclasses import replace
from functools import partial

from simulation.drafts import KINDS, random_drafter, with_draft_caches
from simulation.models import LAYOUTS, SPARSE_LAYOUTS, TILE_TOKENS, Vision
from simulation.precision import MIXED
from simulation.shardings import deepened, largest_block_bytes, random_layout
from simulation.world import Shape, World
from transom.kvcache import Layout
from transom.proto.adapters import DIGEST_BYTES

CACHES = ("windows", "other", "sparse")
LAYERS = [[10, 10, None], [6, 6, None, None], [None], [7], [3, 9, None]]
LONGEST = 56
ADAPTERS = tuple(bytes([number]) * DIGEST_BYTES for number in range(3))


def random_world(clock, shape):
    pick = clock.random.choice
    policy = pick(["cache", "cache", "least-load", "round-robin"])
    return World(
        clock, shape, pick([1, 2, 2]), pick([1, 2, 3]), policy, pick([0, 0, 9, "auto"]), pick([0, 0.003, 0.03])
    )


def random_shape(clock, mixes_precisions, caches, is_sharded, has_drafters, longest=LONGEST):
    def step_seconds(tokens):
        # Now and then a device stalls, so that a whole transfer can happen within one step.
        return 0.02 + 0.004 * tokens + 0.5 * (clock.random.random() < 0.03)

    pick = clock.random.choice
    if caches == "windows":
        layout = Layout(pick(LAYERS), 1, 1, 1, 4)
    else:
        layout = pick(SPARSE_LAYOUTS if caches == "sparse" else LAYOUTS)
    options = {"reuse": pick([True] * 4 + [False]), "scratch": pick([True, False])}
    options |= {"host_pages": pick([0, 30]), "disk_bytes": pick([0, 0, 9000])}
    pages = int(layout.peak_pages(longest) * pick([1, 1.3, 2, 5]))
    shape = Shape(layout, pages, longest, pick([3, 16, 64]), step_seconds, options, sequences=pick([3, 16]))
    if caches == "sparse":  # Their prefixes have more blocks.
        options |= {"host_pages": 3 * options["host_pages"], "disk_bytes": 4 * options["disk_bytes"]}
    if caches == "other":
        shape.vision = pick([None, Vision(False), Vision(True), Vision(True)])
        if shape.vision and shape.vision.is_bidirectional:
            shape.pages = max(pages, layout.prefill_pages(longest, TILE_TOKENS, has_scratch=False))
        if options["disk_bytes"]:
            options["disk_bytes"] = 20_000
    if mixes_precisions:
        shape.choose_precision = partial(pick, MIXED)
    if is_sharded:
        deeper_caches = deepened(clock.random, layout)
        shape.reshape = partial(resharded, clock.random, deeper_caches)
        shape.message_bytes = largest_block_bytes(deeper_caches)
    if has_drafters:
        add_drafters(clock.random, shape)
        shape.adapters, shape.adapter_slots = pick([(), ADAPTERS]), pick([1, 2])
    return shape


def resharded(random, caches, shape, role):
    """The shape with a random layout of other caches."""
    return with_layout(shape, random_layout(random, caches, role))


def add_drafters(random, shape):
    """Most workers get the fleet's drafter. In some fleets the others have another, or none."""
    usual = random.choice(KINDS)
    kinds = random.choice([[usual], [usual, usual, usual, None, random.choice(KINDS)]])
    reshape = shape.reshape

    def with_drafter(shape, role):
        own, kind = reshape(shape, role), random.choice(kinds)
        if kind is None or (kind.method == "ngram" and role == "context"):
            return own
        # A generation worker with recurrent states cannot speculate in stages.
        while role == "generation" and own.layout.fixed_groups and own.layout.sharding.degrees.pipeline > 1:
            own = reshape(shape, role)
        own = with_layout(own, with_draft_caches(own.layout, kind.method))
        return replace(own, drafter=random_drafter(random, kind))

    shape.reshape, shape.longest_reply = with_drafter, 24
    shape.message_bytes = shape.message_bytes or 3 * with_draft_caches(shape.layout, "draft_model").largest_slice_bytes


def with_layout(shape, layout):
    """Its tiers hold about as many tokens as before."""
    growth = layout.peak_pages(shape.longest) / shape.layout.peak_pages(shape.longest)
    pages = max(least_pages(shape, layout), int(shape.pages * growth))
    options = dict(shape.cache_options)
    options["scratch"] &= layout.sharding.degrees.pipeline == 1
    options["host_pages"] = int(options["host_pages"] * growth)
    options["disk_bytes"] = int(options["disk_bytes"] * growth * max(1, layout.page_bytes / shape.layout.page_bytes))
    return replace(shape, layout=layout, pages=pages, cache_options=options)


def least_pages(shape, layout):
    """With so many, the longest request just fits."""
    pages = layout.peak_pages(shape.longest)
    if shape.vision and shape.vision.is_bidirectional:
        return max(pages, layout.prefill_pages(shape.longest, TILE_TOKENS, has_scratch=False))
    return pages
