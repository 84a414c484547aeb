"""The quantized formats that the families with recurrent layers are published in."""

import zlib
from functools import cache

import pytest
import torch

from support.checkpoints import folder_with_config, random_prompt, save_checkpoint, stored_tensors
from support.family_cases import check_twins
from support.hybrid_checkpoints import FULL, RECURRENT, nemotron_h, qwen3_5, qwen3_5_moe, qwen3_next
from support.packers import (
    Awq,
    BlockFp8,
    CompressedTensors,
    Gptq,
    ModelOpt,
    modelopt_copies,
    quantized_copies,
    with_tensors,
)
from support.pair import Pair
from support.reference import assert_right
from support.servers import TINY, started_apart
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup.sizing import weight_bytes
from transom.services.kernels.quantization.formats import LAYER_FORMATS, VOCABULARY_FORMATS
from transom.services.kernels.quantization.rounding import quantize
from transom.services.models.config import read_spec

# A key head's q and k are 16 rows, and its values 48 or 96. So parts and ranks begin inside blocks and groups of 32.
QWEN = {"num_hidden_layers": 3, "layer_types": [RECURRENT, FULL, RECURRENT], "intermediate_size": 96}
QWEN |= {"linear_num_value_heads": 8, "linear_value_head_dim": 12}
QWEN_MOE = QWEN | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "num_experts": 4}
NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 12, "intermediate_size": 96, "n_routed_experts": 4}
NEMOTRON |= {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64, "moe_latent_size": 32}
MODELS = {
    "qwen3.5": lambda: qwen3_5(**QWEN),
    "qwen3.5-moe": lambda: qwen3_5_moe(**QWEN_MOE),
    "qwen3-next": lambda: qwen3_next(**QWEN_MOE),
    "nemotron-h": lambda: nemotron_h("ME*-M", **NEMOTRON),
}
GATES = ("in_proj_a", "in_proj_b")
# Each packer with the modules that it leaves wide.
FORMATS = {
    "fp8-block": (lambda: BlockFp8((32, 32)), GATES),
    "gptq-experts": (lambda: Gptq(group=32), ("attn", "shared_expert")),
    "gptq-act-order": (lambda: Gptq(group=32, order_by=lambda name: zlib.crc32(name.encode())), GATES),
    "awq": (lambda: Awq(group=32), GATES),
    "ct-fp8-channel": (lambda: CompressedTensors({".*": "FP8_DYNAMIC"}), ()),
    "ct-int4": (lambda: CompressedTensors({".*": "W4A16"}, group=32), ("in_proj_z",)),
    "modelopt-mixed": (lambda: ModelOpt({r".*\.experts": "NVFP4", ".*": "FP8"}), ("q_proj",)),
}
PROMPT = random_prompt(40)


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda model: save_checkpoint(MODELS[model](), tmp_path_factory.mktemp(model)))


@pytest.fixture(scope="module")
def copies(source, tmp_path_factory):
    """A quantized checkpoint and its twin. A format that is not in FORMATS is a recipe of ModelOpt's."""

    @cache
    def build(name, model):
        folder = tmp_path_factory.mktemp(name)
        if name not in FORMATS:
            return modelopt_copies(source(model), folder, name)
        packer, left_wide = FORMATS[name]
        return quantized_copies(source(model), folder, packer(), wide=left_wide)

    return build


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("fp8-block", "qwen3.5-moe"),
        wide("fp8-block", "qwen3-next"),
        wide("fp8-block", "nemotron-h"),
        wide("gptq-experts", "qwen3.5-moe"),
        wide("gptq-act-order", "qwen3.5"),
        wide("awq", "qwen3-next"),
        wide("ct-int4", "nemotron-h"),
        wide("ct-fp8-channel", "qwen3.5-moe"),
        wide("ct-int4", "qwen3.5"),
        wide("modelopt-mixed", "nemotron-h"),
        wide("FP8_DEFAULT_CFG", "nemotron-h"),
        wide("NVFP4_DEFAULT_CFG", "nemotron-h"),
        wide("NVFP4_DEFAULT_CFG", "qwen3.5-moe"),
    ],
)
def test_a_format_answers_as_its_twin(copies, name, model, backend):
    check_twins(*copies(name, model), backend)


@pytest.mark.wide
def test_two_ranks_may_cut_inside_blocks_of_scales(copies):
    quantized, twin = copies("fp8-block", "nemotron-h")
    with started_apart(quantized, *TINY, "--tensor-parallel-size=2", "--backend=torch") as service:
        assert_right(twin, PROMPT, service.answer(PROMPT, max_tokens=8))
        assert service.blocks_moved()
        assert service.failures() == 0


@pytest.mark.wide
@pytest.mark.parametrize("model", ["qwen3.5-moe", "nemotron-h"])
def test_the_planned_size_is_that_of_the_matrices_that_modelopt_wrote(copies, model):
    quantized, _ = copies("NVFP4_DEFAULT_CFG", model)
    tensors = stored_tensors(quantized)
    matrices = [tensor for tensor in tensors.values() if tensor.dim() == 2]
    # In memory, each row has its own copy of the tensor's scale.
    row_scales = sum(4 * len(matrix) for matrix in matrices if matrix.dtype == torch.uint8)
    planned = weight_bytes(read_spec(quantized), WorkerOptions(dtype="float32"))
    assert planned == sum(matrix.nbytes for matrix in matrices) + row_scales


@pytest.mark.parametrize(
    ("model", "name"), [("qwen3.5-moe", "int4"), wide("qwen3-next", "fp8"), wide("nemotron-h", "int8")]
)
def test_rounding_at_load_spares_the_routers_and_the_gates(source, tmp_path, model, name):
    tensors = stored_tensors(source(model))
    for key, tensor in tensors.items():
        is_vocabulary = "embed" in key or "lm_head" in key
        chosen = VOCABULARY_FORMATS.get(name) if is_vocabulary else LAYER_FORMATS[name]
        is_spared = key.endswith("gate.weight") or any(gate in key for gate in GATES)
        if chosen and tensor.dim() == 2 and not is_spared:
            tensors[key] = quantize(tensor, chosen).dequantize()
    answer = Pair(source(model), backend="torch", quantization=name).answer(PROMPT)
    assert_right(with_tensors(source(model), tmp_path / "twin", tensors), PROMPT, answer)


def test_qwens_gptq_names_the_embedding_but_leaves_it_wide(tmp_path):
    def planned(exceptions):
        section = {"quant_method": "gptq", "bits": 4, "dynamic": exceptions | {"-:.*attn.*": {}}}
        folder = folder_with_config(tmp_path, model_type="qwen3_5_moe", quantization_config=section)
        return weight_bytes(read_spec(folder), WorkerOptions())

    assert planned({"lm_head": {}, "model.language_model.embed_tokens": {}}) == planned({})
