"""Qwen3's MoE models, against Hugging Face."""

from functools import cache

import pytest
import transformers as hf

from support import checkpoints
from support.checkpoints import FULL, ROTARY, SLIDING, WINDOW, edited_copy, random_prompt, save_checkpoint
from support.pair import Pair
from support.reference import assert_right
from support.servers import TINY, started_apart
from transom import TransomError
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup.sizing import weight_bytes
from transom.services.models.config import read_spec

SHAPE = ROTARY | {"head_dim": 24, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 22}
VARIANTS = {
    "as-published": {"norm_topk_prob": True},
    # Layers 1 and 5 have an MoE.
    "some-dense": {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3], "attention_bias": True},
    "windowed": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "no-experts": {"num_experts": 0, "sliding_window": WINDOW},
}
QWEN3_30B_A3B = {"model_type": "qwen3_moe", "torch_dtype": "bfloat16", "num_hidden_layers": 48, "head_dim": 128}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def build(variant):
        return save_checkpoint(hf.Qwen3MoeConfig(**SHAPE | VARIANTS[variant]), tmp_path_factory.mktemp(variant))

    return build


@pytest.mark.parametrize("variant", VARIANTS)
def test_answers_are_right_across_the_link(model, backend, variant):
    pair = Pair(model(variant), backend=backend, max_num_tokens=64)
    prompt = random_prompt(150)
    assert_right(model(variant), prompt, pair.answer(prompt, max_tokens=8))
    assert pair.blocks_moved == [3 if variant == "windowed" else 38]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.wide)])
def test_answers_are_right_between_real_processes(model, ranks):
    folder = model("some-dense")
    prompt = random_prompt(100)
    with started_apart(folder, *TINY, f"--tensor-parallel-size={ranks}") as service:
        assert_right(folder, prompt, service.answer(prompt, max_tokens=16))
        assert (service.blocks_moved(), service.failures()) == ({"full": 25}, 0)


def test_the_tiny_checkpoint_has_the_published_names(model):
    names = checkpoints.stored_tensors(model("as-published")).keys()
    published = ["mlp.gate", "mlp.experts.5.gate_proj", "mlp.experts.5.up_proj", "mlp.experts.5.down_proj"]
    assert {f"model.layers.0.{name}.weight" for name in published} <= names


@pytest.mark.parametrize("field", ["num_experts", "num_local_experts"])
def test_the_number_of_experts_goes_by_either_name(tmp_path, field):
    spec = read_spec(checkpoints.folder_with_config(tmp_path, **QWEN3_30B_A3B, **{field: 16}))
    assert {layer.mlp.experts for layer in spec.decoder.layers} == {16}


def test_the_identity_says_which_layers_are_moe_unless_all_are(model):
    assert read_spec(model("some-dense")).identity()["moe_layers"] == "(1, 5)"
    assert "moe_layers" not in read_spec(model("as-published")).identity()


@pytest.mark.parametrize(
    "fields", [{"num_experts_per_tok": 7}, {"decoder_sparse_step": 0}, {"layer_types": [FULL, SLIDING, SLIDING]}]
)
def test_what_is_not_supported_is_refused_by_name(model, tmp_path, fields):
    [name] = fields
    with pytest.raises(TransomError, match=f"the config's {name} = "):
        read_spec(edited_copy(model("windowed"), tmp_path / "edited", **fields))


def test_the_planned_weights_are_those_of_qwen3_30b_a3b(tmp_path):
    spec = read_spec(checkpoints.folder_with_config(tmp_path, **QWEN3_30B_A3B))
    assert weight_bytes(spec, WorkerOptions()) == pytest.approx(30.5e9 * 2, rel=0.002)
