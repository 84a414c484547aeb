"""Qwen3.5, its MoE models and Qwen3-Next, against Hugging Face."""

import json
from itertools import product

import pytest
import torch
import transformers as hf

from support.checkpoints import edited_copy, folder_with_config, random_prompt, save_checkpoint, stored_tensors
from support.family_cases import SCENARIOS, family_cases
from support.hybrid_checkpoints import FULL, HYBRIDS, RECURRENT, qwen3_next
from support.packers import with_tensors
from support.pair import Pair
from support.reference import assert_right
from transom import TransomError
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup.sizing import weight_bytes
from transom.services.models.config import read_spec

NAMES = ["qwen3.5", "qwen3.5-moe", "qwen3-next"]
PROMPT = random_prompt(40)
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
VISION |= {"patch_size": 2, "num_position_embeddings": 4}
MULTIMODAL = {"qwen3.5": hf.Qwen3_5Config, "qwen3.5-moe": hf.Qwen3_5MoeConfig}
# The families share most of their layers, so each of the slow scenarios is left to one or two of them.
SLOW = ["context-ranks", "generation-ranks", "triton"]
KEPT = [("qwen3.5", "triton"), ("qwen3.5-moe", "generation-ranks"), ("qwen3-next", "context-ranks")]
CASES = family_cases(
    NAMES,
    quick=[("qwen3.5", "reuse"), ("qwen3-next", "reuse-torch")],
    without=[case for case in product(NAMES, SLOW) if case not in KEPT],
)


@pytest.mark.parametrize(("name", "scenario"), CASES)
def test_a_scenario(tiny, name, scenario):
    SCENARIOS[scenario](tiny(name))


def multimodal_copy(tiny, name, folder):
    """What `save_pretrained` writes for the tiny text model with a vision tower beside it."""
    text = hf.AutoModelForCausalLM.from_pretrained(tiny(name))
    config = MULTIMODAL[name](text_config=HYBRIDS[name]().to_dict(), vision_config=VISION)
    model = hf.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(with_tensors(tiny(name), folder, {}))
    return folder, model


@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_text_half_of_a_multimodal_model_runs_as_saved_and_as_published(tiny, tmp_path, name):
    saved, model = multimodal_copy(tiny, name, tmp_path / "saved")
    assert_right(tiny(name), PROMPT, Pair(saved, backend="torch").answer(PROMPT))

    # Qwen's own files have the names and the stacks of the model in memory, and layers that draft tokens.
    tensors = model.state_dict() | {"mtp.fc.weight": torch.ones(64, 128), "mtp.layers.0.mlp.gate.weight": torch.ones(1)}
    assert {"model.language_model.layers.0.linear_attn.A_log", "model.visual.pos_embed.weight"} < {*tensors}
    assert ("model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors) == (name == "qwen3.5-moe")
    published = with_tensors(saved, tmp_path / "published", tensors)
    assert_right(tiny(name), PROMPT, Pair(published, backend="torch").answer(PROMPT))


def test_a_tied_head_biases_weights_that_are_not_renormalized_and_yarn(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
    fields = {"tie_word_embeddings": True, "attention_bias": True, "norm_topk_prob": False, "decoder_sparse_step": 2}
    model = save_checkpoint(qwen3_next(rope_parameters=rope, linear_conv_kernel_dim=2, **fields), tmp_path)
    assert "lm_head.weight" not in stored_tensors(model)
    assert read_spec(model).max_positions == 512
    assert_right(model, PROMPT, Pair(model, backend="torch").answer(PROMPT))


def test_qwen3_5_renormalizes_an_moe_in_every_layer_whatever_the_config_says(tiny, tmp_path):
    leftovers = {"norm_topk_prob": False, "mlp_only_layers": [0], "decoder_sparse_step": 2}
    model = edited_copy(tiny("qwen3.5-moe"), tmp_path / "edited", **leftovers)
    assert_right(model, PROMPT, Pair(model, backend="torch").answer(PROMPT))


def test_an_older_config_gives_an_interval_and_a_rope_without_sections(tmp_path):
    older = {"full_attention_interval": 3, "partial_rotary_factor": 0.5, "rope_theta": 1e7, "rope_scaling": None}
    spec = read_spec(folder_with_config(tmp_path, model_type="qwen3_next", num_hidden_layers=4, **older))
    assert [cache.label for cache in spec.caches] == ["state", "state", "full", "state"]
    attention = spec.decoder.layers[2].mixer
    assert (attention.rotary_size, attention.rope["rope_theta"]) == (128, 1e7)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("qwen3.5", {"layer_types": [RECURRENT, FULL, FULL, "sliding_attention"]}),
        ("qwen3.5", {"hidden_act": "gelu_new"}),
        ("qwen3.5", {"output_gate_type": "sigmoid"}),
        ("qwen3.5", {"attn_output_gate": False}),
        ("qwen3.5", {"linear_num_key_heads": 4}),
        ("qwen3.5", {"linear_num_key_heads": 0}),
        ("qwen3.5", {"linear_conv_kernel_dim": 1}),
        ("qwen3.5-moe", {"num_experts_per_tok": 7}),
        ("qwen3.5-moe", {"shared_expert_intermediate_size": 0}),
        ("qwen3-next", {"decoder_sparse_step": 0}),
        ("qwen3-next", {"use_sliding_window": True}),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tiny, tmp_path, name, fields):
    [field] = fields
    with pytest.raises(TransomError, match=f"the config's {field} = "):
        read_spec(edited_copy(tiny(name), tmp_path / "edited", **fields))


@pytest.mark.parametrize("share", [0.0, 0.1, 2.0])
def test_rope_must_take_whole_pairs_of_a_heads_channels(tiny, tmp_path, share):
    rope = json.loads((tiny("qwen3.5") / "config.json").read_text())["rope_parameters"]
    edited = edited_copy(tiny("qwen3.5"), tmp_path / "edited", rope_parameters=rope | {"partial_rotary_factor": share})
    with pytest.raises(TransomError, match=f"the config's partial_rotary_factor = {share}"):
        read_spec(edited)


@pytest.mark.parametrize("name", NAMES)
def test_the_planned_weights_are_the_checkpoints_matrices(tiny, name):
    matrices = [tensor for tensor in stored_tensors(tiny(name)).values() if tensor.dim() == 2]
    assert weight_bytes(read_spec(tiny(name)), WorkerOptions(dtype="float32")) == sum(each.nbytes for each in matrices)
