"""Adapters for one projection, and the check that a backend's LoRA kernels compute what the reference does."""

from dataclasses import dataclass

import torch

from support.kernel_cases import assert_close, random, reference_for
from transom.services.kernels.batch import NO_ADAPTER
from transom.services.kernels.lora import LoraWeights


@dataclass(frozen=True)
class Adapters:
    inputs: int
    outputs: tuple[int, ...]
    ranks: tuple[tuple[int, ...], ...]
    """For each slot, each part's rank. 0 leaves the part out."""

    @property
    def most_rank(self):
        return max(map(max, self.ranks))


ADAPTERS = {
    "uneven": Adapters(75, (130, 21, 64), ((1, 7, 16), (0, 33, 0), (0, 0, 0), (5, 0, 2))),
    "narrow": Adapters(8, (4,), ((2,), (3,))),
    "many-slots": Adapters(16, (1,), ((1,), (0,), (2,)) * 100),
    "high-rank": Adapters(1100, (200, 200), ((256, 130), (8, 8))),
}
# Eight adapters of rank 16, on QKV, O, gate with up, and down
LLAMA_8B_LAYER = [
    Adapters(inputs, outputs, ((16,) * len(outputs),) * 8)
    for inputs, outputs in [(4096, (4096, 1024, 1024)), (4096, (4096,)), (4096, (14_336, 14_336)), (14_336, (4096,))]
]


def random_parts(adapters, ranks):
    """Weights whose update is about as large as the input."""

    def weights(rank, outputs):
        a = torch.randn(rank, adapters.inputs) / adapters.inputs**0.5
        return LoraWeights(a, torch.randn(outputs, rank) / rank**0.5, 0.5 + torch.rand(1).item())

    return [weights(rank, outputs) if rank else None for rank, outputs in zip(ranks, adapters.outputs, strict=True)]


def filled_table(lora, adapters):
    """The same for every backend. Each slot has held other weights before, none of which may show."""
    torch.manual_seed(0)
    table = lora.table(len(adapters.ranks), adapters.inputs, adapters.outputs, adapters.most_rank)
    earlier = random_parts(adapters, [adapters.most_rank] * len(adapters.outputs))
    for slot, ranks in enumerate(adapters.ranks):
        table.write(slot, [part._replace(a=part.a * torch.nan, b=part.b * torch.nan) for part in earlier])
        table.write(slot, random_parts(adapters, ranks))
    return table


def mixed_slots(adapters, decodes, chunk=0):
    """Decodes that take the slots and the base in turn, then a chunk for the first slot, the base and the last."""
    slots = len(adapters.ranks)
    in_turn = [*reversed(range(slots)), NO_ADAPTER]
    chunks = [0] * chunk + [NO_ADAPTER] * (chunk // 2) + [slots - 1] * (chunk // 3)
    return torch.tensor([in_turn[row % len(in_turn)] for row in range(decodes)] + chunks, dtype=torch.int32)


def is_adapted(adapters, row_slots):
    """For each element of the output."""
    has_rank = torch.tensor([*adapters.ranks, [0] * len(adapters.outputs)]) > 0
    return has_rank[row_slots.cpu()].repeat_interleave(torch.tensor(adapters.outputs), dim=1)


def check_lora(backend, adapters, row_slots, out_dtype=None):
    reference = reference_for(backend)
    row_slots = row_slots.to(backend.device)
    x = random(backend, len(row_slots), adapters.inputs)
    base = random(backend, len(row_slots), sum(adapters.outputs)).to(out_dtype or backend.dtype)
    base[:, ::3] = -0.0  # which adding zero would change
    actual, expected = base.clone(), base.clone()
    for lora, out in ((backend.lora, actual), (reference.lora, expected)):
        filled_table(lora, adapters).add(x, out, lora.group(row_slots, len(adapters.ranks)))
    assert_close(actual.to(backend.dtype), expected.to(backend.dtype))
    is_kept = ~is_adapted(adapters, row_slots).to(backend.device)
    assert torch.equal(actual[is_kept].view(torch.uint8), base[is_kept].view(torch.uint8))


def launch_lora(backend):
    """Both tiles, for compiling ahead. These are the cases that come closest to spilling."""
    for adapters in (LLAMA_8B_LAYER[-1], ADAPTERS["high-rank"], ADAPTERS["uneven"]):
        table = backend.lora.table(len(adapters.ranks), adapters.inputs, adapters.outputs, adapters.most_rank)
        for rows in (8, 300):
            grouped = backend.lora.group(mixed_slots(adapters, rows), len(adapters.ranks))
            table.add(random(backend, rows, adapters.inputs), random(backend, rows, sum(adapters.outputs)), grouped)
