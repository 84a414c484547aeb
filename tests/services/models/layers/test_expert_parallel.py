"""--enable-expert-parallel, on real ranks: who holds what, what travels, and that answers are right and repeatable."""

from functools import cache

import pytest
import torch
import transformers as hf

from support.checkpoints import (
    GEMMA4,
    GEMMA4_SHARING,
    ROTARY,
    random_prompt,
    save_checkpoint,
    stored_tensors,
)
from support.forked_ranks import answers_of, on_ranks, on_replicas
from support.packers import CompressedTensors, Gptq, mxfp4_copies, quantized_copies, with_tensors
from support.pair import Pair
from support.published_formats import published_copies
from support.reference import assert_right
from transom import TransomError
from transom.services.kernels.torch.backend import TorchBackend, TorchStack
from transom.services.models.expert_exchange import ExpertExchange
from transom.services.models.layers import exchanged_experts
from transom.services.models.layers.exchanged_experts import ExchangedExperts
from transom.services.models.loading.weights import Weights
from transom.services.models.ranks import Ranks
from transom.transceiver.sharding import Degrees

PROMPTS = [random_prompt(length) for length in (29, 3, 14)]
# The long prompt's first chunks have no output rows, so its replica skips layers that the others run.
OPTIONS = {"enable_expert_parallel": True, "backend": "torch", "max_num_tokens": 12, "max_batch_size": 4}
SIDE_MOE = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32}
QWEN3_MOE = ROTARY | {"hidden_size": 128, "head_dim": 32, "num_hidden_layers": 2, "moe_intermediate_size": 64}
CONFIGS = {
    "gemma4-moe": lambda: hf.Gemma4TextConfig(**GEMMA4 | GEMMA4_SHARING | SIDE_MOE),
    "mixtral": lambda: hf.MixtralConfig(**ROTARY, num_local_experts=5, num_experts_per_tok=2),
    "qwen3-moe": lambda: hf.Qwen3MoeConfig(**QWEN3_MOE, num_experts=5, num_experts_per_tok=2),
}


def layout(data=1, tensor=1, context=1, pipeline=1):
    sizes = {"data": data, "tensor": tensor, "context": context, "pipeline": pipeline}
    return OPTIONS | {f"{name}_parallel_size": size for name, size in sizes.items()}


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


@pytest.fixture(scope="module")
def checkpoint(tiny, tmp_path_factory):
    @cache
    def build(name):
        return save_checkpoint(CONFIGS[name](), tmp_path_factory.mktemp(name)) if name in CONFIGS else tiny(name)

    return build


def assert_all_right(model, options, reference=None):
    for prompt, answer in zip(PROMPTS, answers_of(model, PROMPTS, **options), strict=True):
        assert_right(reference or model, prompt, answer)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("gpt-oss", {"data": 2, "tensor": 2}),
        ("deepseek-v3", {"tensor": 2}),
        wide("deepseek-v2", {"data": 5}),
        wide("deepseek-v3", {"data": 2, "context": 2}),
        wide("deepseek-v3.2", {"data": 2}),
        wide("deepseek-v4", {"data": 3}),
        wide("gemma4-moe", {"data": 2, "tensor": 2}),
        wide("glm-5", {"data": 2}),
        wide("gpt-oss", {"data": 2, "pipeline": 3}),
        wide("gpt-oss", {"tensor": 2, "context": 2, "pipeline": 2}),
        wide("kimi", {"data": 2}),
        wide("llama4", {"data": 2, "tensor": 2}),
        wide("minimax", {"data": 2, "tensor": 2}),
        wide("mixtral", {"data": 3}),
        wide("nemotron-h", {"data": 2}),
        wide("nemotron-h-latent", {"data": 2, "tensor": 2}),
        wide("qwen3-moe", {"data": 2}),
        wide("qwen3-next", {"data": 2}),
        wide("qwen3.5-moe", {"data": 2, "tensor": 2}),
    ],
    ids=str,
)
def test_every_family_is_right(checkpoint, name, sizes):
    assert_all_right(checkpoint(name), layout(**sizes))


@pytest.mark.wide
@pytest.mark.parametrize("name", ["mxfp4", "act-order", "mixed", "kimi-int4"])
def test_quantized_experts_answer_as_their_twins(checkpoint, tiny, tmp_path, name):
    if name == "mxfp4":
        copies = mxfp4_copies(tiny("gpt-oss"), tmp_path)
    elif name == "act-order":
        copies = quantized_copies(checkpoint("qwen3-moe"), tmp_path, Gptq(group=32, order_by=len))
    elif name == "mixed":
        formats = {r".*experts\.3\.(gate|up)_proj": "FP8_DYNAMIC", ".*down_proj": "NVFP4", ".*": "W8A16"}
        copies = quantized_copies(checkpoint("qwen3-moe"), tmp_path, CompressedTensors(formats))
    else:
        copies = published_copies(tiny, tmp_path, name)
    assert_all_right(copies[0], layout(data=2, tensor=2), reference=copies[1])


