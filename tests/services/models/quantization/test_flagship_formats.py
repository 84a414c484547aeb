"""DeepSeek V3.2 and V4, Kimi, GLM-5 and MiniMax answer as their dequantized twins in their published formats.

No backend rounds the activations of these formats on a CPU. So an indexer and a router choose as the twin's do, and the
usual tolerance holds with prompts well past top-k.
"""

from functools import cache
from pathlib import Path

import pytest

from support.checkpoints import random_prompt, stored_tensors
from support.packers import with_tensors
from support.pair import DEFAULTS, Pair
from support.published_formats import FORMATS, published_copies
from support.reference import assert_right
from support.servers import TINY, started_apart
from transom.services.engine.execution.rendezvous import Rendezvous
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup.loading import load_model
from transom.services.engine.startup.task import Task
from transom.services.kernels.torch.backend import TorchBackend
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.models.loading.files.tensors import StoredTensor
from transom.services.models.weight_sizes import Division, shard_bytes

PROMPT = random_prompt(41)
QUICK = "deepseek-v4-fp4"
EVERY = [name if name == QUICK else pytest.param(name, marks=pytest.mark.wide) for name in FORMATS]


@pytest.fixture(scope="module")
def copies(tiny, tmp_path_factory):
    return cache(lambda name: published_copies(tiny, tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("name", EVERY)
def test_a_family_answers_as_its_twin_and_keeps_no_view_of_its_file(copies, name, backend, monkeypatch):
    quantized, twin, *_ = copies(name)
    monkeypatch.setattr(f"{StoredTensor.__module__}.WORTH_MAPPING_BYTES", 0)  # as if the tensors had their real sizes
    pair = Pair(quantized, backend=backend)
    assert_right(twin, PROMPT, pair.answer(PROMPT))
    assert pair.context.spans
    assert str(quantized) not in Path("/proc/self/maps").read_text()


def spy(monkeypatch, owner, method):
    """Return a list that gets the arguments of each call."""
    calls = []
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *given: calls.append(given) or original(*given))
    return calls


@pytest.mark.parametrize("name", EVERY)
def test_weights_stay_packed_as_planned_and_what_is_not_served_stays_unread(copies, name, monkeypatch):
    quantized, _, packed_weights, draft_tensors = copies(name)
    packings = spy(monkeypatch, TorchBackend, "quantized_matrix")
    views = spy(monkeypatch, StoredTensor, "view")
    options = WorkerOptions(**DEFAULTS, backend="torch")
    spec = load_model(Task("generation", find_checkpoint(str(quantized), None), options), Rendezvous()).spec

    packed = [weight for _, weight, _ in packings]
    expected = sum(count for module, count in packed_weights.items() if not module.endswith("kv_b_proj"))
    assert sum(len(weight) * weight.columns for weight in packed) == expected
    tensors = [each for weight in packed for each in (weight.codes, weight.scales, weight.row_scales)]
    # With no bytes for a wide weight, the plan is that of the packed ones.
    assert sum(each.nbytes for each in tensors if each is not None) == shard_bytes(spec, Division(), 0, None)[0]

    vision = {name for name in stored_tensors(quantized) if "vision_tower" in name or "mm_projector" in name}
    assert draft_tensors or vision or name == "kimi-k2-fp8"
    assert (draft_tensors | vision).isdisjoint(stored.name for (stored,) in views)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "ranks"), [("deepseek-v4-fp4", (2, 1)), ("deepseek-v3.2-fp8", (1, 2)), ("kimi-int4", (2, 1))]
)
def test_unequal_ranks_answer_as_the_twin_over_ucx(copies, name, ranks):
    quantized, twin, *_ = copies(name)
    options = {
        role: [f"--tensor-parallel-size={count}"] for role, count in zip(("context", "generation"), ranks, strict=True)
    }
    with started_apart(quantized, *TINY, role_options=options) as service:
        assert_right(twin, PROMPT, service.answer(PROMPT, max_tokens=8))
        assert service.blocks_moved()
        assert service.failures() == 0


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("deepseek-v4-fp4", "layers.1.attn.wo_a.scale"),
        ("deepseek-v4-fp4", "layers.1.attn.indexer.wq_b.scale"),
        ("deepseek-v4-fp4", "layers.1.ffn.experts.3.w2.scale"),
        ("deepseek-v3.2-fp8", "model.layers.0.self_attn.indexer.wk.weight_scale_inv"),
    ],
)
def test_scales_in_the_wrong_order_fail_the_comparison(copies, tmp_path, name, tensor):
    quantized, twin, *_ = copies(name)
    tensors = stored_tensors(quantized)
    scales = tensors[tensor]
    damaged = with_tensors(quantized, tmp_path / "damaged", tensors | {tensor: scales.float().flip(1).to(scales.dtype)})
    answer = Pair(damaged, backend="torch").answer(PROMPT)
    with pytest.raises(AssertionError):
        assert_right(twin, PROMPT, answer)
