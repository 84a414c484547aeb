"""Llama 4, against Hugging Face."""

from functools import cache

import pytest
import transformers as hf

from support.checkpoints import CHUNK, LLAMA4, folder_with_config, random_prompt, save_checkpoint, stored_tensors
from support.family_cases import SCENARIOS, check_split_experts, check_twins, family_cases
from support.packers import CompressedTensors, modelopt_copies
from support.pair import Pair
from support.reference import assert_right
from transom import TransomError
from transom.services.models.config import read_spec
from transom.services.models.weight_sizes import Division, shard_bytes

MAVERICK = LLAMA4 | {"interleave_moe_layer_step": 2, "use_qk_norm": False, "no_rope_layers": [1, 1, 0]}
MAVERICK |= {"num_experts_per_tok": 2, "attention_bias": True}
VISION = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 28, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
MODELS = {
    "scout": lambda: hf.Llama4TextConfig(**LLAMA4),
    "maverick": lambda: hf.Llama4Config(text_config=MAVERICK, vision_config=VISION),
    "unchunked": lambda: hf.Llama4TextConfig(
        **LLAMA4 | {"attention_chunk_size": None, "attn_temperature_tuning": False}
    ),
}
PROMPT = random_prompt(60)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: save_checkpoint(MODELS[name](), tmp_path_factory.mktemp(name)))


CASES = family_cases(["scout"], quick=[("scout", "reuse")], without=[("scout", "context-ranks")])


@pytest.mark.parametrize(("name", "scenario"), CASES)
def test_a_scenario(checkpoint, name, scenario):
    SCENARIOS[scenario](checkpoint(name))


def test_the_published_layout_serves_text(checkpoint, backend):
    model = checkpoint("maverick")
    names = stored_tensors(model).keys()
    assert "language_model.model.layers.1.feed_forward.experts.gate_up_proj" in names
    assert "vision_model.class_embedding" in names
    assert_right(model, PROMPT, Pair(model, backend=backend).answer(PROMPT, max_tokens=12))


def test_the_text_config_alone_may_tie_the_head(tmp_path):
    config = hf.Llama4Config(text_config=LLAMA4 | {"tie_word_embeddings": True}, vision_config=VISION)
    model = save_checkpoint(config, tmp_path)
    assert "language_model.lm_head.weight" not in stored_tensors(model)
    assert_right(model, PROMPT, Pair(model, backend="torch").answer(PROMPT))


def test_chunks_and_the_temperature_can_be_turned_off(checkpoint):
    assert_right(checkpoint("unchunked"), PROMPT, Pair(checkpoint("unchunked")).answer(PROMPT))


@pytest.mark.parametrize(("cached", "blocks"), [(2 * CHUNK - 1, 6), (2 * CHUNK, 0), (2 * CHUNK + 1, 1), (3 * CHUNK, 1)])
def test_only_the_last_chunk_crosses_the_link(checkpoint, cached, blocks):
    pair = Pair(checkpoint("scout"))
    prompt = random_prompt(cached + 1)
    assert_right(checkpoint("scout"), prompt, pair.answer(prompt))
    assert pair.blocks_moved == [blocks, -(-cached // 4)]


@pytest.mark.wide
def test_fp8_experts_that_are_stored_apart_answer_as_their_twins(checkpoint, tmp_path, backend):
    packer = CompressedTensors({".*": "FP8_DYNAMIC"})
    check_split_experts(checkpoint("scout"), tmp_path, packer, backend, has_inputs_first=True)


@pytest.mark.wide
@pytest.mark.parametrize("recipe", ["FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG"])
def test_modelopts_stacked_experts_answer_as_their_twins(checkpoint, tmp_path, recipe):
    check_twins(*modelopt_copies(checkpoint("scout"), tmp_path, recipe), "cpu")


@pytest.mark.parametrize(
    ("fields", "parameters"),
    [({}, 107.8e9), ({"num_local_experts": 128, "interleave_moe_layer_step": 2}, 400.7e9)],
    ids=["scout", "maverick"],
)
def test_the_planned_weights_are_those_of_the_published_text_models(tmp_path, fields, parameters):
    """Scout's shape is transformers' default."""
    spec = read_spec(folder_with_config(tmp_path, model_type="llama4", text_config=fields))
    assert shard_bytes(spec, Division(), 1, None)[0] == pytest.approx(parameters, rel=0.001)
    assert spec.describe_windows() == "36 layers with 8192-token chunks, 12 layers with full attention"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"attention_chunk_size": 0}, "attention_chunk_size = 0"),
        ({"floor_scale": 0}, "floor_scale = 0"),
        ({"num_experts_per_tok": 5}, "num_experts_per_tok = 5"),
        ({"no_rope_layers": [1], "layer_types": ["full_attention"] * 3}, r"no_rope_layers = \[1\]"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 2.0}}, "rope_type = 'yarn'"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, fields, message):
    with pytest.raises(TransomError, match=message):
        read_spec(folder_with_config(tmp_path, model_type="llama4_text", **LLAMA4 | fields))
