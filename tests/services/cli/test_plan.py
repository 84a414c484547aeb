"""What `transom plan` says of models of the published sizes, which are transformers' defaults."""

import json
import re

import pytest
import torch
import transformers as hf

from support.pair import DEFAULTS, Side
from support.reference import auto_class
from support.servers import run_transom
from transom import TransomError
from transom.services.cli.plan import print_plan
from transom.services.engine.options import WorkerOptions
from transom.services.models.layers.mixers import rope
from transom.services.server.options import ServerOptions

SIZES = ("tensor_parallel_size", "context_parallel_size")
V4_RATES = [0, 0, *[4, 128] * 20, 4]
CONFIGS = {
    "deepseek-v3.2": hf.DeepseekV32Config,
    "deepseek-v4": lambda: hf.DeepseekV4Config(compress_ratios=V4_RATES),
    "glm-5": lambda: hf.GlmMoeDsaConfig(indexer_types=["full", "shared"] * 39),
    "kimi-k2.5": hf.Kimi_K25Config,
    "minimax-m2": hf.MiniMaxM2Config,
    "gemma3": hf.Gemma3Config,
}


@pytest.fixture
def plan(tmp_path, capsys):
    def printed(config, as_json=True, lengths=(8000, 128_000), for_context=None, **options):
        config.save_pretrained(tmp_path)
        options = WorkerOptions(dtype="bfloat16", kv_cache_size="20GiB", **options)
        context_options = for_context and options.model_copy(update=for_context)
        capsys.readouterr()
        print_plan(str(tmp_path), ServerOptions(), options, lengths, as_json, context_options)
        output = capsys.readouterr().out
        return json.loads(output) if as_json else output

    return printed


@pytest.mark.parametrize(
    "name", [name if name == "gemma3" else pytest.param(name, marks=pytest.mark.wide) for name in CONFIGS]
)
def test_the_parameters_are_those_of_transformers_text_model(plan, name):
    config = CONFIGS[name]()
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    text_model = torch.nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])
    parameters = plan(config)["parameters"]
    assert parameters == pytest.approx(sum(each.numel() for each in text_model.parameters()), rel=1e-3)
    assert f"{parameters:,}" in plan(config, as_json=False)


