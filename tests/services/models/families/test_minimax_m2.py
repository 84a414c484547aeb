"""MiniMax M2 against Hugging Face. Its QK norms span all heads, so its ranks depend on each other within attention."""

import pytest

from support.checkpoints import folder_with_config, random_prompt
from support.family_cases import SCENARIOS, check_draft_layers_are_skipped, family_cases
from support.reference import assert_right
from support.servers import TINY, served
from transom import TransomError
from transom.services.models.config import read_spec

NAME = "minimax"


@pytest.mark.parametrize(("name", "scenario"), family_cases([NAME], quick=[(NAME, "reuse")]))
def test_a_scenario(tiny, name, scenario):
    SCENARIOS[scenario](tiny(name))


@pytest.mark.wide
def test_a_kv_head_that_several_ranks_have_counts_once_in_the_norm(tiny):
    model = tiny(NAME, num_key_value_heads=1)
    prompt = random_prompt(40)
    with served(model, *TINY, "--context=0", "--tensor-parallel-size=2") as service:
        assert_right(model, prompt, service.answer(prompt, max_tokens=6))


@pytest.mark.wide
def test_the_layers_for_multi_token_prediction_are_skipped(tiny, tmp_path):
    check_draft_layers_are_skipped(tiny(NAME), tmp_path, num_mtp_modules=3)


def test_the_published_rotary_dim_makes_rope_partial(tmp_path):
    spec = read_spec(folder_with_config(tmp_path, model_type="minimax_m2", rotary_dim=64, rope_theta=5000000))
    assert {(attention.head_size, attention.rotary_size) for attention in spec.decoder.attentions} == {(128, 64)}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("qk_norm_type", "per_head"),
        ("use_qk_norm", False),
        ("use_routing_bias", False),
        ("scoring_func", "softmax"),
        ("shared_intermediate_size", 64),
        ("attn_type_list", [1, 0]),
        ("sliding_window", 128),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, field, value):
    with pytest.raises(TransomError, match=field):
        read_spec(folder_with_config(tmp_path, model_type="minimax_m2", **{field: value}))
