"""Gemma 4, against Hugging Face."""

import json
import re
from functools import cache

import pytest
import torch
import transformers as hf

from support.checkpoints import (
    FULL,
    GEMMA4,
    GEMMA4_SHARING,
    SLIDING,
    WINDOW,
    edited_copy,
    folder_with_config,
    random_prompt,
    save_checkpoint,
    stored_tensors,
)
from support.family_cases import (
    SCENARIOS,
    check_same_bits,
    check_split_experts,
    check_twins,
    family_cases,
)
from support.packers import CompressedTensors, ModelOpt, quantized_copies, with_tensors
from support.pair import Pair
from support.reference import assert_right, reference_logprobs
from transom import TransomError
from transom.services.kernels.cpu import replay
from transom.services.kernels.torch.backend import TorchBackend
from transom.services.models.config import read_spec
from transom.services.models.layers.stacks import LayerStack
from transom.services.models.weight_sizes import Division, shard_bytes
from transom.transceiver.cache_specs import KvSpec

SMALL = GEMMA4 | GEMMA4_SHARING
# As 31B, and with the experts as 26B-A4B.
LARGE = GEMMA4 | {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL], "hidden_size_per_layer_input": 0}
LARGE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32}
TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = TOWER | {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
AUDIO = TOWER | {"subsampling_conv_channels": [16, 4], "output_proj_dims": 16}
MODELS = {
    "small": lambda: hf.Gemma4TextConfig(**SMALL),
    "experts": lambda: hf.Gemma4TextConfig(**LARGE | EXPERTS),
    "everything": lambda: hf.Gemma4TextConfig(**LARGE | EXPERTS | GEMMA4_SHARING),
    "multimodal": lambda: hf.Gemma4Config(
        text_config=LARGE | {"attention_bias": True, "pad_token_id": 0}, vision_config=VISION, audio_config=AUDIO
    ),
}
PROMPT = random_prompt(40)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: save_checkpoint(MODELS[name](), tmp_path_factory.mktemp(name)))


QUICK = [("small", "same-bits"), ("experts", "reuse")]
# Real processes take seconds, so each model has two ranks on one side only.
LEFT_OUT = [("small", "generation-ranks"), ("experts", "context-ranks")]


@pytest.mark.parametrize(("name", "scenario"), family_cases(["small", "experts"], QUICK, LEFT_OUT))
def test_a_scenario(checkpoint, name, scenario):
    SCENARIOS[scenario](checkpoint(name))


@pytest.mark.wide
def test_bfloat16_has_the_same_bits_however_it_was_computed(checkpoint):
    check_same_bits(checkpoint("small"), "bfloat16")


@pytest.mark.wide
def test_the_parts_of_the_small_and_the_large_models_work_together(checkpoint, backend):
    model = checkpoint("everything")
    pair = Pair(model, backend=backend)
    assert_right(model, PROMPT, pair.answer(PROMPT))
    assert_right(model, PROMPT[1:], pair.answer(PROMPT[1:], remote=False))


def test_the_published_layout_serves_text(checkpoint, tmp_path):
    """Published configs have `global_head_dim` where `save_pretrained` writes `per_layer_config`."""
    saved = checkpoint("multimodal")
    halves = {name.split(".")[1] for name in stored_tensors(saved)}
    assert halves == {"language_model", "vision_tower", "embed_vision", "audio_tower", "embed_audio"}
    text = json.loads((saved / "config.json").read_text())["text_config"]
    del text["per_layer_config"]
    text |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
    published = edited_copy(saved, tmp_path / "published", text_config=text)
    assert read_spec(published).identity() == read_spec(saved).identity()
    assert read_spec(published).caches == (KvSpec(2, 16, WINDOW), KvSpec(2, 16, WINDOW), KvSpec(1, 32))
    assert_right(saved, PROMPT, Pair(published).answer(PROMPT))


def test_a_layer_that_shares_kv_may_have_unused_weights_for_its_own(checkpoint, tmp_path):
    tensors = stored_tensors(checkpoint("small"))
    for name in ("k_proj", "v_proj", "k_norm"):
        tensors[f"model.layers.4.self_attn.{name}.weight"] = tensors[f"model.layers.0.self_attn.{name}.weight"]
    folder = with_tensors(checkpoint("small"), tmp_path / "more", tensors)
    assert_right(checkpoint("small"), PROMPT, Pair(folder).answer(PROMPT))


def test_a_context_worker_reads_nothing_after_the_last_write_to_the_cache(checkpoint, tmp_path):
    whole = checkpoint("small")
    later = ("model.layers.3.mlp", "model.layers.3.self_attn.o_proj", "model.layers.4", "model.layers.5", "model.norm")
    tensors = stored_tensors(whole)
    spoiled = {name: torch.full_like(tensors[name], torch.nan) for name in tensors if name.startswith(later)}
    spoiled["model.layers.5.mlp.up_proj.weight"] = torch.zeros(1)
    folder = with_tensors(whole, tmp_path / "spoiled", tensors | spoiled)
    pools = []
    for model in (whole, folder):
        pair = Pair(whole, context={"model": model})
        pair.warm("context", PROMPT)
        pools.append(pair.context.runner.pool.view(torch.uint8))
    assert torch.equal(*pools)


