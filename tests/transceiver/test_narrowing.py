"""KV that crosses the link in 8 bits, between two real engines."""

from itertools import product

import pytest
import torch

from support.checkpoints import random_prompt
from support.pair import Page, Pair
from support.reference import assert_right
from transom.proto.precision import KV_DTYPES, KvPath
from transom.proto.transfer import Commit, Refuse, RequestInfo
from transom.services.engine.sequence import State
from transom.services.kernels.quantization.kv_format import KvFormat
from transom.services.kernels.quantization.kv_rows import decode, encode
from transom.services.kvcache.keys import prompt_keys

PROMPT = random_prompt(42)
FORMATS = {"gemma2": {"head_size": 24}, "deepseek-v3": {"head_size": 48, "wide_tail": 8}}
PATHS = [
    KvPath("auto", "fp8", "auto"),
    KvPath("auto", "int8", "auto"),
    KvPath("auto", "int8", "int8"),
    KvPath("fp8", "fp8", "auto"),
    KvPath("fp8", "fp8", "int8"),
    KvPath("int8", "int8", "int8"),
]
OTHER_PATHS = [
    KvPath(sender, link, receiver)
    for sender, link, receiver in product(KV_DTYPES, KV_DTYPES[1:], KV_DTYPES)
    if link == (receiver if sender == "auto" else sender) and (sender, link, receiver) not in PATHS
]


@pytest.fixture
def model(tiny):
    return tiny("gemma2")


def pair_on(path, model, block_sizes=(4, 4), **options):
    sides = [
        {"kv_cache_dtype": dtype, "tokens_per_block": size} for dtype, size in zip(path[::2], block_sizes, strict=True)
    ]
    return Pair(model, *sides, **{"transfer_dtype": path.link, "backend": "torch", "max_num_tokens": 16} | options)


