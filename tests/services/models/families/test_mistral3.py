"""Mistral 3, with either text model inside, against Hugging Face."""

import json
import shutil
from functools import cache

import pytest
import transformers as hf

from support.checkpoints import ROTARY, edited_copy, folder_with_config, random_prompt, save_checkpoint, stored_tensors
from support.family_cases import SCENARIOS, check_twins, family_cases
from support.packers import BlockFp8, quantized_copies
from support.pair import Pair
from support.reference import assert_right
from transom import TransomError
from transom.services.models.config import read_spec
from transom.services.models.weight_sizes import Division, shard_bytes

ROPE = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 16}
ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4, "max_position_embeddings": 256}
MINISTRAL = ROTARY | {"model_type": "ministral3", "head_dim": 24, "rope_parameters": ROPE}
MISTRAL = ROTARY | {"model_type": "mistral", "head_dim": 24, "sliding_window": None}
VISION = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
MODELS = {
    "ministral": lambda: hf.Mistral3Config(text_config=dict(MINISTRAL), vision_config=dict(VISION)),
    "small": lambda: hf.Mistral3Config(
        text_config=dict(MISTRAL), vision_config=dict(VISION), tie_word_embeddings=False
    ),
    "text-alone": lambda: hf.Ministral3Config(**MINISTRAL, sliding_window=10),
}
PROMPT = random_prompt(60)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: save_checkpoint(MODELS[name](), tmp_path_factory.mktemp(name)))


CASES = family_cases(["ministral"], quick=[("ministral", "reuse")], without=[("ministral", "generation-ranks")])


@pytest.mark.parametrize(("name", "scenario"), CASES)
def test_a_scenario(checkpoint, name, scenario):
    SCENARIOS[scenario](checkpoint(name))


def test_ministral_3_runs_without_the_wrapper_and_with_a_window(checkpoint):
    assert_right(checkpoint("text-alone"), PROMPT, Pair(checkpoint("text-alone")).answer(PROMPT))


@pytest.mark.parametrize(("name", "has_head"), [("small", True), ("ministral", False)])
def test_a_config_that_does_not_mention_the_tie_may_come_with_a_head_or_without(checkpoint, tmp_path, name, has_head):
    """Mistral Small is published with one. transformers saves none for the same config."""
    model = shutil.copytree(checkpoint(name), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    del config["tie_word_embeddings"]
    (model / "config.json").write_text(json.dumps(config))
    assert ("language_model.lm_head.weight" in stored_tensors(model)) == has_head
    assert not read_spec(model).decoder.tied_embeddings
    assert_right(model, PROMPT, Pair(model, backend="torch").answer(PROMPT))


def test_a_head_that_neither_config_ties_must_be_stored(checkpoint, tmp_path):
    model = edited_copy(checkpoint("ministral"), tmp_path / "model", tie_word_embeddings=False)
    with pytest.raises(TransomError, match=r"no tensor lm_head\.weight"):
        Pair(model, backend="torch")


@pytest.mark.wide
def test_fp8_with_a_scale_for_each_tensor_answers_as_its_twin(checkpoint, tmp_path, backend):
    packer = BlockFp8(None, activation_scheme="static")
    check_twins(*quantized_copies(checkpoint("ministral"), tmp_path, packer, wide=["vision_tower"]), backend)


def test_the_planned_weights_are_those_of_mistral_smalls_text_model(tmp_path):
    """Its shape is transformers' default."""
    assert shard_bytes(read_spec(folder_with_config(tmp_path, model_type="mistral3")), Division(), 1, None)[
        0
    ] == pytest.approx(23.57e9, rel=0.001)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINISTRAL | {"rope_parameters": ROPE | {"llama_4_scaling_beta": None}}, "llama_4_scaling_beta = None"),
        ({"model_type": "mistral4"}, "model_type 'mistral4' is not supported"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(TransomError, match=message):
        read_spec(folder_with_config(tmp_path, model_type="mistral3", text_config=text))
