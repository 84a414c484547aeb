"""DeepSeek V4 against Hugging Face: compressed attention, hyper-connections and hash layers."""

import json
import re
import shutil
from functools import partial

import pytest
import torch
import transformers as hf

from support.checkpoints import COMMON, edited_copy, folder_with_config, random_prompt, stored_tensors
from support.family_cases import (
    SCENARIOS,
    UNEVEN,
    check_narrow_kv_with_an_indexer,
    check_same_bits,
    check_triton,
    check_two_ranks,
    conversation,
    family_cases,
)
from support.packers import with_tensors
from support.pair import Pair
from support.reference import assert_right, reference_model
from support.servers import TINY, served
from support.v4_checkpoints import CONFIG, DENSE, SPARSE
from transom import TransomError
from transom.services.kernels.cpu import replay
from transom.services.models.config import read_spec
from transom.services.models.layers.mixers import rope
from transom.services.models.layers.stacks import LayerStack

NAME = "deepseek-v4"
WIDE = pytest.mark.wide
# It ends within an entry of either rate, and within a block.
PROMPT = random_prompt(71)
CACHES = ["10", "buffer-12", "buffer-3", "compressed-12", "compressed-3", "indexer-3", "indexer-buffer-3"]


@pytest.fixture
def model(tiny):
    return tiny(NAME)


def answer_on_torch(model):
    return Pair(model, backend="torch").answer(PROMPT)


def assert_wrong(model, answer):
    with pytest.raises(AssertionError, match=r"wrong tokens|are off by"):
        assert_right(model, PROMPT, answer)


# These have tests of their own below.
LEFT_OUT = [(NAME, scenario) for scenario in ("generation-ranks", "narrow-kv", "triton")]


@pytest.mark.parametrize(("name", "scenario"), family_cases([NAME], quick=[(NAME, "reuse")], without=LEFT_OUT))
def test_a_scenario(tiny, name, scenario):
    SCENARIOS[scenario](tiny(name))


@pytest.mark.wide
def test_8_bit_kv_changes_little(model, tmp_path, monkeypatch):
    check_narrow_kv_with_an_indexer(model, tmp_path, monkeypatch)


@pytest.mark.wide
def test_triton_gives_the_right_answer(tiny):
    """The interpreter is slow, so this has one layer of each rate."""
    check_triton(tiny(NAME, num_hidden_layers=2, compress_ratios=(4, 128), num_hash_layers=1))


@pytest.mark.wide
def test_bfloat16_has_the_same_bits_however_it_was_computed(model):
    check_same_bits(model, "bfloat16")


@pytest.mark.wide
@pytest.mark.parametrize(("context_block", "generation_block"), [(8, 32), (32, 4)])
def test_the_workers_may_have_unequal_blocks(model, context_block, generation_block):
    blocks = {"context": {"tokens_per_block": context_block}, "generation": {"tokens_per_block": generation_block}}
    pair = Pair(model, backend="cpu", max_num_tokens=27, **blocks)
    local = Pair(model, backend="cpu")
    for salt, (prompt, answer) in enumerate(conversation(partial(pair.answer, max_tokens=9)).values()):
        assert_right(model, prompt, answer)
        assert local.answer(prompt, max_tokens=9, remote=False, salt=bytes([salt])) == answer
    assert all(pair.generation.engine.stats.transfers.blocks) and not pair.failures


@pytest.mark.wide
def test_the_published_rates_and_window_cross_the_link_and_are_reused(tiny, backend):
    model = tiny(NAME, compress_rates=None, sliding_window=128, index_topk=20, max_position_embeddings=1024)
    pair = Pair(model, backend=backend, tokens_per_block=32, max_num_tokens=100, kv_cache_size="16MiB")
    cold = random_prompt(507)  # Its answer finishes the fourth entry of 128 tokens.
    reused = []
    for prompt in (cold, cold, cold + random_prompt(150), cold[:300] + random_prompt(90)):
        client = pair.submit(prompt, max_tokens=9)
        pair.run()
        assert_right(model, prompt, client.answer)
        reused.append(client.outputs[0].reused_tokens)
    assert reused[0] == 0 and min(reused[1:3]) >= len(cold) - 1
    assert all(pair.blocks_moved) and not pair.failures


@pytest.mark.parametrize("scratch", ["on", "off"])
def test_windows_and_buffers_may_be_in_scratch(model, scratch):
    """Scratch is used only if the pool has no room for a whole step."""
    pair = Pair(model, backend="cpu", swa_scratch_reuse=scratch, max_num_tokens=128, kv_cache_size="256KiB")
    for remote, side in ((True, pair.context), (False, pair.generation)):
        prompt = random_prompt(101, seed=remote)
        assert_right(model, prompt, pair.answer(prompt, remote=remote))
        assert (side.engine.cache.scratch_blocks > 0) == (scratch == "on")