@pytest.mark.parametrize(
    ("name", "changes"),
    [("gpt-oss", {}), wide("deepseek-v3", {"tensor_parallel_size": 2, "quantization": "int4"})],
    ids=str,
)
def test_an_answer_has_the_same_bits_in_any_company_and_on_any_replica(tiny, monkeypatch, name, changes):
    model = tiny(name)
    prompt, *others = PROMPTS
    # The forks need not each load the kernels then.
    Pair(model, backend="cpu", quantization=changes.get("quantization")).answer(prompt)
    monkeypatch.setattr(exchanged_experts, "MOST_TOKENS_AT_ONCE", 7)
    options = layout(data=3) | {"backend": "cpu", "no_block_reuse": True} | changes

    def each_replica_in_its_own_order(replica):
        rounds = [[prompt], others, [*others, prompt], [others[1], prompt, prompt]]
        # The first replica goes on alone in the end.
        rounds = rounds * 2 if replica.index == 0 else rounds[replica.index :]
        answered = [pair for prompts in rounds for pair in zip(prompts, replica.answers(prompts), strict=True)]
        return [answer for asked, answer in answered if asked == prompt]

    answers = [answer for each in on_replicas(model, each_replica_in_its_own_order, **options) for answer in each]
    assert answers == answers[:1] * 14
    if "quantization" not in changes:
        assert_right(model, prompt, answers[0])


def test_a_rank_reads_only_its_own_experts(checkpoint, monkeypatch):
    read = set()
    peek = Weights.peek
    monkeypatch.setattr(Weights, "peek", lambda self, name: read.add(name) or peek(self, name))

    def experts_read(_):
        return sorted({int(name.split(".")[4]) for name in read if ".experts." in name})

    # These are each replica's first rank. The second ones have experts 1, and 3 and 4.
    assert on_replicas(checkpoint("mixtral"), experts_read, **layout(data=2, tensor=2)) == [[0], [2]]


@pytest.mark.wide
def test_ranks_that_no_trial_token_reaches_are_warmed_up_too(checkpoint, monkeypatch):
    rows = []
    multiply = TorchStack.multiply_runs
    monkeypatch.setattr(TorchStack, "multiply_runs", lambda *given: rows.append(len(given[1])) or multiply(*given))
    for counts in on_replicas(checkpoint("mixtral"), lambda _: rows, **layout(data=5)):
        assert len(counts) >= 2 * ROTARY["num_hidden_layers"] and max(counts) > 1


@pytest.mark.parametrize("expert", [0, wide(4)])
def test_an_experts_unknown_tensor_is_still_refused(checkpoint, tmp_path, expert):
    model = checkpoint("mixtral")
    name = f"model.layers.1.block_sparse_moe.experts.{expert}.w2.bias"
    broken = with_tensors(model, tmp_path / "broken", stored_tensors(model) | {name: torch.ones(64)})
    with pytest.raises(TransomError, match=f"{name} is not supported"):
        answers_of(broken, PROMPTS, **layout(data=2))


def test_a_token_travels_once_to_each_replica_that_has_its_experts_and_to_no_other(monkeypatch):
    """Replica r has experts 2r and 2r + 1 of 8, which multiply by their id. Another rank has 6 and 7."""
    expert_ids = torch.tensor([[0, 1], [2, 3], [3, 0], [6, 7]])
    holders = torch.arange(8)[:, None] // 2 == torch.arange(3)
    x = torch.arange(1.0, 5.0)[:, None]
    sent = []
    all_to_all = Ranks.all_to_all
    monkeypatch.setattr(Ranks, "all_to_all", lambda *given: sent.append(given[2]) or all_to_all(*given))

    def run(meeting):
        visitors = []

        def own_experts(rows, ids, weights):
            visitors.extend(rows.flatten().tolist())
            return rows * (ids * weights * (ids // 2 == meeting.rank)).sum(dim=1, keepdim=True)

        backend = TorchBackend(x.device, x.dtype)
        exchange = ExpertExchange()
        experts = ExchangedExperts(backend, own_experts, meeting.join().data, exchange, holders, x[:0], top_k=2)
        sums = experts(x, expert_ids, torch.ones(4, 2)).flatten().tolist() if meeting.rank == 1 else None
        exchange.finish_pass()
        return visitors, sent[1:], sums

    assert on_ranks(Degrees(data=3), run) == [
        ([1, 3], [[0, 0, 0], [0, 2, 0]], None),
        ([2, 3], [[2, 2, 0], [0, 2, 0]], [1 * 1, 2 * 5, 3 * 3, 0]),
        ([], [[0, 0, 0], [0, 0, 0]], None),
    ]
