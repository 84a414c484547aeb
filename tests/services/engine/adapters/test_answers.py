"""Adapters that PEFT wrote give PEFT's answers, across the link and in any company."""

import sys
import warnings
import zlib
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file
from triton.runtime.interpreter import InterpretedFunction

from support.adapters import (
    adapted_logprobs,
    assert_all_right,
    assert_right_with,
    mixed_answers,
    write_adapter,
)
from support.checkpoints import (
    ARCHITECTURES,
    FLAGSHIPS,
    HYBRIDS,
    LARGE,
    MIXED_CACHES,
    ROTARY,
    random_prompt,
    save_checkpoint,
    stored_tensors,
)
from support.drafter_checkpoints import good_draft_model, good_eagle3, predictable
from support.drafts import REPETITIVE, draft_counts, speculating
from support.family_cases import UNEVEN
from support.forked_ranks import on_replicas
from support.packers import Gptq, quantized_copies, with_tensors
from support.pair import Pair, Side
from support.reference import TOLERANCE, assert_right
from support.servers import TINY, started_apart
from transom.proto.generate import PromptScores
from transom.services.engine.execution import model_runner
from transom.services.engine.scheduling.adapter_slots import PageIn
from transom.services.engine.startup import loading, memory
from transom.services.engine.step import in_first_adapter_slot
from transom.services.kernels.cpu.team import Team

QUICK = ("gemma3", "deepseek-v3")
FAMILIES = sorted({*ARCHITECTURES, *LARGE, *MIXED_CACHES, *HYBRIDS, *FLAGSHIPS, "deepseek-v2-lite"} - {"kimi-k2"})


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


@pytest.fixture
def mix(adapter_for):
    return lambda model: [adapter_for(model), None, adapter_for(model, 1)]


@pytest.mark.parametrize("name", [name if name in QUICK else wide(name) for name in FAMILIES])
def test_a_familys_adapters_are_right_in_a_mixed_batch_and_have_the_same_bits_alone(tiny, mix, name):
    adapters = mix(tiny(name))
    pair = Pair(tiny(name), backend="cpu", **UNEVEN)
    answers = mixed_answers(pair, adapters)
    assert_all_right(tiny(name), adapters, answers)
    assert any(pair.blocks_moved) and not pair.failures

    for folder, (prompt, answer) in zip(adapters, answers, strict=True):
        digest = b"" if folder is None else pair.add_adapter(folder)
        assert pair.answer(prompt, max_tokens=6, remote=False, adapter=digest, salt=b"alone") == answer
    pair.assert_clean()


def test_patterns_rslora_and_some_layers_in_any_dtype(tiny, tmp_path):
    model = tiny("gemma3")
    patterns = {
        "rank_pattern": {r"layers\.1\..*_proj": 7, "k_proj": 1, "^model.layers.2.mlp.down_proj": 9},
        "alpha_pattern": {"self_attn.[qv]_proj": 2.5, "v_proj": 40, "proj": 99},
    }
    adapters = [
        write_adapter(model, tmp_path / "patterns", dtype=torch.bfloat16, use_rslora=True, **patterns),
        write_adapter(model, tmp_path / "few", dtype=torch.float16, target_modules=["v_proj"], layers_to_transform=[1]),
    ]
    assert_all_right(model, adapters, mixed_answers(Pair(model), adapters))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "module"), [("gpt-oss", "layers.0.mlp.router"), ("nemotron-h", "layers.0.mixer.out_proj")]
)
def test_a_layer_that_todays_peft_does_not_adapt_is_as_if_merged(tiny, tmp_path, name, module):
    """Earlier releases of PEFT and transformers did write such adapters."""
    model = tiny(name)
    tensors = stored_tensors(model)
    [stored] = [key for key in tensors if key.endswith(f"{module}.weight")]
    outputs, inputs = tensors[stored].shape
    generator = torch.Generator().manual_seed(0)
    a, b = (0.2 * torch.randn(shape, generator=generator) for shape in ((4, inputs), (outputs, 4)))
    folder = tmp_path / "adapter"
    folder.mkdir()
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 8}')
    prefix = f"base_model.model.{stored.removesuffix('.weight')}"
    save_file({f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}, folder / "adapter_model.safetensors")
    merged = with_tensors(model, tmp_path / "merged", tensors | {stored: tensors[stored] + 2 * b @ a})
    assert_right(merged, *mixed_answers(Pair(model), [folder])[0])


