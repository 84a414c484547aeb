"""What a config says of its quantization: the size that `transom plan` gives, or a refusal by name."""

import json

import pytest
from click.testing import CliRunner

from support.checkpoints import folder_with_config
from transom import TransomError
from transom.services.cli.main import transom
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup.sizing import weight_bytes
from transom.services.models.config import read_spec
from transom.services.models.quantization.modules import ModuleSet

# Llama 2's 7B model, which is transformers' default.
LLAMA = {"model_type": "llama", "dtype": "bfloat16"}
ATTENTION, MLP, VOCABULARY = 32 * 4 * 4096**2, 32 * 3 * 4096 * 11008, 32000 * 4096
LAYERS = ATTENTION + MLP
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}


def compressed(weights=INT4, stored_as="pack-quantized", **fields):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups, **fields}


def planned(folder, section, **options):
    spec = read_spec(folder_with_config(folder, **LLAMA, quantization_config=section), by_type_alone=True)
    return weight_bytes(spec, WorkerOptions(**options))


@pytest.mark.parametrize(
    ("section", "packed", "bits"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, LAYERS, 8 + 32 / 128),
        ({"quant_method": "fp8", "weight_block_size": None, "modules_to_not_convert": ["self_attn"]}, MLP, 8),
        ({"quant_method": "awq", "modules_to_not_convert": None}, LAYERS, 4 + 24 / 128),
        ({"quant_method": "gptq", "bits": 4, "desc_act": True}, LAYERS, 4 + 16 / 128),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1, "lm_head": True}, LAYERS + VOCABULARY, 8),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*attn": {}, "+:.*mlp": {"bits": 8}}}, MLP, 8 + 16 / 128),
        (compressed(), LAYERS + VOCABULARY, 4 + 16 / 32),
        (compressed(ignore=["lm_head", r"re:model\.layers\.\d+\.mlp"]), ATTENTION, 4 + 16 / 32),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*.self_attn"]}, MLP, 4 + 8 / 16),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": "FP8"}}, LAYERS, 8),
        ({"quant_method": "modelopt", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}, 0, 0),
    ],
)
def test_the_planned_size_is_that_of_the_packed_weights(tmp_path, section, packed, bits):
    expected = packed * bits / 8 + (LAYERS + 2 * VOCABULARY - packed) * 2
    assert planned(tmp_path, section) == pytest.approx(expected, rel=0.002)
    assert planned(tmp_path, section, tensor_parallel_size=2) == pytest.approx(expected / 2, rel=0.002)


def test_a_cut_inside_a_group_costs_more_scales(tmp_path):
    # A quarter of the MLP's width is 21.5 groups of 128, so two of the ranks have groups of 64.
    section = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    extra = planned(tmp_path, section, tensor_parallel_size=4) - planned(tmp_path, section) / 4
    assert extra == MLP / 3 / 4 * (4 / 64 - 4 / 128)


@pytest.mark.parametrize("in_config", [None, {"quant_method": "modelopt"}, {"quant_algo": "NVFP4"}])
def test_plan_reads_the_file_of_modelopt_and_names_the_format(tmp_path, in_config):
    folder_with_config(tmp_path, **LLAMA, quantization_config=in_config)
    section = {"quant_algo": "NVFP4", "kv_cache_quant_algo": None, "exclude_modules": ["model.layers.3*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": section}), encoding="utf-8-sig")
    plan = json.loads(CliRunner().invoke(transom, ["plan", str(tmp_path), "--json"]).stdout)
    wide_layers = 3 / 32  # 3, 30 and 31
    expected = LAYERS * ((1 - wide_layers) * 4.5 / 8 + wide_layers * 2) + 2 * VOCABULARY * 2
    assert plan["weight_bytes"] == pytest.approx(expected, rel=0.002)
    assert plan["quantization"] == "fp4 by 1x16 (nvfp4)"


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quant_method = 'bitsandbytes' is not supported"),
        ({"quant_method": "quark"}, "'quark' is not supported, only fp8, compressed-tensors, modelopt, awq, gptq"),
        ({"bits": 4}, "quant_method = None"),
        ("awq", "quantization_config = 'awq'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt = 'e5m2' is not supported"),
        ({"quant_method": "fp8", "weight_block_size": [128, 24]}, "weight_block_size.1 = 24 .* multiple of 16"),
        ({"quant_method": "awq", "version": "GEMV"}, "version = 'gemv' is not supported: it must be 'gemm'"),
        ({"quant_method": "awq", "zero_point": False}, "zero_point = False"),
        ({"quant_method": "gptq"}, "quantization_config.bits is missing"),
        ({"quant_method": "gptq", "bits": 3}, "bits = 3 is not supported: it must be 4 or 8"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 0}, "group_size = 0"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo = 'W4A8_AWQ' is not supported"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "NVFP4_SVD"}}},
            "lm_head.quant_algo = 'NVFP4_SVD'",
        ),
        (compressed(INT4 | {"num_bits": 2}), "group_0.weights.num_bits = 2"),
        (compressed(stored_as="marlin-24"), "format = 'marlin-24'"),
        (compressed(stored_as="dense"), "int4 by group as dense in group_0"),
        (compressed(INT4 | {"type": "float"}, "mxfp4-pack-quantized"), "format = 'mxfp4-pack-quantized'"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "format = 'sparse-24-bitmask'"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config = .* rotated"),
        (compressed(ignore=["re:(mlp"]), r"pattern '\(mlp' is not valid"),
    ],
)
def test_any_other_scheme_is_refused_by_name(tmp_path, section, message):
    with pytest.raises(TransomError, match=message):
        planned(tmp_path, section)


