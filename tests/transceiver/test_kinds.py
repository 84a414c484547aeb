"""Whole requests with states, chunks, entries or KV of two shapes: what crosses the link, and that it is enough."""

import json

import pytest
import torch

from support.checkpoints import CHUNK, edited_copy, random_prompt
from support.pair import Page, Pair
from support.reference import assert_right, reference_logprobs
from transom import TransomError
from transom.kvcache import KvFormat, Tier
from transom.proto.prompt import Prompt
from transom.proto.tokens import token_buffer
from transom.proto.transfer import Refuse, RequestInfo, WantedBlocks
from transom.services.cli.plan import print_plan
from transom.services.engine.options import WorkerOptions
from transom.services.kernels.quantization.kv_rows import encode
from transom.services.kvcache.keys import prompt_keys
from transom.services.models.config import read_spec
from transom.services.server.options import ServerOptions

RECURRENT = ["qwen3.5", "nemotron-h"]
KINDS = [*RECURRENT, "gemma4", "llama4"]
SPARSE = ["deepseek-v3.2", "glm-5", "deepseek-v4"]
OPTIONS = {"dtype": "float32", "backend": "torch", "tokens_per_block": 4, "max_num_tokens": 13, "kv_cache_size": "2MiB"}
PROMPT = random_prompt(42)


def watched(pair):
    """The spans of the messages that arrive from now on."""
    spans = []

    def note(item):
        if isinstance(item, Page):
            spans.append(item.source)
        return item

    pair.tamper = note
    return spans


def plan_for(model, capsys, lengths, **options):
    capsys.readouterr()
    print_plan(str(model), ServerOptions(), WorkerOptions(**OPTIONS | options), lengths, as_json=True)
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"transfer_all_blocks": True}, marks=pytest.mark.wide),
        pytest.param({"transfer_dtype": "int8"}, marks=pytest.mark.wide),
        pytest.param({"kv_cache_dtype": "fp8", "dtype": "bfloat16", "tokens_per_block": 16}, marks=pytest.mark.wide),
    ],
    ids=lambda options: "-".join(options) or "defaults",
)
@pytest.mark.parametrize("name", KINDS + SPARSE)
def test_the_bytes_that_cross_are_those_of_plan_and_of_the_metrics(tiny, capsys, name, options):
    pair = Pair(tiny(name), no_block_reuse=True, **OPTIONS | options)
    spans = watched(pair)
    plan = plan_for(tiny(name), capsys, (2, 21, 42), **options)
    assert plan["kv_cache_bytes"] == pair.generation.runner.pool.nbytes
    key = "transfer_bytes_all_blocks" if "transfer_all_blocks" in options else "transfer_bytes"
    for row in plan["lengths"]:
        spans.clear()
        pair.answer(random_prompt(row["tokens"]), max_tokens=1)
        assert sum(span.size_bytes for span in spans) == row[key] > 0

    for side in (pair.context, pair.generation):
        totals = side.engine.stats.transfers
        assert sum(totals.bytes) == sum(row[key] for row in plan["lengths"])
        assert totals.bytes_outside_windows == sum(
            row["transfer_bytes_all_blocks"] - row[key] for row in plan["lengths"]
        )
        assert totals.bytes_already_cached == 0
    pair.assert_clean()


@pytest.mark.parametrize("dropped", ["state", "tails"])
@pytest.mark.parametrize("name", RECURRENT)
def test_an_answer_is_wrong_if_the_link_drops_the_state_or_only_its_tails(tiny, name, dropped):
    pair = Pair(tiny(name), no_block_reuse=True, **OPTIONS)
    assert_right(tiny(name), PROMPT, pair.answer(PROMPT))

    # The state is the first group, and its matrices are numbered before its tails.
    state = pair.context.engine.layout.groups[0]
    tails = state.caches * state.heads
    matrices = tails * state.spec.matrices_per_head
    lost = range(matrices if dropped == "tails" else 0, matrices + tails)
    pack = pair.context.pack
    pair.context.pack = lambda span: torch.zeros_like(pack(span)) if span.numbers[0] in lost else pack(span)
    answer = pair.answer(PROMPT)
    assert pair.failures == 0
    with pytest.raises(AssertionError, match=r"wrong tokens|log-probabilities are off"):
        assert_right(tiny(name), PROMPT, answer)


def test_a_state_crosses_once_after_the_last_chunk_and_the_last_token_runs_once(tiny):
    pair = Pair(tiny("qwen3.5"), **OPTIONS)
    spans = watched(pair)
    client = pair.submit(PROMPT, max_tokens=1)
    pair.run(until=lambda: pair.generator.open_transfers)
    state = pair.generation.engine.layout.groups[0]
    of_state = range(sum(part.slice_count(state.heads) for part in state.parts(1)))

    def computed(side):
        return [position for step in side.spans for span in step for position in range(span.start, span.end)]

    pair.run(until=lambda: len(computed(pair.context)) == 41)
    assert spans and not any(span.numbers[0] in of_state for span in spans)
    pair.run()
    assert sorted(number for span in spans for number in span.numbers if number in of_state) == list(of_state)
    assert (computed(pair.context), computed(pair.generation)) == (list(range(41)), [41])
    assert_right(tiny("qwen3.5"), PROMPT, client.answer)