def test_v4_sends_its_finished_entries_and_a_few_blocks_to_each_rank(plan):
    short, _ = plan(CONFIGS["deepseek-v4"](), tensor_parallel_size=2)["lengths"]
    entries = 21 * (7999 // 4) * (512 + 128) + 20 * (7999 // 128) * 512
    # The last block has tokens 7968 to 7999. The window begins at 7872, and the unfinished entry of 128 at 7936.
    rows = 43 * 128 * 512 + 20 * 2 * 64 * 512 + 21 * 4 * 32 * (512 + 128)
    assert short["transfer_bytes"] == 2 * (entries + rows) * 2


def test_a_group_counts_its_layers_and_its_caches_apart(plan):
    groups = plan(CONFIGS["deepseek-v4"]())["groups"]
    counts = {group["window"]: (group["layers"], group["caches"]) for group in groups}
    assert counts == {
        "buffer-4": (21, 84),
        "indexer-buffer-4": (21, 84),
        "128": (43, 43),
        "buffer-128": (20, 40),
        "compressed-128": (20, 20),
        "compressed-4": (21, 21),
        "indexer-4": (21, 21),
    }


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize(("name", "most_unused"), [("deepseek-v3.2", 0.05), ("glm-5", 0.05), ("deepseek-v4", 0.26)])
def test_the_unused_room_is_what_does_not_travel(plan, name, most_unused, kv_cache_dtype):
    figures = plan(CONFIGS[name](), kv_cache_dtype=kv_cache_dtype)
    for group in figures["groups"]:
        assert group["unused_block_bytes"] == group["block_bytes"] - group["transfer_block_bytes"]
    _, long = figures["lengths"]
    assert 0 < long["unused_bytes"] < most_unused * long["cache_bytes"]
    assert long["cache_bytes"] - long["unused_bytes"] == pytest.approx(long["transfer_bytes"], rel=0.02)


@pytest.mark.parametrize(
    "name", ["gemma3", *(pytest.param(name, marks=pytest.mark.wide) for name in ("deepseek-v4", "glm-5", "minimax"))]
)
def test_the_rope_tables_are_those_that_a_worker_makes(tiny, name, monkeypatch, capsys):
    tables = []
    make = rope._rotation_table
    monkeypatch.setattr(rope, "_rotation_table", lambda *arguments: tables.append(make(*arguments)) or tables[-1])
    Side(None, "generation", tiny(name), max_model_len=100, backend="torch")
    capsys.readouterr()
    print_plan(str(tiny(name)), ServerOptions(max_model_len=100), WorkerOptions(**DEFAULTS), (), as_json=True)
    assert json.loads(capsys.readouterr().out)["rope_bytes"] == sum(table.nbytes for table in tables) > 0


def test_a_length_far_beyond_the_model_takes_no_memory_to_size(plan):
    tokens = 1 << 50
    [figures] = plan(CONFIGS["deepseek-v4"](), lengths=(tokens,))["lengths"]
    bytes_per_token = 2 * (21 * (512 + 128) // 4 + 20 * 512 // 128)
    assert figures["concurrent_requests"] == 0
    assert figures["transfer_bytes"] == pytest.approx(tokens * bytes_per_token)


def test_each_rank_holds_its_own_layers_and_whole_experts(plan):
    config = CONFIGS["deepseek-v3.2"]()
    whole = plan(config)["weight_bytes"]
    ranks = plan(config, pipeline_parallel_size=4, nnodes=2)["generation"]["ranks"]
    places = [(rank["machine"], rank["first_layer"], rank["layers"]) for rank in ranks]
    assert places == [(0, 46, 15), (0, 31, 15), (1, 16, 15), (1, 0, 16)]
    assert sum(rank["weight_bytes"] for rank in ranks) == whole

    # 256 experts in each of 58 layers, dealt to 3 ranks, which each have all the rest.
    expert_bytes = 58 * 3 * 7168 * 2048 * 2
    ranks = plan(config, data_parallel_size=3, enable_expert_parallel=True)["generation"]["ranks"]
    assert [rank["weight_bytes"] for rank in ranks] == [whole - (256 - own) * expert_bytes for own in (85, 85, 86)]


def test_context_ranks_share_the_latents_that_tensor_ranks_copy(plan):
    figures = [plan(hf.DeepseekV3Config(), lengths=(8193,), **{size: 8}) for size in SIZES]
    [copied], [shared] = (each["lengths"] for each in figures)
    assert shared["transfer_bytes"] == 8192 * 61 * 576 * 2 == copied["transfer_bytes"] / 8
    assert shared["cache_bytes"] == copied["cache_bytes"] / 8


def test_the_command_takes_a_layout_for_each_side(tiny, tmp_path):
    (config := tmp_path / "transom.yaml").write_text(
        "context: {pipeline-parallel-size: 3}\ngeneration: {tensor-parallel-size: 2}"
    )
    command = ["plan", str(tiny("gemma3")), f"--config={config}", "--for-context=pipeline-layer-partition=1,3,2"]
    command += ["--length=97", "--tokens-per-block=8"]
    figures = json.loads(run_transom(*command, "--json").stdout)
    assert [rank["layers"] for rank in figures["context"]["ranks"]] == [2, 3, 1]
    assert [rank["layers"] for rank in figures["generation"]["ranks"]] == [6, 6]

    # Layers 2 and 5 send all 96 tokens, and the others the 16 of the blocks in their window. Each rank gets one head.
    token_bytes = 2 * 32 * 4
    tokens_by_sender = [16 + 96, 16 + 96 + 16, 16]
    assert figures["lengths"][0]["pairs"] == [
        {"context_rank": sender, "generation_rank": receiver, "bytes": tokens * token_bytes}
        for sender, tokens in enumerate(tokens_by_sender)
        for receiver in range(2)
    ]


def test_the_tables_have_a_row_for_ranks_that_are_alike(plan):
    rows = re.sub(r"[│ ]+", " ", plan(hf.DeepseekV3Config(), False, (8193,), context_parallel_size=8))
    assert "\n 0-7 0 0-60 " in rows
    assert "\n 0 0-7 68.62 MiB " in rows


@pytest.mark.parametrize(("option", "value"), [("dtype", "float16"), ("quantization", "int8")])
def test_workers_that_would_not_pair_are_refused(plan, option, value):
    with pytest.raises(TransomError, match=f"cannot pair with the generation worker: its {option} is {value}, not"):
        plan(hf.LlamaConfig(), for_context={option: value})


def test_a_context_worker_that_takes_shorter_prompts_is_pointed_out(plan):
    assert "context worker" not in plan(hf.LlamaConfig(), as_json=False)
    # A token takes half a MiB.
    shown = plan(hf.LlamaConfig(), as_json=False, for_context={"kv_cache_size": 512 << 20})
    assert re.search(r"The context worker takes prompts of only 1,02\d tokens", shown)


def test_a_context_worker_has_all_the_weights_unless_its_role_is_fixed(plan):
    config = hf.LlamaConfig(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4)
    plain, fixed = (plan(config, lengths=(), for_context={"fixed_role": on}) for on in (False, True))
    [whole], [lean] = plain["context"]["ranks"], fixed["context"]["ranks"]
    assert whole == plain["generation"]["ranks"][0]
    head_and_last_mlp = 2 * 64 * (config.vocab_size + 3 * 96)
    assert (
        whole["weight_bytes"] - lean["weight_bytes"] == plain["context"]["decoding_weight_bytes"] == head_and_last_mlp
    )
    assert "would leave out up to 3.941 MiB" in " ".join(plan(config, as_json=False, lengths=()).split())
    shown = " ".join(plan(config, as_json=False, lengths=(), context_parallel_size=2).split())
    assert "The generation worker cannot change role: it has --context-parallel-size" in shown


def test_slots_for_adapters_count_only_once_they_are_asked_for(plan):
    config = hf.LlamaConfig(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4)
    [without], [with_slots] = (plan(config, lengths=(), enable_lora=on)["generation"]["ranks"] for on in (False, True))
    slot_width = 2 * (4 * (64 + 64) + 3 * (64 + 96)) + 64 + config.vocab_size
    assert with_slots["memory_bytes"] - without["memory_bytes"] == 8 * 64 * slot_width * 2
    assert "Slots for adapters take 33.25 MiB more" in plan(config, as_json=False, lengths=(), enable_lora=True)
