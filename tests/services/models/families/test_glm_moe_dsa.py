"""GLM-5 against Hugging Face. Every other layer of the tiny model shares the choice of the one before it."""

import pytest

from support.checkpoints import edited_copy, folder_with_config, random_prompt, stored_tensors
from support.family_cases import (
    SCENARIOS,
    check_draft_layers_are_skipped,
    check_narrow_kv_with_an_indexer,
    family_cases,
)
from support.pair import Pair
from support.reference import assert_right
from transom import TransomError
from transom.services.models.config import read_spec

NAME = "glm-5"
PROMPT = random_prompt(60)
CASES = family_cases([NAME], quick=[(NAME, "reuse")], without=[(NAME, "narrow-kv")])


@pytest.mark.parametrize(("name", "scenario"), CASES)
def test_a_scenario(tiny, name, scenario):
    SCENARIOS[scenario](tiny(name))


@pytest.mark.wide
def test_8_bit_kv_changes_few_choices_and_little_else(tiny, tmp_path, monkeypatch):
    check_narrow_kv_with_an_indexer(tiny(NAME), tmp_path, monkeypatch)


def test_a_layer_that_shares_a_choice_keeps_no_keys_for_an_indexer(tiny):
    assert [cache.label for cache in read_spec(tiny(NAME)).caches] == ["full", "indexer", "full"] * 2


def test_the_welcome_calls_every_layer_sparse(tiny):
    assert read_spec(tiny(NAME)).describe_windows() == "4 layers with sparse attention"


def test_attending_densely_is_wrong(tiny, tmp_path):
    pair = Pair(edited_copy(tiny(NAME), tmp_path / "model", index_topk=256), backend="torch")
    with pytest.raises(AssertionError, match=r"wrong tokens|off by"):
        assert_right(tiny(NAME), PROMPT, pair.answer(PROMPT))


def test_a_config_may_turn_sharing_on_for_weights_that_have_every_indexer(tiny, tmp_path):
    unshared = tiny(NAME, indexer_types=None)
    assert "model.layers.3.self_attn.indexer.wk.weight" in stored_tensors(unshared)
    model = edited_copy(unshared, tmp_path / "model", indexer_types=None, index_topk_pattern="FSSF")
    answer = Pair(model, backend="torch").answer(PROMPT)
    assert_right(model, PROMPT, answer)
    assert answer != Pair(unshared, backend="torch").answer(PROMPT)
    assert read_spec(model).identity() != read_spec(unshared).identity()


@pytest.mark.wide
def test_the_layer_for_multi_token_prediction_is_skipped(tiny, tmp_path):
    check_draft_layers_are_skipped(tiny(NAME), tmp_path, num_nextn_predict_layers=1)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("indexer_types", ["shared", "full"]),
        ("indexer_types", ["full", "partial"]),
        ("indexer_types", ["full"]),
        ("index_topk_pattern", "Fs"),
        ("indexer_rope_interleave", False),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, field, value):
    with pytest.raises(TransomError, match=field):
        read_spec(folder_with_config(tmp_path, model_type="glm_moe_dsa", num_hidden_layers=2, **{field: value}))
