"""DeepSeek V3.2 against Hugging Face. Its indexer chooses 11 tokens, so the prompts are several times as long."""

from functools import partial

import pytest
from transformers.models.deepseek_v32 import modeling_deepseek_v32

from support.checkpoints import TOP_K, build_checkpoint, edited_copy, folder_with_config, random_prompt
from support.family_cases import (
    SCENARIOS,
    UNEVEN,
    check_draft_layers_are_skipped,
    check_narrow_kv_with_an_indexer,
    check_reuse,
    family_cases,
)
from support.pair import Pair
from support.reference import assert_right
from transom import TransomError
from transom.services.models.config import read_spec

NAME = "deepseek-v3.2"
CASES = family_cases([NAME], quick=[(NAME, "reuse")], without=[(NAME, "narrow-kv")])


@pytest.mark.parametrize(("name", "scenario"), CASES)
def test_a_scenario(tiny, name, scenario):
    SCENARIOS[scenario](tiny(name))


@pytest.mark.wide
def test_8_bit_kv_changes_few_choices_and_little_else(tiny, tmp_path, monkeypatch):
    check_narrow_kv_with_an_indexer(tiny(NAME), tmp_path, monkeypatch)


@pytest.mark.wide
@pytest.mark.parametrize("context_block_size", [4, 32])
def test_block_sizes_may_differ(tiny, context_block_size):
    check_reuse(tiny(NAME), "cpu", context={"tokens_per_block": context_block_size})


@pytest.mark.parametrize("top_k", [TOP_K + 1, 256], ids=["one-more", "dense"])
def test_attending_to_more_than_the_chosen_tokens_is_wrong_once_there_are_more(tiny, tmp_path, top_k):
    pair = Pair(edited_copy(tiny(NAME), tmp_path / "model", index_topk=top_k), backend="torch")
    short, long = random_prompt(TOP_K), random_prompt(60)
    assert_right(tiny(NAME), short, pair.answer(short, max_tokens=1))
    with pytest.raises(AssertionError, match=r"wrong tokens|off by"):
        assert_right(tiny(NAME), long, pair.answer(long))


def test_a_top_k_far_past_the_context_takes_no_more_memory_than_the_context(tiny, tmp_path):
    dense, boundless = (edited_copy(tiny(NAME), tmp_path / str(top_k), index_topk=top_k) for top_k in (256, 1 << 50))
    prompt = random_prompt(60)
    assert_right(dense, prompt, Pair(boundless, backend="torch").answer(prompt))


@pytest.mark.wide
@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_ties_fall_as_in_a_stable_sort_also_with_odd_sizes_and_biases(tmp_path, monkeypatch, backend):
    """With one head, ReLU gives about half of all tokens a score of 0."""
    stable = partial(modeling_deepseek_v32.select_topk_indices, deterministic=True)
    monkeypatch.setattr(modeling_deepseek_v32, "select_topk_indices", stable)
    sizes = {"index_head_dim": 9, "kv_lora_rank": 37, "qk_rope_head_dim": 6, "qk_nope_head_dim": 7, "v_head_dim": 5}
    model = build_checkpoint(NAME, tmp_path, index_n_heads=1, attention_bias=True, **sizes)
    prompt = random_prompt(90)
    assert_right(model, prompt, Pair(model, backend=backend, **UNEVEN).answer(prompt))


def test_the_layer_for_multi_token_prediction_is_skipped(tiny, tmp_path):
    check_draft_layers_are_skipped(tiny(NAME), tmp_path, num_nextn_predict_layers=1)


@pytest.mark.wide
def test_dense_and_sparse_mlps_may_come_in_any_order(tmp_path):
    model = build_checkpoint(NAME, tmp_path, mlp_layer_types=["sparse", "dense", "sparse"])
    prompt = random_prompt(40)
    assert_right(model, prompt, Pair(model, backend="torch").answer(prompt))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("index_topk", 0),
        ("index_head_dim", 64),
        ("q_lora_rank", 0),
        ("kv_lora_rank", 0),
        ("qk_nope_head_dim", 0),
        ("qk_rope_head_dim", 0),
        ("v_head_dim", 0),
        ("index_topk_freq", 4),
        ("index_topk_pattern", "S"),
        ("indexer_types", ["shared"]),
        ("indexer_rope_interleave", True),
        ("rope_interleave", False),
        ("scoring_func", "softmax"),
        ("mlp_bias", True),
        ("layer_types", ["full_attention"]),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, field, value):
    with pytest.raises(TransomError, match=field):
        read_spec(folder_with_config(tmp_path, model_type="deepseek_v32", num_hidden_layers=1, **{field: value}))