def test_layers_that_share_kv_run_only_for_the_rows_that_are_sampled(checkpoint, monkeypatch):
    rows = []
    attend = TorchBackend.attend

    def counted(self, queries, *arguments):
        rows.append(len(queries))
        return attend(self, queries, *arguments)

    monkeypatch.setattr(TorchBackend, "attend", counted)
    pair = Pair(checkpoint("small"), backend="torch", max_num_tokens=24)
    rows.clear()
    assert_right(checkpoint("small"), PROMPT, pair.answer(PROMPT, max_tokens=1, remote=False))
    assert rows == [24] * 3 + [16] * 4 + [1] * 2


def test_a_layer_may_share_kv_that_is_in_scratch(checkpoint):
    model = checkpoint("small")
    pair = Pair(model, swa_scratch_reuse="on", max_num_tokens=128, max_model_len=128, kv_cache_size="128KiB")
    prompt = random_prompt(101)
    assert_right(model, prompt, pair.answer(prompt, remote=False))
    batch = pair.generation.steps[0].batch
    assert batch.page_table.min() < 0 < len(batch.output_rows)


@pytest.mark.wide
def test_weights_that_are_rounded_at_load_are_the_same_on_both_workers(checkpoint):
    """A context worker has only some layers' columns of the per-layer embeddings."""
    pair = Pair(checkpoint("small"), backend="cpu", quantization="int8")
    answer = pair.answer(PROMPT)
    assert all(pair.blocks_moved)
    assert answer == pair.answer(PROMPT, remote=False, salt=b"other")
    expected = reference_logprobs(checkpoint("small"), PROMPT, answer.tokens)[range(4), answer.tokens]
    assert answer.logprobs == pytest.approx(expected.tolist(), abs=0.2)


def test_decodes_of_a_dense_model_are_replayed(checkpoint, monkeypatch):
    calls = []
    run = LayerStack.__call__
    monkeypatch.setattr(LayerStack, "__call__", lambda *arguments: calls.append(1) or run(*arguments))
    replayed = Pair(checkpoint("small"), backend="cpu").answer(PROMPT, max_tokens=40)
    assert len(calls) < 10
    monkeypatch.setattr(replay, "MOST_STREAMS", 0)
    assert Pair(checkpoint("small"), backend="cpu").answer(PROMPT, max_tokens=40) == replayed


@pytest.mark.wide
def test_nvfp4_mlps_answer_as_their_twins(checkpoint, tmp_path, backend):
    wide = ["self_attn", "vision", "audio"]
    check_twins(*quantized_copies(checkpoint("multimodal"), tmp_path, ModelOpt({".*": "NVFP4"}), wide), backend)


@pytest.mark.wide
def test_experts_that_a_quantizer_has_split_answer_as_their_twins(checkpoint, tmp_path, backend):
    check_split_experts(checkpoint("experts"), tmp_path, CompressedTensors({".*": "FP8_DYNAMIC"}), backend)


@pytest.mark.parametrize("name", ["small", "experts"])
def test_the_planned_weights_are_the_stored_matrices(checkpoint, name):
    stored = sum(tensor.numel() for tensor in stored_tensors(checkpoint(name)).values() if tensor.dim() > 1)
    assert shard_bytes(read_spec(checkpoint(name)), Division(), 1, None)[0] == stored


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention = 'all'"),
        ({"num_kv_shared_layers": 5}, "num_kv_shared_layers = 5"),
        ({"num_kv_shared_layers": 6}, "num_kv_shared_layers = 6"),
        ({"vocab_size_per_layer_input": 10}, "vocab_size_per_layer_input = 10"),
        ({"enable_moe_block": True}, "num_experts = None"),
        (EXPERTS | {"top_k_experts": 6}, "top_k_experts = 6"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, r"per_layer_config = \['intermediate_size'\]"),
        ({"per_layer_config": {"1": {"head_dim": 8}}}, "not homogeneous"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, fields, message):
    with pytest.raises(TransomError, match=message):
        read_spec(folder_with_config(tmp_path, model_type="gemma4_text", **SMALL | fields))


def test_ranks_must_suit_every_shape_of_layer(tmp_path):
    heads = {"num_attention_heads": 12, "num_key_value_heads": 6, "num_global_key_value_heads": 4}
    spec = read_spec(folder_with_config(tmp_path, model_type="gemma4_text", **LARGE | heads))
    assert re.search(r"12 query heads and 4 KV heads; these sizes would: 1, 2, 12$", spec.tensor_fault(3))
