"""How a backend's routing among hundreds of experts is checked, on any device, and launched to be compiled."""

import torch

from support.kernel_cases import assert_close, random, reference_for, stack_inputs
from support.quantized_cases import FORMATS, random_weight
from transom.services.kernels.moe import NO_PLACE, Routing, Scoring

MANY_EXPERTS = {
    "deepseek-v3.2": (256, Routing(8, Scoring.SIGMOID, groups=8, top_groups=4, renormalize=True, scale=2.5)),
    "deepseek-v4": (256, Routing(6, Scoring.SQRT_SOFTPLUS, groups=1, top_groups=1, renormalize=True, scale=1.5)),
    "kimi": (384, Routing(8, Scoring.SIGMOID, groups=1, top_groups=1, renormalize=True, scale=2.827)),
}


def check_ties(backend, experts, routing, tokens):
    """With so few different logits, every token has equal experts at the edge of its choice."""
    reference = reference_for(backend)
    logits = torch.randint(-20, 10, (tokens, experts), device=backend.device) / 4
    logits[0] = 1
    expert_ids, weights = backend.moe.choose(logits, None, routing)
    expected_ids, expected_weights = reference.moe.choose(logits, None, routing)
    assert expert_ids[0].tolist() == list(range(routing.top_k))
    assert expert_ids.tolist() == expected_ids.tolist()
    assert_close(weights, expected_weights)


def check_look_up(backend, experts, routing, tokens):
    """The first token has only poor experts, whose small scores must still be in proportion. Another has one twice."""
    reference = reference_for(backend)
    table = torch.randint(experts, (50, routing.top_k), dtype=torch.int32, device=backend.device)
    ids = torch.randint(len(table), (tokens,), dtype=torch.int32, device=backend.device)
    table[ids[-1], 0] = table[ids[-1], -1]
    logits = 3 * torch.randn(tokens, experts, device=backend.device)
    logits[0] -= 18
    expert_ids, weights = backend.moe.look_up(logits, table, ids, routing)
    assert expert_ids.tolist() == table[ids].tolist()
    assert_close(weights, reference.moe.look_up(logits, table, ids, routing)[1])

    x = random(backend, tokens, 8)
    inputs, starts, places = backend.moe.dispatch(x, expert_ids, experts)
    expert_of_row = torch.arange(experts, device=backend.device).repeat_interleave(starts.diff())
    assert expert_of_row[places].tolist() == expert_ids.tolist()
    assert inputs[places].equal(x[:, None].expand(-1, routing.top_k, -1))


def check_some_experts(backend, tokens, width=70):
    """A rank has experts 3 to 7 of 12. Some tokens have none of them, and in the end no token has any."""
    first, count, top_k = 3, 5, 4
    expert_ids = torch.randint(-1, 12, (tokens, top_k), dtype=torch.int32, device=backend.device)
    expert_ids[:2] = torch.tensor([[2, 8, -1, 11], [8, 7, 2, 3]])
    weights = torch.rand(tokens, top_k, device=backend.device)
    x, shared = random(backend, tokens, width), random(backend, tokens, width)
    for ids in (expert_ids, expert_ids + 12):
        is_held = (ids >= first) & (ids < first + count)
        inputs, starts, places = backend.moe.dispatch(x, ids, count, None, first)
        assert starts.tolist() == [int((is_held & (ids < first + run)).sum()) for run in range(count + 1)]
        assert (places == NO_PLACE).equal(~is_held)
        factors = torch.arange(first, first + count, device=backend.device).repeat_interleave(starts.diff())
        outputs = torch.full_like(inputs, torch.nan)
        outputs[: len(factors)] = inputs[: len(factors)] * factors[:, None]
        expected = x * (weights * ids * is_held).sum(dim=1, keepdim=True) + shared
        assert_close(backend.moe.combine(outputs, places, weights, shared), expected.to(x.dtype))


def check_activation_limit(backend, width):
    reference = reference_for(backend)
    x = 3 * random(backend, 3, 2 * width)
    x[0, 0] = x[1, width] = torch.nan
    for activation, gated in (("silu", True), ("relu2", False)):
        expected = reference.activate(x.float(), activation, gated, 1.5).to(x.dtype)
        assert_close(backend.activate(x, activation, gated, 1.5), expected, equal_nan=True)


def check_few_of_many_runs(backend, experts=384, outputs=70, inputs=300):
    """A decode step: most runs are empty, and one is longer than a small tile."""
    reference = reference_for(backend)
    lengths = [0] * experts
    lengths[0], lengths[experts // 3], lengths[-1] = 1, 18, 2
    stack, runs = stack_inputs(backend, lengths, has_bias=True, outputs=outputs, inputs=inputs)
    assert_close(backend.stack(*stack).multiply_runs(*runs), reference.stack(*stack).multiply_runs(*runs))


def launch_many_experts(backend):
    for experts, routing in MANY_EXPERTS.values():
        backend.moe.choose(torch.zeros(2, experts), torch.zeros(experts), routing)
    experts, routing = MANY_EXPERTS["deepseek-v4"]
    table = torch.zeros(1, routing.top_k, dtype=torch.int32)
    backend.moe.look_up(torch.zeros(2, experts), table, torch.zeros(2, dtype=torch.int32), routing)
    replies_of_replicas = torch.zeros(2, 64, dtype=torch.int32)
    backend.moe.combine(random(backend, 2, 7168), replies_of_replicas, None, random(backend, 2, 7168))
    backend.activate(random(backend, 2, 4096), "silu", gated=True, limit=10.0)
    starts = torch.zeros(385, dtype=torch.int32)
    for rows, bias in ((8, None), (512, None), (512, torch.zeros(384, 32))):
        wide = backend.stack(384, lambda _: [torch.zeros(32, 7168)], bias)
        wide.multiply_runs(random(backend, rows, 7168), starts)


def launch_many_packed_experts(backend):
    """Finding a tile among 384 runs takes registers. To save time, this keeps to the first and the last tile."""
    if backend.dtype.itemsize > 2:
        return
    x = random(backend, 8, 1024)
    for name in ("fp8-by-block", "nvfp4"):
        weight = random_weight(FORMATS[name], 32, 1024)
        experts = backend.quantized_experts(384, lambda _, weight=weight: weight, None)
        for tile in (experts.tiles[0], experts.tiles[-1]):
            experts.launch(x, torch.zeros(385, dtype=torch.int32), tile)
