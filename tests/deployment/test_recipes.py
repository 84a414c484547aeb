"""Each recipe's commands parse, and by `transom plan` its model and its cache fit the GPUs that it names."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers as hf

from transom.services.cli.flags import parse_flags
from transom.services.cli.main import transom
from transom.services.cli.plan import print_plan
from transom.services.engine.options import Share, WorkerOptions
from transom.services.engine.startup.devices import choose_device
from transom.services.engine.startup.memory import UNTRACKED_BYTES
from transom.services.models.ranks import Ranks
from transom.services.router.options import RouterOptions
from transom.services.server.options import ServerOptions

ROOT = Path(__file__).parent.parent.parent
RECIPES = {file.stem: file for file in sorted(ROOT.glob("deploy/recipes/*"))}
GIB = 1 << 30
GPU_BYTES = {"H100": 79 * GIB, "H200": 139 * GIB}
GPUS_PER_MACHINE = 8
STEP_BYTES = 10 * GIB
"""What a recipe leaves for the activations of a step, within the default --gpu-memory-fraction."""

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "experts": {
            "targets": [r"re:.*\.experts\..*"],
            "weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True},
        }
    },
}
# Where the published models differ from transformers' defaults.
KIMI = {"vocab_size": 163_840, "num_attention_heads": 64, "num_key_value_heads": 64, "n_routed_experts": 384}
KIMI |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "max_position_embeddings": 262_144}
V4 = {"compress_ratios": [0, 0, *[4, 128] * 20, 4], "expert_dtype": "fp4"}
CONFIGS = {
    "deepseek-ai/DeepSeek-V3.2": lambda: hf.DeepseekV32Config(quantization_config=FP8),
    "deepseek-ai/DeepSeek-V4-Flash": lambda: hf.DeepseekV4Config(**V4, quantization_config=FP8),
    "MiniMaxAI/MiniMax-M2.5": lambda: hf.MiniMaxM2Config(quantization_config=FP8),
    "moonshotai/Kimi-K2.5": lambda: hf.DeepseekV3Config(**KIMI, quantization_config=INT4_EXPERTS),
    "zai-org/GLM-5-FP8": lambda: hf.GlmMoeDsaConfig(quantization_config=FP8),
}


def running(command, file):
    """The context in which the real CLI would run a command."""
    parent = transom.make_context("transom", [command])
    return transom.commands[command].make_context(command, [f"--config={file}"], parent)


def plan_of(file, folder, capsys):
    with running("plan", file) as context:
        server, options = (parse_flags(kind, context.params) for kind in (ServerOptions, WorkerOptions))
    config = CONFIGS[context.params["model"]]()
    config.dtype = "bfloat16"
    config.save_pretrained(folder)
    capsys.readouterr()
    print_plan(str(folder), server, options, (8000, 128_000), as_json=True)
    return config, options, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", RECIPES)
def test_the_weights_and_the_cache_fit_as_the_recipe_and_the_manual_say(name, tmp_path, capsys):
    text = RECIPES[name].read_text()
    assert "NOT YET RUN ON GPUS" in text
    config, options, plan = plan_of(RECIPES[name], tmp_path, capsys)
    [gpu] = re.findall(rf"with {GPUS_PER_MACHINE} (H\d+)s", text)
    held_bytes = sum(plan[f"{part}_bytes"] for part in ("weight", "rope", "kv_cache", "staging")) + UNTRACKED_BYTES
    assert held_bytes + STEP_BYTES <= GPU_BYTES[gpu] * options.gpu_memory_fraction
    assert plan["max_prompt_tokens"] == config.max_position_embeddings - 1

    weights, cache = (round(plan[key] / GIB) for key in ("weight_bytes", "kv_cache_bytes"))
    assert f"beside {weights} GiB of weights" in text
    short, long = (row["concurrent_requests"] for row in plan["lengths"])
    [row] = [line for line in (ROOT / "docs/deploy.md").read_text().splitlines() if line.startswith(f"| `{name}.yaml`")]
    assert gpu in row
    assert row.endswith(f"| {options.tensor_parallel_size} | {weights} | {cache} | {short} | {long} |")


@pytest.mark.parametrize("name", RECIPES)
def test_the_commands_of_a_recipe_give_each_rank_a_gpu_and_find_each_other(name, monkeypatch):
    file = RECIPES[name]
    commands = re.findall(rf"^#   transom (\w+) --config deploy/recipes/{file.name}$", file.read_text(), re.MULTILINE)
    is_one_machine = "on one machine" in file.read_text()
    assert commands == (["serve"] if is_one_machine else ["context", "generation", "router"])

    with running(commands[-1], file) as router:
        parse_flags(RouterOptions, router.params, "router")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: GPUS_PER_MACHINE)
    gpus = []
    for role in ("context", "generation"):
        with running("serve" if is_one_machine else role, file) as context:
            options, server = (parse_flags(kind, context.params, role) for kind in (WorkerOptions, ServerOptions))
        if not is_one_machine:
            assert router.params[f"{role}_url"] == (f"http://{role}:{server.port}",)
            assert server.host == "0.0.0.0"
        share = Share(place=len(gpus) if is_one_machine else 0)
        count = options.tensor_parallel_size
        gpus += [choose_device(options.device, share, Ranks(rank, count)).index for rank in range(count)]
    assert gpus == list(range(GPUS_PER_MACHINE)) * (1 if is_one_machine else 2)
