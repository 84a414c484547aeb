"""Starting a worker with a drafter: what it is refused, what it is known by, how it warms up, and its plan."""

import json
import logging
import shutil

import pytest
import torch
import transformers as hf
from triton.runtime.interpreter import InterpretedFunction

from support import drafter_checkpoints as drafters
from support.checkpoints import WINDOWED, random_prompt, save_checkpoint
from support.drafts import draft_counts, speculating
from support.pair import DEFAULTS, Pair, Side
from support.servers import TINY, metrics, started_apart
from support.vision_checkpoints import VisionReference, picture
from transom import TransomError
from transom.services.cli.plan import print_plan
from transom.services.engine.execution import model_runner
from transom.services.engine.execution.drafting import runner as speculative
from transom.services.engine.execution.drafting.networks import NetworkDrafter
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup import loading, memory, weights
from transom.services.engine.startup.task import Placement
from transom.services.server.options import ServerOptions

wide = pytest.mark.wide
CASES = [("gemma3", "draft_model"), ("gemma3", "eagle3"), ("qwen3-next", "mtp")]


def started(model, role="generation", **options):
    return Side(None, role, model, **{"backend": "torch", "fixed_role": True} | options)


def test_what_cannot_draft_on_this_worker_is_refused_before_it_loads(tiny, tmp_path, drafter_case, monkeypatch):
    monkeypatch.setattr(weights, "load_decoder", None)
    target, _, drafter = drafter_case("gemma3", "draft_model")
    without_weights = shutil.copytree(drafter, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    one_head = drafters.random_eagle3(
        target, tmp_path / "head", layers={"num_attention_heads": 1, "num_key_value_heads": 1}
    )
    refusals = {
        "cannot find the model of --speculative-config": speculating("draft_model", model=str(tmp_path)),
        "is a folder": speculating("draft_model", model=str(drafter), revision="main"),
        "has no model.safetensors": speculating("draft_model", model=str(without_weights)),
        "does not divide the drafter's": speculating("eagle3", model=str(one_head)) | {"tensor_parallel_size": 2},
    }
    for message, options in refusals.items():
        with pytest.raises(TransomError, match=message):
            started(target, **options)
    with pytest.raises(TransomError, match="needs the checkpoint's MTP weights"):
        started(tiny("qwen3-next"), **speculating("mtp"))


def test_a_drafter_is_known_by_its_weights_and_not_by_its_folder_or_its_depth(tmp_path, drafter_case, caplog):
    good = drafter_case("gemma3", "draft_model")

    def info(drafter, drafts=3):
        return started(good.target, "context", **good._replace(drafter=drafter).options(drafts)).engine.info

    with caplog.at_level(logging.INFO):
        own = info(good.drafter)
    assert f"prefills also fill the KV of the draft model {good.drafter}" in caplog.text
    assert info(shutil.copytree(good.drafter, tmp_path / "copy"), drafts=1).drafter == own.drafter
    assert info(drafters.perturbed_copy(good.drafter, tmp_path / "other")).drafter != own.drafter
    assert started(good.target, "context").engine.info.model == own.model


@pytest.mark.parametrize(
    ("name", "method", "role", "longest"),
    [
        ("gemma3", "draft_model", "generation", 100),
        *(pytest.param(*each, role, 3, marks=wide) for each in CASES for role in ("context", "generation")),
        pytest.param("qwen3-next", "mtp", "generation", 100, marks=wide),
    ],
)
def test_memory_is_measured_with_every_row_and_slot_drafting(drafter_case, monkeypatch, name, method, role, longest):
    measured = []

    def measure(runner, steps):
        measured.extend((step, runner.run(step)) for step in steps)
        return memory.GpuMemory(0, 0, 0)

    monkeypatch.setattr(Placement, "on_gpu", True)
    monkeypatch.setattr(memory, "measure", measure)
    monkeypatch.setattr(memory, "cache_bytes_left", lambda *_: 1 << 20)
    good = drafter_case(name, method)
    options = {"kv_cache_size": None, "max_num_tokens": 14, "max_batch_size": 4, "max_model_len": longest}
    started(good.target, role, **options | good.options())
    assert all(step.drafting for step, _ in measured)
    if role == "generation":
        assert max(len(result.sampled.ids) for _, result in measured) == min(14, 4 * longest)
        assert any(len(step.drafting.slots) == 4 and step.drafting.to_propose.all() for step, _ in measured)


class NoCopyOnHost:
    def __init__(self, _):
        pass

    def resolve(self, tokens, positions):
        return tokens, positions


@wide
@pytest.mark.parametrize(("name", "method"), CASES)
def test_drafting_reads_nothing_back_from_the_device(drafter_case, monkeypatch, name, method):
    # A meta tensor has no values, so whatever would wait for a GPU raises. The warm-up drafts after chunks and decodes.
    monkeypatch.setattr(loading.devices, "choose_device", lambda *_: torch.device("meta"))
    monkeypatch.setattr(model_runner.LaunchedStep, "wait", lambda _: None)
    monkeypatch.setattr(speculative, "copy_to_host", lambda table: table)
    monkeypatch.setattr(speculative, "PendingOnHost", NoCopyOnHost)
    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: None)
    good = drafter_case(name, method)
    propose, proposed = NetworkDrafter.propose, []
    monkeypatch.setattr(NetworkDrafter, "propose", lambda *given: proposed.append(propose(*given)) or proposed[-1])
    started(good.target, backend="triton", max_batch_size=2, **good.options())
    assert [(drafts.device.type, drafts.shape) for drafts in proposed] == [("meta", (1, 2))] * 2