@pytest.mark.parametrize("name", ["gemma3", wide("gemma4")])
def test_a_prompt_is_scored_with_its_adapter_beside_another(tiny, adapter_for, name):
    model = tiny(name)
    pair = Pair(model, **UNEVEN)
    prompt = random_prompt(40)
    other = pair.submit(random_prompt(5), 12, remote=False, adapter=pair.add_adapter(adapter_for(model, 1)))
    scored = pair.submit(prompt, 1, remote=False, score_prompt=True, adapter=pair.add_adapter(adapter_for(model)))
    pair.run()
    logprobs = [token.logprob for each in scored.outputs if isinstance(each, PromptScores) for token in each.tokens]
    expected = adapted_logprobs(model, adapter_for(model), prompt[:1], prompt[1:])[range(39), prompt[1:]]
    assert logprobs == pytest.approx(expected.tolist(), abs=TOLERANCE)
    assert_right_with(model, adapter_for(model, 1), other.prompt, other.answer)


@pytest.mark.wide
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_quantized_base_whose_every_matrix_has_its_own_act_order(mix, tmp_path, ranks):
    config = hf.Qwen2Config(**ROTARY | {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2})
    packer = Gptq(group=32, order_by=lambda name: zlib.crc32(name.encode()))
    quantized, twin = quantized_copies(save_checkpoint(config, tmp_path / "source"), tmp_path, packer)
    adapters = mix(twin)
    serve = partial(mixed_answers, adapters=adapters)
    [answers] = on_replicas(quantized, serve, backend="torch", tensor_parallel_size=ranks)
    assert_all_right(twin, adapters, answers)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gemma3", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        wide("gemma4", {"pipeline_parallel_size": 2}),
        wide("qwen3-next", {"tensor_parallel_size": 2}),
        wide("deepseek-v4", {"tensor_parallel_size": 2}),
        wide("deepseek-v3.2", {"tensor_parallel_size": 2, "context_parallel_size": 2}),
        wide("nemotron-h-latent", {"data_parallel_size": 2, "enable_expert_parallel": True}),
    ],
)
def test_ranks_cut_an_adapter_as_they_cut_the_base(tiny, mix, name, layout):
    adapters = mix(tiny(name))

    def serve(replica):
        return mixed_answers(replica, adapters[replica.index :])

    for index, answers in enumerate(on_replicas(tiny(name), serve, max_num_tokens=27, **layout)):
        assert_all_right(tiny(name), adapters[index:], answers)


def test_padded_graphs_serve_steps_with_adapters_and_without(tiny, mix):
    replays = []

    def replay(run):
        replays.append(run)
        return run()

    model = tiny("gemma3")
    pair = Pair(model, backend="torch", enable_lora=True)
    pair.generation.runner.record_graphs(pair.generation.engine.layout, 4, lambda run: partial(replay, run))
    for adapters in (mix(model), [None] * 3):
        assert_all_right(model, adapters, mixed_answers(pair, adapters, remote=False))
    assert len(replays) == len(pair.generation.steps) - 2 and len(set(replays)) == 2


def test_a_cpu_replay_serves_an_adapter_that_came_after_it_was_recorded(tiny, adapter_for, monkeypatch):
    model = tiny("gemma3")
    pair = Pair(model, backend="cpu", max_loras=1)
    tapes = []
    replay = Team.replay
    monkeypatch.setattr(Team, "replay", lambda team, tape: tapes.append(tape) or replay(team, tape))
    for adapters in ([None], [adapter_for(model)], [adapter_for(model, 1)], [None]):
        assert_all_right(model, adapters, mixed_answers(pair, adapters))
    assert len(tapes) == 4 * 6 - 2 and len(set(map(id, tapes))) == 2


