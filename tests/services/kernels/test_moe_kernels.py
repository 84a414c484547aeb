"""Routing among hundreds of experts, and the products with them, on every backend."""

import mmap

import pytest
import torch

from support import kernel_cases
from support import moe_cases as cases
from support.cpu_on_tensors import CpuOnTensors
from support.quantized_cases import FORMATS, random_weight
from transom.services.kernels.cpu.backend import CpuBackend
from transom.services.kernels.cpu.cores import FixedCores
from transom.services.kernels.torch import moe as reference
from transom.services.kernels.torch.backend import TorchBackend
from transom.services.kernels.triton import runs
from transom.services.kernels.triton.backend import TritonBackend, TritonStack, chip_of
from transom.services.kernels.triton.quantized import packing

CPU = torch.device("cpu")
ROUTINGS = kernel_cases.ROUTINGS | cases.MANY_EXPERTS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, for NaN


@pytest.fixture(params=["cpu", "triton"])
def backend(request):
    return CpuOnTensors(threads=2) if request.param == "cpu" else TritonBackend(CPU, torch.float16, chip_of(CPU))


@pytest.mark.parametrize("name", ["deepseek-v2", *cases.MANY_EXPERTS])
def test_of_equal_experts_the_first_wins(backend, name):
    cases.check_ties(backend, *ROUTINGS[name], tokens=3)


def test_experts_are_looked_up_by_token_and_weighted_by_score(backend):
    _, routing = ROUTINGS["deepseek-v4"]
    cases.check_look_up(backend, 24, routing, tokens=3)


@pytest.mark.parametrize("name", ["torch", "cpu", "triton"])
def test_pairs_for_other_ranks_experts_get_no_rows_and_add_nothing(monkeypatch, name):
    monkeypatch.setattr("transom.services.kernels.triton.moe._PAIRS_AT_ONCE", 16)
    backends = {
        "torch": TorchBackend(CPU, torch.float32),
        "cpu": CpuOnTensors(threads=2),
        "triton": TritonBackend(CPU, torch.float32, chip_of(CPU)),
    }
    cases.check_some_experts(backends[name], tokens=5)


def test_a_limit_clamps_the_gate_and_the_up_projection(backend):
    cases.check_activation_limit(backend, 70)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["deepseek-v4", "kimi"])
def test_tokens_reach_their_experts_and_come_back_in_triton(name):
    kernel_cases.check_moe(TritonBackend(CPU, torch.float16, chip_of(CPU)), *ROUTINGS[name], tokens=2, width=8)


@pytest.mark.parametrize("name", ROUTINGS)
def test_tokens_reach_their_experts_and_come_back_on_the_cpu(name):
    kernel_cases.check_moe(CpuOnTensors(threads=2), *ROUTINGS[name], tokens=40, width=50)


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v2", "deepseek-v3", "kimi"])
def test_the_cpu_backend_has_the_bits_that_torch_gave_released_models(name):
    torch.manual_seed(0)
    experts, routing = ROUTINGS[name]
    logits = torch.randn(500, experts) * torch.logspace(-2, 0.8, 500)[:, None]
    bias = None if routing.is_softmax else 0.1 * torch.randn(experts)
    if not routing.is_softmax:
        logits[::5] -= 100 * torch.rand(100, 1)
    outputs, shared = torch.randn(500, routing.top_k, 20), torch.randn(500, 20)

    def run(moe):
        expert_ids, weights = moe.choose(logits, bias, routing)
        places = torch.arange(weights.numel(), dtype=torch.int32).view(weights.shape)
        return expert_ids.int(), weights, moe.combine(outputs.flatten(0, 1), places, weights, shared)

    torch.testing.assert_close(run(CpuOnTensors().moe), run(reference), rtol=0, atol=0)


@pytest.mark.parametrize("name", cases.MANY_EXPERTS)
def test_a_token_is_routed_alike_in_any_batch(name):
    torch.manual_seed(0)
    experts, routing = ROUTINGS[name]
    logits, bias = 3 * torch.randn(21, experts), 0.1 * torch.randn(experts)
    moe = CpuOnTensors(threads=2).moe
    alone = zip(*(moe.choose(token, bias, routing) for token in logits.split(1)), strict=True)
    torch.testing.assert_close([torch.cat(each) for each in alone], moe.choose(logits, bias, routing), rtol=0, atol=0)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_run_has_the_bits_that_its_matrix_gives_alone(threads):
    """The rows fill several of the kernel's groups, and runs cross from one to the next."""
    backend = CpuBackend(torch.bfloat16, FixedCores(threads))
    lengths = [0, 1, 0, 45, 2, 0, 31, 1, 0]
    (count, parts_of, bias), (x, starts) = kernel_cases.stack_inputs(CpuOnTensors(), lengths, True, 70, 3000)
    products = torch.from_numpy(backend.stack(count, parts_of, bias).multiply_runs(x.numpy(), starts.numpy()))
    for index, (run, product) in enumerate(zip(x.split(lengths), products.split(lengths), strict=True)):
        assert product.equal(torch.from_numpy(backend.matrix(parts_of(index), bias[index]).multiply(run.numpy())))


def test_a_decodes_few_experts_get_small_tiles(monkeypatch):
    tiles = []
    monkeypatch.setattr(runs.multiply_runs, "pre_run_hooks", [lambda *_, **sizes: tiles.append(sizes["COLUMNS"])])
    cases.check_few_of_many_runs(TritonBackend(CPU, torch.float16, chip_of(CPU)))
    assert tiles == [runs.SMALL_TILE.columns]


@pytest.mark.wide
@pytest.mark.parametrize("name", [None, "fp8-by-block"])
def test_triton_reaches_an_expert_beyond_int32s_offsets(name):
    """Only the last expert is written, so the others take no memory."""
    torch.manual_seed(0)
    backend = TritonBackend(CPU, torch.float16, chip_of(CPU))
    outputs, inputs = 256, 1024
    weight = random_weight(FORMATS[name or "int8"], outputs, inputs)
    if name is None:
        count = 2**31 // (outputs * inputs) + 1
        experts = TritonStack(untouched(count, torch.empty(outputs, inputs).half()), None)
        experts.weights[-1] = weight.dequantize()
    else:
        experts = backend.quantized_experts(1, lambda _: weight, None)
        count = 2**31 // (outputs * inputs) + 1
        codes, scales = (untouched(count, each[0]) for each in (experts.packed.codes, experts.packed.scales))
        experts.packed = experts.packed._replace(codes=codes, scales=scales)
        packing.write(experts.packed, count - 1, weight)
    x = kernel_cases.random(backend, 1, inputs)
    starts = torch.tensor([0] * count + [1], dtype=torch.int32)
    kernel_cases.assert_close(experts.multiply_runs(x, starts), (x.float() @ weight.dequantize().T).half())


def untouched(count, like):
    memory = mmap.mmap(-1, count * like.nbytes, mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=like.dtype).view(count, *like.shape)