@wide
@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_a_drafter_takes_images_even_without_an_embedding_for_their_placeholder(tiny_vision, tmp_path, method):
    reference = VisionReference(tiny_vision("gemma3"))
    tokens, tiles = reference.prompt([picture(0), "and", picture(2), "differ how?"])
    if method == "draft_model":
        drafter = save_checkpoint(hf.MistralConfig(**WINDOWED | {"vocab_size": tokens[tiles[0].start]}), tmp_path)
    else:
        drafter = drafters.random_eagle3(reference.folder, tmp_path)
    plain = Pair(reference.folder).answer(tokens, tiles=tiles, max_tokens=6)
    # A tile is longer than a step's budget.
    pair = Pair(
        reference.folder, backend="torch", max_num_tokens=3, max_batch_size=1, **speculating(method, model=str(drafter))
    )
    for remote in (True, False):
        assert (
            pair.answer(tokens, tiles=tiles, max_tokens=6, remote=remote, salt=bytes([remote])).tokens == plain.tokens
        )
    assert any(draft_counts(pair.generation)) and all(pair.blocks_moved) and not pair.failures


@wide
@pytest.mark.parametrize(("name", "method"), CASES)
def test_a_context_worker_with_stages_fills_the_drafters_kv_for_another_layout(drafter_case, name, method):
    good, prompt = drafter_case(name, method), random_prompt(70)
    alone = good.pair()
    expected = alone.answer(prompt, max_tokens=24, remote=False)

    config = f"--speculative-config={good.options()['speculative_config']}"
    stages = {"context": ["--pipeline-parallel-size=2", "--tokens-per-block=8", "--max-num-tokens=32"]}
    with started_apart(good.target, *TINY, config, role_options=stages) as service:
        assert service.answer(prompt, max_tokens=24).tokens == expected.tokens
        counted = metrics(service.worker_url("generation"))
        outcomes = tuple(counted["speculative_tokens_total", outcome] for outcome in ("accepted", "rejected"))
        assert outcomes == draft_counts(alone.generation) and outcomes[0]
        assert service.blocks_moved()["draft-full"] and not service.failures()


def test_the_plan_has_the_drafters_weights_and_sends_its_kv_only_if_both_have_it(drafter_case, capsys):
    good = drafter_case("gemma3", "draft_model")
    plain, drafting = WorkerOptions(**DEFAULTS), WorkerOptions(**DEFAULTS | good.options())

    def plan(context, generation, as_json=True):
        print_plan(str(good.target), ServerOptions(), generation, (50,), as_json, context)
        printed = capsys.readouterr().out
        return json.loads(printed) if as_json else " ".join(printed.split())

    neither, both, one = plan(plain, plain), plan(drafting, drafting), plan(plain, drafting)
    stored_bytes = (good.drafter / "model.safetensors").stat().st_size
    assert both["weight_bytes"] - neither["weight_bytes"] == pytest.approx(stored_bytes, rel=0.02)
    assert [(group["window"], group["layers"]) for group in both["groups"][2:]] == [("draft-10", 1), ("draft-full", 1)]

    pair = good.pair()
    pair.answer(random_prompt(50))
    sent = [each["lengths"][0]["transfer_bytes"] for each in (neither, one, both)]
    assert sent[0] == sent[1] < sent[2] == sum(pair.generation.engine.stats.transfers.bytes)
    assert "The context worker lacks this drafter" in plan(plain, drafting, as_json=False)