def test_a_step_without_adapters_enters_none_of_the_projections_wrappers(tiny, adapter_for):
    pair = Pair(tiny("gemma3"), backend="torch")

    def wrappers_entered(**fields):
        entered = []
        sys.setprofile(lambda frame, *_: entered.append(frame.f_code.co_qualname))
        try:
            pair.answer(random_prompt(5), max_tokens=1, **fields)
        finally:
            sys.setprofile(None)
        return [name for name in entered if name.startswith(("_Site", "_Switch", "TorchLora"))]

    assert wrappers_entered(adapter=pair.add_adapter(adapter_for(tiny("gemma3"))))
    assert not wrappers_entered()


@pytest.mark.wide
def test_tritons_kernels_in_graphs(tiny, tmp_path):
    model = tiny("kimi-k2", num_hidden_layers=1)
    adapter = write_adapter(model, tmp_path, target_modules=["kv_b_proj", "o_proj", "lm_head"])
    options = {"backend": "triton", "max_batch_size": 1, "max_loras": 1, "max_lora_rank": 4, "enable_lora": True}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # It meets unseen slots' NaN.
        pair = Pair(model, context={"backend": "torch"}, **options)
        assert_all_right(model, [adapter], mixed_answers(pair, [adapter], max_tokens=2))


@pytest.mark.wide
@pytest.mark.parametrize("name", ["gemma4", "glm-5"])
def test_a_step_with_adapters_reads_nothing_back_from_the_device(tiny, adapter_for, monkeypatch, name):
    # A meta tensor has no values, so whatever would wait for a GPU, or spoil a capture, raises.
    monkeypatch.setattr(loading.devices, "choose_device", lambda *_: torch.device("meta"))
    monkeypatch.setattr(model_runner.LaunchedStep, "wait", lambda _: None)
    monkeypatch.setattr(model_runner, "copy_to_host", lambda table: table)
    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: None)
    side = Side(None, "generation", tiny(name), backend="triton", enable_lora=True, max_batch_size=4)
    adapter = side.adapter_loader.read(str(adapter_for(tiny(name))))
    for lengths in ([1, 1, 1], [1, 5, 2]):
        step = memory.trial_step(lengths, side.engine.layout, kv_only=False)
        step = replace(step, batch=in_first_adapter_slot(step.batch), page_ins=(PageIn(0, adapter),))
        assert side.runner.launch_sampling(side.runner.launch_forward(step)).sampled.shape == (3, 21, 2)


@pytest.mark.wide
def test_real_ranks_and_stages_page_adapters_in_beside_their_transfers(tiny, adapter_for):
    model = tiny("gemma3")
    adapters = {f"adapter{seed}": adapter_for(model, seed) for seed in range(2)}
    options = [*TINY, "--max-loras=1", *(f"--lora-modules={name}={folder}" for name, folder in adapters.items())]
    layouts = {"context": ["--pipeline-parallel-size=2"], "generation": ["--tensor-parallel-size=2"]}
    with started_apart(model, *options, role_options=layouts) as service:
        for seed, name in enumerate([*adapters, *adapters]):
            service.model = name
            prompt = random_prompt(40, seed)
            assert_right_with(model, adapters[name], prompt, service.answer(prompt))
        assert all(service.blocks_moved().values()) and not service.failures()


@pytest.mark.parametrize("method", ["ngram", wide("draft_model"), wide("eagle3")])
def test_drafts_change_no_bit_of_an_adapters_answer(tiny, mix, tmp_path, method):
    model, options, fields = tiny("gemma3"), speculating(), {"sampling": REPETITIVE, "temperature": 2.0}
    if method != "ngram":
        model = predictable(tiny("llama"), tmp_path / "target")
        drafter = (good_eagle3 if method == "eagle3" else good_draft_model)(model, tmp_path / "drafter")
        options, fields = speculating(method, model=str(drafter)), {}
    pair = Pair(model, backend="cpu", **options)
    answers = mixed_answers(pair, mix(model), 24, **fields)
    assert answers == mixed_answers(Pair(model, backend="cpu"), mix(model), 24, **fields)
    assert all(draft_counts(pair.generation)) and not pair.failures
    pair.assert_clean()