def test_a_prompt_that_ends_with_its_chunk_sends_no_block_of_the_chunked_layers(tiny):
    pair = Pair(tiny("llama4"), **OPTIONS)
    prompt = random_prompt(2 * CHUNK + 1)
    assert_right(tiny("llama4"), prompt, pair.answer(prompt))
    assert pair.blocks_moved == [0, 2 * CHUNK // 4]
    pair.assert_clean()


def test_with_only_chunked_layers_such_a_prompt_needs_no_transfer_at_all(tiny, tmp_path):
    layers = len(read_spec(tiny("llama4")).caches)
    kinds = {"no_rope_layers": [1] * layers, "layer_types": ["chunked_attention"] * layers}
    model = edited_copy(tiny("llama4"), tmp_path / "model", **kinds)
    pair = Pair(model, **OPTIONS)
    for length, blocks in ((2 * CHUNK + 1, 0), (2 * CHUNK + 2, 1)):
        prompt = random_prompt(length)
        assert_right(model, prompt, pair.answer(prompt))
        assert (pair.failures, pair.blocks_moved) == (0, [blocks])
    pair.assert_clean()


@pytest.mark.wide
@pytest.mark.parametrize(("sender", "receiver"), [(16, 4), (4, 16)])
@pytest.mark.parametrize("name", KINDS)
def test_block_sizes_may_differ_for_every_kind_whichever_side_has_the_prefix(tiny, name, sender, receiver):
    pair = Pair(tiny(name), {"tokens_per_block": sender}, {"tokens_per_block": receiver}, **OPTIONS)
    for length in (17, 33, 42, 49):
        for warm in (None, "context", "generation"):
            prompt = random_prompt(length, warm)
            if warm:
                pair.warm(warm, prompt[: length - (1 if warm == "context" else 9)])
            assert_right(tiny(name), prompt, pair.answer(prompt, max_tokens=2))
    assert pair.failures == 0 < min(pair.blocks_moved)
    pair.assert_clean()


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "deepseek-v4", pytest.param("glm-5", marks=pytest.mark.wide)])
def test_only_kv_and_entries_are_narrowed_on_their_way_into_an_8_bit_pool(tiny, name):
    pair = Pair(tiny(name), {"tokens_per_block": 8}, {"kv_cache_dtype": "int8"}, no_block_reuse=True, **OPTIONS)
    sender = pair.context
    pack = sender.pack
    checked = set()

    def checking_pack(span):
        packed = pack(span)
        in_pool = sender.rows(span)[span.rows()].view(-1)
        if span.conversion is None:
            assert torch.equal(packed, in_pool)
        else:
            group = sender.engine.layout.groups[span.conversion.group]
            rows = in_pool.view(torch.float32).view(-1, group.page_shape[-1])
            is_written = rows.isfinite().all(1)
            expected = encode(rows[is_written], KvFormat("int8", rows.shape[1], group.spec.rope_size))
            assert torch.equal(packed.view(len(rows), -1)[is_written], expected)
            checked.add(group.label)
        return packed

    sender.pack = checking_pack
    answer = pair.answer(PROMPT, max_tokens=1)
    labels = {group.label for group in sender.engine.layout.groups}
    assert checked == {label for label in labels if label != "state" and "buffer" not in label}
    # Rounding moves it a little, and a misplaced row or state would move it a lot.
    exact = reference_logprobs(tiny(name), PROMPT, answer.tokens)[0, answer.tokens[0]]
    assert answer.logprobs[0] == pytest.approx(exact.item(), abs=0.1)
    assert pair.failures == 0