def test_overlapping_targets_are_tried_in_the_order_of_compressed_tensors(tmp_path):
    targets = {16: "Linear", 32: "re:.*proj", 64: "re:.*o_proj", 128: "model.layers.0.mlp.up_proj"}
    groups = {str(size): {"targets": [each], "weights": INT4 | {"group_size": size}} for size, each in targets.items()}
    spec = read_spec(folder_with_config(tmp_path, **LLAMA, quantization_config=compressed(config_groups=groups)))
    modules = ["lm_head", "layers.1.mlp.up_proj", "layers.0.self_attn.o_proj", "layers.0.mlp.up_proj"]
    assert [spec.quantization.scheme_for(module).format.group for module in modules] == list(targets)


def test_gpt_oss_takes_mxfp4_alone(tmp_path):
    with pytest.raises(TransomError, match="method 'fp8', and gpt_oss supports only 'mxfp4'"):
        read_spec(folder_with_config(tmp_path, model_type="gpt_oss", quantization_config={"quant_method": "fp8"}))


@pytest.mark.parametrize(
    ("entry", "is_listed"),
    [
        ("model.layers.1.mlp.gate_proj", True),
        ("language_model.model.layers.1", True),
        ("gate_proj", True),
        ("model.layers.*.mlp", True),
        ("model.language_model.layers.1.m*", True),
        ("re:.*(gate|up)_proj$", True),
        ("gate", False),
        ("model.layers.11", False),
        ("vision_model.model.layers.1.mlp.gate_proj", False),
        ("*.self_attn.*", False),
        ("re:mlp", False),
    ],
)
def test_each_spelling_of_a_module_is_understood(entry, is_listed):
    assert ("layers.1.mlp.gate_proj" in ModuleSet([entry])) == is_listed


@pytest.mark.parametrize(
    ("option", "pool_row", "link_row"), [("--kv-cache-dtype=fp8", 132, 132), ("--transfer-dtype=int8", 256, 132)]
)
def test_plan_sizes_narrow_kv_in_the_pool_and_on_the_link(tmp_path, option, pool_row, link_row):
    arguments = ["plan", str(folder_with_config(tmp_path, **LLAMA)), option, "--length=65", "--json"]
    plan = json.loads(CliRunner().invoke(transom, arguments).stdout)
    rows_in_a_block = 32 * 32 * 2 * 32  # layers, heads, K and V, tokens
    assert plan["groups"][0]["block_bytes"] == rows_in_a_block * pool_row
    assert plan["lengths"][0]["transfer_bytes"] == 2 * rows_in_a_block * link_row


def test_an_unknown_type_of_experts_is_refused_by_name(tmp_path):
    folder_with_config(tmp_path, **LLAMA, quantization_config={"quant_method": "fp8"}, expert_dtype="int4")
    with pytest.raises(TransomError, match="config's expert_dtype = 'int4' is not supported"):
        read_spec(tmp_path)
