"""The length of a model whose config asks for YaRN."""

import json

import pytest
from click.testing import CliRunner

from support.checkpoints import FULL, POSITIONS, SLIDING, edited_copy, folder_with_config, random_prompt
from support.pair import Pair
from support.reference import assert_right
from transom import TransomError
from transom.services.cli.main import transom
from transom.services.models.config import read_spec

PLAIN = {"rope_type": "default", "rope_theta": 1e4}


def yarn(factor, original=None, **fields):
    original = {} if original is None else {"original_max_position_embeddings": original}
    return {"rope_type": "yarn", "factor": factor} | original | fields


@pytest.mark.parametrize("section", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("configured", "rope", "expected"),
    [
        (32768, yarn(4.0, 32768), 131072),
        (32768, {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}, 131072),
        (40960, yarn(4.0, 32768), 131072),
        (32768, yarn(4.0), 131072),
        (1001, yarn(1.5), 1501),
        (131072, yarn(4.0, 32768), 131072),
        (262144, yarn(4.0, 32768), 262144),
        (32768, yarn(0.5, 32768), 32768),
        (65536, yarn(None, 32768), 65536),
        (32768, {"rope_type": "linear", "factor": 4.0}, 32768),
        (32768, {"rope_type": "dynamic", "factor": 4.0}, 32768),
    ],
)
def test_yarn_lengthens_a_model_and_never_shortens_it(tmp_path, section, configured, rope, expected):
    folder = folder_with_config(tmp_path, model_type="qwen3", max_position_embeddings=configured, **{section: rope})
    spec = read_spec(folder)
    assert spec.length_limit(None) == spec.length_limit(expected) == expected
    with pytest.raises(TransomError, match=f"the model has {expected} positions"):
        spec.length_limit(expected + 1)
    assert spec.identity()["max_positions"] == str(configured)


@pytest.mark.parametrize(
    ("full", "sliding", "expected"),
    [
        (yarn(4.0), PLAIN, 4000),
        (yarn(4.0), yarn(2.0), 2000),
        (PLAIN, yarn(4.0), 1000),
        (yarn(4.0), {"rope_type": "dynamic", "factor": 2.0}, 1000),
    ],
)
def test_every_layer_must_reach_the_length(tmp_path, full, sliding, expected):
    fields = {"max_position_embeddings": 1000, "rope_parameters": {FULL: full, SLIDING: sliding}}
    assert read_spec(folder_with_config(tmp_path, model_type="gemma3_text", **fields)).max_positions == expected


@pytest.mark.parametrize("rope", [yarn(0), yarn(-2.0), yarn(float("inf")), yarn("4"), yarn(4.0, -1)])
def test_a_yarn_that_gives_no_length_is_refused(tmp_path, rope):
    with pytest.raises(TransomError, match=r"RoPE field (factor|original_max_position_embeddings)"):
        read_spec(folder_with_config(tmp_path, model_type="qwen3", rope_scaling=rope))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("qwen2", {"rope_scaling": yarn(2.0, POSITIONS)}),
        ("qwen3", {"rope_parameters": yarn(2.0, rope_theta=500.0)}),
        ("gemma3", {"rope_parameters": {FULL: yarn(2.0, rope_theta=500.0), SLIDING: PLAIN}}),
        ("llama-plain", {"rope_scaling": yarn(2.0)}),
    ],
)
def test_answers_past_the_configured_length_are_right(tiny, tmp_path, name, fields):
    folder = edited_copy(tiny(name), tmp_path / "model", **fields)
    prompt = random_prompt(2 * POSITIONS - 4)
    assert_right(folder, prompt, Pair(folder, backend="torch", max_num_tokens=256).answer(prompt, max_tokens=4))


@pytest.mark.parametrize(("rope", "is_lost"), [(yarn(2.0), True), (yarn(2.0, rope_theta=500.0), False)])
def test_a_base_that_rope_scaling_hides_is_reported(tiny, tmp_path, caplog, rope, is_lost):
    spec = read_spec(edited_copy(tiny("llama-plain"), tmp_path / "model", rope_scaling=rope))
    assert (spec.decoder.layers[0].mixer.rope["rope_theta"] != 500.0) == is_lost
    assert ("their rope_theta is not used" in caplog.text) == is_lost


def test_a_plan_has_the_scaled_length(tiny, tmp_path):
    folder = edited_copy(tiny("qwen3"), tmp_path / "model", rope_scaling=yarn(4.0, POSITIONS))
    result = CliRunner().invoke(transom, ["plan", str(folder), "--json"])
    assert json.loads(result.stdout)["max_prompt_tokens"] == 4 * POSITIONS - 1
