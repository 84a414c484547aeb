"""Nemotron-H and Nemotron 3, against Hugging Face."""

import json
from itertools import product

import pytest
import torch
import transformers as hf

from support.checkpoints import edited_copy, random_prompt, save_checkpoint, stored_tensors
from support.family_cases import SCENARIOS, family_cases
from support.hybrid_checkpoints import nemotron_h
from support.packers import with_tensors
from support.pair import Pair
from support.reference import assert_right
from transom import TransomError
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup.sizing import weight_bytes
from transom.services.models.config import read_spec

PROMPT = random_prompt(40)
NAMES = ["nemotron-h", "nemotron-h-latent"]
# The tests of transfers, of quantized formats and of Triton's scan have Mamba-2 in these slow scenarios.
SLOW = ["context-ranks", "generation-ranks", "triton"]
CASES = family_cases(NAMES, quick=[("nemotron-h-latent", "reuse")], without=list(product(NAMES, SLOW)))


@pytest.mark.parametrize(("name", "scenario"), CASES)
def test_a_scenario(tiny, name, scenario):
    SCENARIOS[scenario](tiny(name))


def test_a_published_folder_loads_and_its_code_is_never_run(tiny, tmp_path):
    source = tiny("nemotron-h")
    tensors = stored_tensors(source)
    assert {"backbone.embeddings.weight", "backbone.layers.6.mixer.experts.5.up_proj.weight"} < {*tensors}
    folder = with_tensors(source, tmp_path / "model", tensors | {"mtp.layers.0.eh_proj.weight": torch.ones(64, 128)})

    config = json.loads((folder / "config.json").read_text())
    del config["layers_block_type"]
    config |= {"hybrid_override_pattern": "M-M*-ME", "rope_theta": 10000, "partial_rotary_factor": 1.0}
    config |= {"time_step_limit": [0.0, float("inf")], "num_nextn_predict_layers": 1, "attention_head_dim": 128}
    config["auto_map"] = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "remote.Class")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "remote.py").write_text("raise SystemExit('the code of the checkpoint has run')")
    assert_right(source, PROMPT, Pair(folder, backend="torch").answer(PROMPT))


def test_the_names_and_stacks_of_the_model_in_memory_load_too(tiny, tmp_path):
    source = tiny("nemotron-h-latent")
    tensors = hf.AutoModelForCausalLM.from_pretrained(source).state_dict()
    assert "model.layers.1.mixer.experts.up_proj" in tensors
    folder = with_tensors(source, tmp_path / "model", tensors)
    assert_right(source, PROMPT, Pair(folder, backend="torch").answer(PROMPT))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("pattern", "fields"),
    [
        ("-MM", {"mlp_bias": True, "use_conv_bias": False, "n_groups": 1, "conv_kernel": 6}),
        ("*-*", {}),
        ("M*", {"time_step_limit": (0.8, float("inf"))}),
        # These are not limits.
        ("M*", {"time_step_min": 0.8, "time_step_max": 0.9}),
    ],
)
def test_other_patterns_and_settings(tmp_path, backend, pattern, fields):
    model = save_checkpoint(nemotron_h(pattern, **fields), tmp_path)
    assert_right(model, PROMPT, Pair(model, backend=backend, max_num_tokens=27).answer(PROMPT))


@pytest.mark.parametrize(
    "fields",
    [
        {"layers_block_type": ["mlp", "moe"]},
        {"time_step_limit": [0.0, 0.1]},
        {"mamba_hidden_act": "relu2"},
        {"n_groups": 4},
        {"n_groups": 0},
        {"conv_kernel": 1},
        {"use_bias": True},
        {"attention_bias": True},
        {"sliding_window": 16},
        {"mlp_bias": True},
        {"n_shared_experts": 2},
        {"n_group": 4},
    ],
)
def test_what_is_not_supported_is_refused_by_name(tiny, tmp_path, fields):
    [name] = fields
    with pytest.raises(TransomError, match=f"the config's {name} = "):
        read_spec(edited_copy(tiny("nemotron-h"), tmp_path / "edited", **fields))


@pytest.mark.parametrize("name", NAMES)
def test_the_planned_weights_are_the_checkpoints_matrices(tiny, name):
    matrices = [tensor for tensor in stored_tensors(tiny(name)).values() if tensor.dim() == 2]
    assert weight_bytes(read_spec(tiny(name)), WorkerOptions(dtype="float32")) == sum(each.nbytes for each in matrices)
