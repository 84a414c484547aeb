"""What the MoE layer refuses to load, and that the cpu backend can replay it."""

import pytest
import torch

from support.checkpoints import random_prompt, stored_tensors
from support.packers import with_tensors
from support.pair import Pair
from transom import TransomError
from transom.services.kernels.cpu import replay
from transom.services.models.layers.routed_experts import LocalExperts

TABLE = "layers.0.ffn.gate.tid2eid"


def with_table(model, folder, change):
    tensors = stored_tensors(model)
    return with_tensors(model, folder, tensors | {TABLE: change(tensors[TABLE].clone())})


@pytest.mark.parametrize("expert", [-1, 2**32, "one too many"])
def test_a_table_with_an_unknown_expert_is_refused(tiny, tmp_path, expert):
    model = tiny("deepseek-v4")
    experts = len(stored_tensors(model)["layers.0.ffn.gate.weight"])
    expert = experts if expert == "one too many" else expert
    broken = with_table(model, tmp_path / "broken", lambda table: table.long().index_fill(0, torch.tensor(7), expert))
    with pytest.raises(TransomError, match=f"{TABLE} sends token 7 to expert {expert}, but the config has {experts} "):
        Pair(broken, backend="torch")


def test_a_table_of_floats_is_refused(tiny, tmp_path):
    with pytest.raises(TransomError, match=f"{TABLE} is F32; it must be I64 or I32"):
        Pair(with_table(tiny("deepseek-v4"), tmp_path / "floats", torch.Tensor.float), backend="torch")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("minimax", {}),
        pytest.param("minimax", {"quantization": "int4"}, marks=pytest.mark.wide),
        pytest.param("nemotron-h-latent", {}, marks=pytest.mark.wide),
    ],
)
def test_replayed_steps_follow_each_tokens_own_experts(tiny, monkeypatch, name, options):
    launches = []
    run = LocalExperts.__call__
    monkeypatch.setattr(LocalExperts, "__call__", lambda *arguments: launches.append(1) or run(*arguments))

    def answer():
        launches.clear()
        return Pair(tiny(name), backend="cpu", **options).answer(random_prompt(9), max_tokens=40), len(launches)

    replayed, few_launches = answer()
    monkeypatch.setattr(replay, "MOST_STREAMS", 0)
    launched, all_launches = answer()
    assert replayed == launched
    assert few_launches < all_launches / 3
