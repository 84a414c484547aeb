"""What LoRA adapters cost: streams that each have their own, against as many streams of the base model."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from statistics import median
from typing import NamedTuple

from rig import server
from support.adapters import write_adapter
from support.checkpoints import GPT_NEO, SMOLLM, random_prompt
from support.servers import Service

ADAPTERS = 8
RANK = 16
ROUNDS = 9


class Workload(NamedTuple):
    name: str
    streams: int
    prompt_tokens: int
    output_tokens: int
    goal: float | None = None


WORKLOADS = [
    Workload("8 streams with 8 adapters, decoding", ADAPTERS, 2, 96, goal=0.8),
    Workload("one stream, decoding", 1, 2, 64),
    Workload("a prompt of 512 tokens", 1, 512, 1),
]


def lora(setup):
    for model in (GPT_NEO, SMOLLM):
        names = [f"adapter-{seed}" for seed in range(ADAPTERS)]
        for seed, name in enumerate(names):
            write_adapter(model, setup.folder / model / name, seed, r=RANK)
        modules = [f"--lora-modules={name}={setup.folder / model / name}" for name in names]
        print(f"{model}, without and with adapters of rank {RANK} on all linear layers")
        with server("serve", model, f"--max-loras={ADAPTERS}", *modules) as url:
            service = Service(url)
            seeds = count()  # No prompt is asked twice, so none is cached.
            for workload in WORKLOADS:
                compare(service, names[: workload.streams], workload, seeds)


def compare(service, adapters, workload, seeds):
    """The two sides take turns, and each round's ratio counts by itself, since the machine's speed drifts."""
    sides = ([service.model] * len(adapters), adapters)
    # The first round warms up, and pages the adapters in.
    _, *rounds = [[tokens_per_second(service, side, workload, seeds) for side in sides] for _ in range(1 + ROUNDS)]
    base, adapted = map(median, zip(*rounds, strict=True))
    ratio = median(with_adapters / without for without, with_adapters in rounds)
    goal = f" (goal: at least {workload.goal}x)" if workload.goal else ""
    print(f"  {workload.name}: {base:.0f} and {adapted:.0f} tokens/s, so {ratio:.2f}x{goal}")


def tokens_per_second(service, models, workload, seeds):
    """Ask each of `models` at once. The time is that of the whole requests, and the tokens are the longer side's."""

    def ask(model, prompt):
        fields = {"max_tokens": workload.output_tokens, "temperature": 0, "extra_body": {"ignore_eos": True}}
        completion = service.client.completions.create(model=model, prompt=prompt, **fields)
        assert completion.model == model and completion.usage.completion_tokens == workload.output_tokens

    prompts = [random_prompt(workload.prompt_tokens, next(seeds)) for _ in models]
    began_at = time.perf_counter()
    with ThreadPoolExecutor(len(models)) as clients:
        list(clients.map(ask, models, prompts))
    return len(models) * max(workload.prompt_tokens, workload.output_tokens) / (time.perf_counter() - began_at)