@pytest.mark.wide
def test_there_may_be_more_ranks_than_output_groups(tiny):
    check_two_ranks(tiny(NAME, o_groups=1), "generation")


@pytest.mark.wide
def test_two_ranks_give_the_same_bits_across_the_link_as_alone(model):
    options = [*TINY, "--tensor-parallel-size=2"]
    with served(model, *options, "--tokens-per-block=8", "--max-num-tokens=27") as apart:
        turns = conversation(partial(apart.answer, max_tokens=9))
        assert all(apart.blocks_moved().values()) and not apart.failures()
    with served(model, *options, "--context=0", "--no-block-reuse") as alone:
        for prompt, answer in turns.values():
            assert alone.answer(prompt, max_tokens=9) == answer


def test_attending_to_all_entries_is_another_answer(model, tmp_path):
    dense = edited_copy(model, tmp_path / "dense", index_topk=10**12)
    answer = answer_on_torch(dense)
    assert_right(dense, PROMPT, answer)
    assert_wrong(model, answer)


@pytest.mark.parametrize("label", [pytest.param(each, marks=[] if "12" in each else WIDE) for each in CACHES])
def test_the_answer_needs_every_cache_that_crosses_the_link(model, label):
    """Each is lost as soon as it has arrived."""
    pair = Pair(model, backend="cpu", no_async_scheduling=True, **UNEVEN)
    engine = pair.generation.engine
    labels = [group.spec.label for group in engine.layout.groups]
    assert sorted(labels) == CACHES
    client = pair.submit(PROMPT, max_tokens=16)
    pair.run(until=lambda: engine.scheduler.running)
    [sequence] = engine.scheduler.running
    pair.generation.runner.pool[list(sequence.lease.tables[labels.index(label)].pages)] = 0
    pair.run()
    assert all(pair.blocks_moved)
    assert_wrong(model, client.answer)
    assert_right(model, PROMPT, pair.answer(PROMPT, salt=b"intact"))


@pytest.mark.wide
@pytest.mark.parametrize(
    "part", ["attn.compressor.ape", "indexer.compressor.ape", "attn_sink", "tid2eid", "gate.bias", "_base", "_scale"]
)
def test_each_small_tensor_of_the_tiny_model_shows_in_the_answer(model, tmp_path, part):
    tensors = stored_tensors(model)
    flipped = {name: tensor.flip(0) for name, tensor in tensors.items() if name.endswith(part)}
    assert_wrong(model, answer_on_torch(with_tensors(model, tmp_path / "other", tensors | flipped)))


@pytest.mark.wide
@pytest.mark.parametrize(
    "change",
    [{"rope_scaling": None}, {"rope_theta": 500}, {"swiglu_limit": 100.0}, {"hc_sinkhorn_iters": 2}, {"hc_eps": 1e-6}],
    ids=lambda change: next(iter(change)),
)
def test_each_setting_shows_in_the_answer(model, tmp_path, change):
    changed = edited_copy(model, tmp_path / "changed", **change)
    answer = answer_on_torch(changed)
    assert_right(changed, PROMPT, answer)
    assert_wrong(model, answer)


@pytest.mark.wide
def test_the_last_layer_may_be_hashed_and_have_only_a_window(tiny, backend):
    model = tiny(NAME, num_hidden_layers=2, compress_ratios=(128, 0), hc_mult=2, tie_word_embeddings=True)
    pair = Pair(model, backend=backend)
    clients = [pair.submit(random_prompt(length), remote=False) for length in (30, 7, 19)]
    pair.run()
    for client in clients:
        assert_right(model, client.prompt, client.answer)


@pytest.mark.parametrize(
    ("save_original_format", "a_name"),
    [(True, "model.layers.0.attn.norm.weight"), pytest.param(False, "model.layers.0.self_attn.sinks", marks=WIDE)],
)
def test_what_transformers_saves_is_the_same_model(model, tmp_path, save_original_format, a_name):
    saved = shutil.copytree(model, tmp_path / "saved")
    fresh = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(model))
    fresh.load_state_dict(reference_model(str(model)).state_dict())
    fresh.save_pretrained(saved, save_original_format=save_original_format)
    assert "compress_ratios" not in json.loads((saved / "config.json").read_text())
    assert {"model.embed_tokens.weight", a_name} <= set(stored_tensors(saved))
    assert read_spec(saved).identity() == read_spec(model).identity()
    assert answer_on_torch(saved) == answer_on_torch(model)


