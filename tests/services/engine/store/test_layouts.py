"""Entries do not depend on the layout. Workers of several ranks are processes on real gloo."""

import struct
from hashlib import sha256

import numpy as np
import pytest

from support.checkpoints import random_prompt
from support.forked_ranks import on_replicas
from support.reference import assert_right
from support.store import stored_entries, with_store
from transom.services.engine.store.entries import Run, StoreEntry
from transom.services.engine.store.transcoding import Transcoder
from transom.services.kvcache.layout import Layout
from transom.transceiver.cache_specs import EntrySpec, KvSpec, StateSpec
from transom.transceiver.sharding import Sharding

wide = pytest.mark.wide
PROMPT = random_prompt(106)
CACHES = [KvSpec(2, 8, 24), KvSpec(2, 8), StateSpec(4, 3, 4, 2, 3), EntrySpec(8, 3), None] * 3
SHARDINGS = [Sharding(1, 4), Sharding(2, 64), Sharding(4, 16, 2, (0, 2, 11))]


def test_keys_and_payloads_are_as_documented(tiny, fleet, store):
    pair = fleet(tiny("llama"), tokens_per_block=32)
    pair.answer(PROMPT[:40], max_tokens=1)
    engine = pair.context.engine
    keys = [sha256(engine.scope).digest()]
    for unit in (PROMPT[:16], PROMPT[16:32], PROMPT[32:39]):
        keys.append(sha256(keys[-1] + struct.pack(f"<{len(unit)}i", *unit)).digest())
    assert store.client.exists(*(f"transom-1-{key.hex()}01{b'full'.hex()}" for key in keys[1:])) == 3

    first_block = engine.cache.tree.nodes[pair.submit(PROMPT).stream.sequence.keys.parent_key(1)].blocks[0]
    by_head = pair.context.runner.views[0][first_block].numpy()
    assert stored_entries(store)[keys[2], "full"] == by_head.swapaxes(0, 1)[:, :, :, 16:].tobytes()


@pytest.mark.parametrize("sharding", SHARDINGS, ids=str)
def test_every_byte_of_an_entry_has_a_place_in_every_layout(sharding):
    layout = Layout.for_sharding(CACHES, sharding, item_bytes=2)
    plain = Layout.for_sharding(CACHES, Sharding(1, 16), item_bytes=2)
    random = np.random.default_rng(0)
    for group, spec in enumerate(each.spec for each in layout.groups):
        spans = [(64, 80), (80, 96), (96, 103)] if spec.can_rewind else [(102, 103)]
        entries = [StoreEntry(bytes([start]), start, end) for start, end in spans]
        run = Run(group, range(spans[0][0] // sharding.tokens_per_block, layout.blocks_for(103)), entries)
        payloads = {entry.key: random.bytes(Transcoder(plain, group).entry_bytes(entry)) for entry in entries}
        transcoder = Transcoder(layout, group)
        assert transcoder.to_entries(run, transcoder.to_blocks(run, payloads)) == payloads


def answer_on(model, store, **options):
    def ask(replica):
        client = replica.submit(PROMPT)
        replica.run()
        return client.answer, client.outputs[0].reused_tokens

    options = {"backend": "torch", "kv_cache_size": "4MiB", "tokens_per_block": 16} | with_store(store) | options
    return on_replicas(model, ask, **options)[0]


TENSOR, STAGES, STRIPES = ({f"{kind}_parallel_size": 2} for kind in ("tensor", "pipeline", "context"))


@wide
@pytest.mark.parametrize(
    ("name", "writer", "reader"),
    [
        ("gemma3", TENSOR | {"tokens_per_block": 32}, STAGES | STRIPES),
        ("gemma3", STAGES | STRIPES, {"tensor_parallel_size": 4, "tokens_per_block": 8}),
        ("qwen3.5", TENSOR, STAGES),
        ("nemotron-h", STAGES, TENSOR | STRIPES),
        ("deepseek-v3.2", STRIPES, TENSOR),
        ("deepseek-v4", STAGES, STRIPES),
    ],
)
def test_what_one_layout_writes_another_reads(tiny, store, name, writer, reader):
    written, reused = answer_on(tiny(name), store, **writer)
    assert reused == 0
    read, reused = answer_on(tiny(name), store, **reader)
    assert reused == len(PROMPT) - 1
    for answer in (written, read):
        assert_right(tiny(name), PROMPT, answer)


@wide
@pytest.mark.parametrize(("name", "options"), [("gemma3", {"kv_cache_dtype": "int8"}), ("qwen3.5", {})])
def test_layouts_that_compute_the_same_bits_store_the_same_bytes(tiny, store, name, options):
    stored = []
    for layout in ({"tokens_per_block": 32}, STAGES | {"tokens_per_block": 8}):
        store.client.flushall()
        answer_on(tiny(name), store, backend="cpu", **options | layout)
        stored.append(stored_entries(store))
    # Where a worker has further resume points depends on its blocks.
    shared = stored[0].keys() & stored[1].keys()
    assert len(shared) >= 9 and len({label for _, label in shared}) == 2
    assert all(stored[0][key] == stored[1][key] for key in shared)


@wide
def test_tensor_and_context_ranks_store_the_same_values_in_the_same_order(tiny, store):
    answer_on(tiny("gemma3"), store)
    plain = stored_entries(store)
    store.client.flushall()
    answer_on(tiny("gemma3"), store, **TENSOR | STRIPES)
    sharded = stored_entries(store)
    assert plain and sharded.keys() == plain.keys()
    for key, payload in plain.items():
        np.testing.assert_allclose(np.frombuffer(sharded[key], "<f4"), np.frombuffer(payload, "<f4"), atol=1e-3)