def test_of_compressed_attention_only_finished_entries_and_live_blocks_cross(tiny):
    pair = Pair(tiny("deepseek-v4"), **OPTIONS)
    assert_right(tiny("deepseek-v4"), PROMPT, pair.answer(PROMPT))
    engine = pair.generation.engine
    rows = {
        group.label: size / (group.caches * group.page_shape[-1] * 4)
        for group, size in zip(engine.layout.groups, engine.stats.transfers.bytes, strict=True)
    }
    # 41 tokens are prefilled, so the last block has tokens 40 to 43.
    entries = {"compressed-3": 41 // 3, "indexer-3": 41 // 3, "compressed-12": 41 // 12}
    assert rows == entries | {"10": 44 - 32, "buffer-3": 44 - 36, "indexer-buffer-3": 44 - 36, "buffer-12": 44 - 36}


@pytest.mark.wide
def test_narrowed_entries_give_the_same_bits_however_the_blocks_cut_them(tiny):
    # With the published rates, 44 tokens end a stretch of 16 or 32 after three entries.
    model, prompt = tiny("deepseek-v4", compress_rates=None), random_prompt(128 + 45)
    options = OPTIONS | {"backend": "cpu", "kv_cache_size": "8MiB", "no_block_reuse": True}
    answers = []
    for sender, receiver, dtype in ((4, 4, "int8"), (32, 16, "int8"), (16, 32, "int8"), (16, 32, "auto")):
        pair = Pair(
            model, {"tokens_per_block": sender}, {"tokens_per_block": receiver}, transfer_dtype=dtype, **options
        )
        answers.append(pair.answer(prompt))
        assert not pair.failures
    assert answers[0] == answers[1] == answers[2] != answers[3]
    assert_right(model, prompt, answers[3])


def test_blocks_in_which_no_entry_ends_are_not_worth_a_transfer(tiny):
    model, prompt = tiny("deepseek-v4"), random_prompt(41)
    pair = Pair(model, host_cache_size="2MiB", **OPTIONS)
    pair.answer(prompt, max_tokens=1)
    engine = pair.generation.engine
    cache = engine.cache
    while cache.tree.nodes:
        cache.tree.evict_one()
    pair.generation.runner.block_copier.make(cache.take_moves())

    # The host forgets the first block of the entries of 12 tokens, as it does when it is full.
    group = [each.label for each in engine.layout.groups].index("compressed-12")
    key = prompt_keys(Prompt(token_buffer(prompt)), engine.scope, 4).prefix_key(4)
    cache.tiers.free_host_pages += cache.tiers.host.pop((group, key))
    cache.directory.remove(group, key, Tier.HOST)

    pair.generation.sent.clear()
    client = pair.submit(prompt)
    pair.run()
    assert_right(model, prompt, client.answer)
    assert (pair.generation.sent, pair.failures, client.outputs[0].reused_tokens) == ([], 0, 40)
    pair.assert_clean()


def test_a_request_for_only_such_blocks_is_refused(tiny):
    def ask_for_the_first_block(item):
        if not isinstance(item, RequestInfo):
            return item
        windows = dict.fromkeys(item.windows, WantedBlocks(positions=(), hashes=()))
        windows["compressed-12"] = WantedBlocks(positions=(0,), hashes=item.windows["compressed-12"].hashes[:1])
        return item.model_copy(update={"windows": windows})

    pair = Pair(tiny("deepseek-v4"), **OPTIONS)
    pair.tamper = ask_for_the_first_block
    assert_right(tiny("deepseek-v4"), PROMPT, pair.answer(PROMPT))
    assert pair.context.sent == [Refuse(reason="no block that is asked for has a finished entry")]
    pair.assert_clean()


def test_a_state_is_refused_at_any_position_but_the_last(tiny):
    def ask_for_an_earlier_state(item):
        if not isinstance(item, RequestInfo):
            return item
        earlier = WantedBlocks(positions=(3,), hashes=item.windows["full"].hashes[3:4])
        return item.model_copy(update={"windows": item.windows | {"state": earlier}})

    pair = Pair(tiny("qwen3.5"), **OPTIONS)
    pair.tamper = ask_for_an_earlier_state
    assert_right(tiny("qwen3.5"), PROMPT, pair.answer(PROMPT))
    assert pair.context.sent == [Refuse(reason="the state is asked for as block 3, which is not the prompt's last")]
    pair.assert_clean()


@pytest.mark.parametrize(
    "name",
    ["nemotron-h", *(pytest.param(name, marks=pytest.mark.wide) for name in ("qwen3.5", "gemma4", "llama4", *SPARSE))],
)
def test_blocks_of_every_kind_come_back_from_the_host_and_the_disk(tiny, capsys, tmp_path, name):
    plan = plan_for(tiny(name), capsys, (42,))
    request_bytes = plan["kv_cache_bytes"] // plan["lengths"][0]["concurrent_requests"]
    sizes = {"kv_cache_size": 3 * request_bytes, "host_cache_size": 6 * request_bytes, "disk_cache_size": "64MiB"}
    pair = Pair(tiny(name), disk_cache_path=tmp_path, **OPTIONS | sizes)
    prompts = [random_prompt(42, seed) for seed in range(10)]
    for prompt in prompts:
        pair.answer(prompt, max_tokens=1)
    for prompt in reversed(prompts):
        client = pair.submit(prompt, max_tokens=2)
        pair.run()
        assert_right(tiny(name), prompt, client.answer)
        assert client.outputs[0].reused_tokens >= 37
    reused_blocks = pair.generation.engine.cache.reused_blocks
    assert reused_blocks[Tier.HOST] and reused_blocks[Tier.DISK]
    pair.assert_clean()


def test_a_cache_that_is_too_small_for_a_state_says_so(tiny, capsys, caplog):
    state, full = (group["block_bytes"] for group in plan_for(tiny("qwen3.5"), capsys, (2,))["groups"])
    with pytest.raises(TransomError, match=f"shortest request needs {state + full}, of which {state} are its state"):
        plan_for(tiny("qwen3.5"), capsys, (2,), kv_cache_size=state)

    pair = Pair(tiny("qwen3.5"), **OPTIONS | {"kv_cache_size": state + 3 * full, "host_cache_size": state - 1})
    assert "no snapshot fits beside a running request" in caplog.text
    assert f"--host-cache-size has no room for a snapshot, which takes {state} bytes" in caplog.text
    assert_right(tiny("qwen3.5"), PROMPT[:8], pair.answer(PROMPT[:8]))