def test_a_context_worker_reads_nothing_after_the_last_write_to_the_cache(model, tmp_path):
    later = ("layers.3.attn.wo_", "layers.3.ffn", "layers.3.hc_ffn", "hc_head", "norm", "head")
    tensors = {name: torch.zeros(1) if name.startswith(later) else each for name, each in stored_tensors(model).items()}
    pools = []
    for folder in (model, with_tensors(model, tmp_path / "spoiled", tensors)):
        pair = Pair(model, context={"model": folder}, backend="torch")
        pair.warm("context", PROMPT)
        pools.append(pair.context.runner.pool.view(torch.uint8))
    assert torch.equal(*pools)


def test_all_layers_share_two_rope_tables(model, monkeypatch):
    made = []
    make = rope._rotation_table
    monkeypatch.setattr(rope, "_rotation_table", lambda *arguments: made.append(1) or make(*arguments))
    monkeypatch.setattr(rope, "_POSITIONS_AT_ONCE", 30)
    assert_right(model, PROMPT, answer_on_torch(model))
    assert len(made) == 2 * 2  # for each worker


def test_decodes_are_replayed(model, monkeypatch):
    calls = []
    run = LayerStack.__call__
    monkeypatch.setattr(LayerStack, "__call__", lambda *arguments: calls.append(1) or run(*arguments))
    replayed = Pair(model, backend="cpu").answer(PROMPT, max_tokens=40)
    assert len(calls) < 10
    monkeypatch.setattr(replay, "MOST_STREAMS", 0)
    assert Pair(model, backend="cpu").answer(PROMPT, max_tokens=40) == replayed


def planned_parameters(folder):
    return sum(each.copies * each.outputs * each.inputs for each in read_spec(folder).decoder.matrices(ranks=1))


def test_the_planned_weights_are_the_stored_matrices(model):
    tensors = stored_tensors(model)
    matrices = [name for name, each in tensors.items() if each.dim() > 1 and not name.endswith(("ape", "tid2eid"))]
    assert planned_parameters(model) == sum(tensors[name].numel() for name in matrices if not name.startswith("mtp"))


def test_the_planned_weights_of_flash_are_those_of_transformers(tmp_path):
    """Its shape is transformers' default, but for the first two layers."""
    folder = folder_with_config(tmp_path, model_type="deepseek_v4", compress_ratios=[0, 0, *[4, 128] * 20, 4, 0])
    with torch.device("meta"):
        reference = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder))
    assert planned_parameters(folder) == pytest.approx(reference.num_parameters(), rel=1e-4)


def test_yarn_lengthens_the_model_only_if_the_layers_with_entries_have_it(tmp_path):
    plain = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}
    yarn = plain | {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}

    def positions(**ropes):
        config = COMMON | CONFIG | {"rope_scaling": None, "rope_parameters": ropes}
        return read_spec(folder_with_config(tmp_path, **config)).max_positions

    assert positions(main=plain, compress=yarn) == 2048
    assert positions(main=yarn, compress=plain) == 256


def test_ranks_must_have_whole_output_groups_or_parts_of_one(tmp_path):
    spec = read_spec(folder_with_config(tmp_path, **CONFIG | {"num_attention_heads": 12, "o_groups": 4}))
    assert re.search(r"12 query heads in 4 output groups; these sizes would: 1, 2, 4, 12$", spec.tensor_fault(3))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("compress_ratios", [0, 4, 64, 4]),
        ("compress_ratios", [0, 4]),
        ("compress_rates", {SPARSE: 4, DENSE: 4}),
        ("compress_rates", {SPARSE: 1, DENSE: 4}),
        ("compress_rates", {SPARSE: 4}),
        ("num_key_value_heads", 2),
        ("attention_bias", True),
        ("sliding_window", 0),
        ("o_groups", 3),
        ("qk_rope_head_dim", 7),
        ("qk_rope_head_dim", 48),
        ("index_head_dim", 4),
        ("index_topk", 0),
        ("scoring_func", "softmax"),
        ("norm_topk_prob", False),
        ("n_shared_experts", 2),
        ("num_experts_per_tok", 7),
        ("hidden_act", "gelu_new"),
        ("swiglu_limit", 0.0),
        ("hc_mult", 0),
        ("hc_sinkhorn_iters", 0),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, field, value):
    with pytest.raises(TransomError, match=f"the config's {field} = .* is not supported"):
        read_spec(folder_with_config(tmp_path, **CONFIG | {field: value}))