def rows_of(side, tables, group, token):
    """A token's rows in all layers and heads of a group."""
    block_size = side.engine.layout.tokens_per_block
    block = tables[group].at(token // block_size)
    return side.runner.views[0][list(side.engine.cache.arena.pages_of[block]), :, :, :, token % block_size]


def after_travelling(rows, path, shape, dtype):
    if path.sender != path.link:
        rows = encode(rows, KvFormat(path.link, **shape))
    if path.receiver == path.link:
        return rows
    values = decode(rows, KvFormat(path.link, **shape))
    return values.to(dtype) if path.receiver == "auto" else encode(values, KvFormat(path.receiver, **shape))


def assert_rows_arrive(pair, path, shape):
    sender, receiver = pair.context, pair.generation
    client = pair.submit(PROMPT)
    pair.run(until=lambda: client.stream.sequence.state is State.RUNNING)
    keys = prompt_keys(client.stream.prompt, sender.engine.scope, sender.engine.layout.tokens_per_block)
    # The sender still has the same tokens in its cache, but for the last.
    cached = sender.engine.cache.start(sender.engine.cache.planner.plan_resume(keys, 40, {}, 40))
    assert cached.written == 40
    for index, group in enumerate(receiver.engine.layout.groups):
        for token in range(0 if group.spec.keeps_all else len(PROMPT) - group.spec.window, 40):
            sent = rows_of(sender, cached.tables, index, token)
            received = rows_of(receiver, client.stream.sequence.allocated.tables, index, token)
            assert torch.equal(received, after_travelling(sent, path, shape, received.dtype))
    sender.engine.cache.release(cached)
    pair.run()
    assert client.answer and pair.failures == 0
    pair.assert_clean()


@pytest.mark.parametrize("path", PATHS, ids=lambda path: "-".join(path.dtypes))
def test_each_row_is_rounded_only_where_its_type_changes(model, path):
    assert_rows_arrive(pair_on(path, model), path, FORMATS["gemma2"])


@pytest.mark.wide
@pytest.mark.parametrize("path", PATHS + OTHER_PATHS, ids=lambda path: "-".join(path.dtypes))
@pytest.mark.parametrize(("name", "block_sizes"), [("gemma2", (8, 4)), ("deepseek-v3", (4, 8))])
def test_so_it_is_with_mla_and_unequal_blocks_in_16_bits(tiny, name, block_sizes, path):
    assert_rows_arrive(pair_on(path, tiny(name), block_sizes, dtype="bfloat16"), path, FORMATS[name])


def test_a_prefix_that_the_receiver_has_stays_put_and_the_metrics_count_bytes_on_the_link(model):
    pair = Pair(model, context={"transfer_dtype": "int8"})
    arrived = []
    pair.tamper = lambda item: arrived.append(item) or item
    pair.answer(PROMPT[:26], max_tokens=1)
    pair.answer(PROMPT)
    block_bytes = 2 * 2 * 4 * (24 + 4)  # of one layer: K and V of two heads
    assert pair.blocks_moved == [3 + 3, 7 + 5]
    assert sum(item.source.size_bytes for item in arrived if isinstance(item, Page)) == (6 * 2 + 12) * block_bytes
    for side in (pair.context, pair.generation):
        totals = side.engine.stats.transfers
        assert totals.bytes == [6 * 2 * block_bytes, 12 * block_bytes]
        assert totals.bytes_already_cached == 6 * block_bytes
        assert totals.bytes_outside_windows == (4 + 8) * 2 * block_bytes


def test_requests_on_an_exact_path_get_none_of_it(model):
    pair = Pair(model, generation={"transfer_dtype": "fp8"})
    narrowed = pair.answer(PROMPT, max_tokens=9)
    with pytest.raises(AssertionError):
        assert_right(model, PROMPT, narrowed)
    again = pair.submit(PROMPT, max_tokens=9)
    pair.run()
    assert (again.answer, again.outputs[0].reused_tokens) == (narrowed, 41)

    # The reply's own KV never crossed the link, but was computed from KV that did.
    chat = PROMPT + narrowed.tokens
    exact_paths = [{"remote": False}, {"contexts": ()}, {"max_local_prefill": len(chat)}]
    for salt, fields in zip((b"a", b"b", b"c"), exact_paths, strict=True):
        pair.answer(PROMPT, max_tokens=9, salt=salt)
        assert_right(model, chat, pair.answer(chat, salt=salt, **fields))
    pair.assert_clean()


def test_exact_kv_is_preferred_where_enough_of_it_is_cached(model):
    pair = Pair(model, transfer_dtype="fp8")
    pair.warm("generation", PROMPT[:38])
    assert_right(model, PROMPT, pair.answer(PROMPT, max_local_prefill=8))
    assert pair.generation.sent == []


def test_a_preempted_request_leaves_nothing_under_exact_keys(model):
    pair = Pair(model, transfer_dtype="fp8")
    client = pair.submit(PROMPT, max_tokens=20)
    pair.run(until=lambda: len(client.outputs) == 10)
    pair.generation.engine.scheduler.preempt(client.stream.sequence)
    pair.run()
    chat = PROMPT + client.answer.tokens
    assert_right(model, chat, pair.answer(chat, remote=False))


def test_the_disk_keeps_it_from_a_worker_that_restarts_without_the_flag(model, tmp_path):
    def restart_and_ask(**options):
        pair = Pair(model, generation={"disk_cache_path": tmp_path, "disk_cache_size": "1MiB"}, **options)
        client = pair.submit(PROMPT)
        pair.run()
        pair.generation.engine.cache.tree.evict_until_free(pair.generation.engine.cache.arena.page_count)
        pair.run()
        pair.generation.runner.block_copier.disk._lock.close()
        return client.answer, client.outputs[0].reused_tokens

    narrowed, _ = restart_and_ask(transfer_dtype="fp8")
    assert restart_and_ask(transfer_dtype="fp8") == (narrowed, 41)
    exact, reused = restart_and_ask()
    assert reused == 0
    assert_right(model, PROMPT, exact)


def test_a_transfer_that_fails_at_its_end_leaves_an_exact_answer(model):
    pair = Pair(model, transfer_dtype="fp8")
    pair.answer(PROMPT[:30])
    pair.tamper = lambda item: Refuse(reason="no") if isinstance(item, Commit) else item
    assert_right(model, PROMPT, pair.answer(PROMPT))
    assert pair.failures == 1
    pair.assert_clean()


def test_a_receiver_that_cannot_convert_gets_exact_kv_or_none(model, caplog):
    for options, failures in (({"transfer_dtype": "fp8"}, 0), ({"kv_cache_dtype": "fp8", "backend": "torch"}, 1)):
        pair = Pair(model, context=options)
        pair.generation.engine.info = pair.generation.engine.info.model_copy(update={"capabilities": ()})
        assert_right(model, PROMPT, pair.answer(PROMPT))
        assert pair.failures == failures
    assert "the context worker's kv_cache_dtype is fp8, not auto" in caplog.text


@pytest.mark.parametrize(
    ("path", "change", "reason"),
    [
        (PATHS[3], {"link_dtype": "auto"}, "of fp8 to one of auto, KV travels as fp8, not auto"),
        (PATHS[2], {"link_dtype": "fp8"}, "of auto to one of int8, KV travels as int8, not fp8"),
        (PATHS[0], {"link_dtype": "int8"}, "differ in config, weights or dtype"),
        (PATHS[0], {"page_bytes": 1536}, "page_bytes is 1536, not 448"),
    ],
)
def test_a_request_for_another_path_than_the_receivers_keys_have_is_refused(model, path, change, reason):
    pair = pair_on(path, model)
    pair.tamper = lambda item: item.model_copy(update=change) if isinstance(item, RequestInfo) else item
    pair.answer(PROMPT)
    [refusal] = pair.context.sent
    assert reason in refusal.reason
    pair.assert_clean()
