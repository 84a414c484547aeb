"""What drafts gain where they are right, and what they cost where they are not."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median
from typing import NamedTuple

from rig import server
from support.checkpoints import GPT_NEO, SMOLLM
from support.servers import Service, metrics

SMOLLM_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROUNDS = 7
PASSAGE = (
    "The harbour town woke slowly in winter. Fishermen mended their nets beside the stone wall, while gulls argued "
    "over scraps on the empty slipway. At nine the baker opened her shutters, and the smell of rye drifted down to the "
    "customs house, where a single clerk counted barrels of salt. Nobody expected the mail boat before Thursday, so "
    "when its horn sounded across the bay, children ran from school without their coats. It carried a piano, two "
    "goats, a crate of oranges and a stranger in a yellow hat, who asked the way to the lighthouse and paid for his "
    "breakfast with foreign coins. By evening every kitchen had its own theory about him, and none of them was right."
)
TOPICS = ("rivers", "glass", "chess", "bread", "bridges", "honeybees", "maps", "sleep")
OPENINGS = ("A short history of {}.", "I never thought much about {} until", "Q: Why study {}?\nA:", "Today, {}")
FREE_PROMPTS = [opening.format(topic) for opening in OPENINGS for topic in TOPICS]


class Workload(NamedTuple):
    name: str
    prompts: list[str]
    max_tokens: int
    temperature: float
    at_once: int = 1
    goal: float | None = None


def lookup(setup):
    copying = f"Original:\n{PASSAGE}\n\nAn exact copy:\n{PASSAGE[:44]}"
    workloads = [
        Workload("copying a passage", [copying], 128, temperature=0, goal=2),
        Workload("free text, greedy", FREE_PROMPTS[::16], 128, temperature=0, goal=0.95),
        Workload("free text, sampled", FREE_PROMPTS[::16], 128, temperature=1, goal=0.95),
        Workload("32 streams of it, greedy", FREE_PROMPTS, 96, temperature=0, at_once=32, goal=0.95),
        Workload("32 streams of it, sampled", FREE_PROMPTS, 96, temperature=1, at_once=32, goal=0.95),
    ]
    print("gpt-neo-125m, without and with prompt lookup of up to 8 tokens")
    compare(GPT_NEO, {"method": "ngram", "num_speculative_tokens": 8}, workloads)


def drafting(setup):
    def chat(question):
        return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"

    prose = [chat(f"Explain why {topic} matter to people.") for topic in ("rivers", "maps")]
    code = [chat(f"Write a Python function that {task}.") for task in ("merges two sorted lists", "counts words")]
    workloads = [
        Workload("prose, greedy", prose, 96, temperature=0),
        Workload("code, greedy", code, 96, temperature=0),
        Workload("prose, sampled", prose, 96, temperature=0.7),
    ]
    print("SmolLM2-360M, without and with SmolLM2-135M drafting up to 4 tokens")
    compare(SMOLLM_360M, {"method": "draft_model", "model": SMOLLM, "num_speculative_tokens": 4}, workloads)


def compare(model, config, workloads):
    """The two services take turns, and each round's ratio counts by itself, since the machine's speed drifts."""
    with ExitStack() as stack:
        plain = Service(stack.enter_context(server("serve", model)))
        drafted = Service(stack.enter_context(server("serve", model, f"--speculative-config={json.dumps(config)}")))
        for workload in workloads:
            before = draft_counts(drafted)
            # The first round warms up.
            _, *rounds = [(run(plain, workload), run(drafted, workload)) for _ in range(1 + ROUNDS)]
            assert all(without.tokens == with_drafts.tokens for without, with_drafts in rounds), "an answer changed"

            accepted, rejected = (now - then for now, then in zip(draft_counts(drafted), before, strict=True))
            speeds = [median(each[side].tokens_per_second for each in rounds) for side in range(2)]
            ratio = median(with_drafts.tokens_per_second / without.tokens_per_second for without, with_drafts in rounds)
            goal = f" (goal: at least {workload.goal}x)" if workload.goal else ""
            print(
                f"  {workload.name}: {speeds[0]:.0f} and {speeds[1]:.0f} tokens/s, so {ratio:.2f}x{goal}; "
                f"{accepted / (1 + ROUNDS):.0f} of {(accepted + rejected) / (1 + ROUNDS):.0f} drafts accepted"
            )


class Run(NamedTuple):
    tokens: list[list[int]]
    tokens_per_second: float


def run(service, workload):
    def ask(seed, prompt):
        completion = service.complete(prompt, workload.max_tokens, temperature=workload.temperature, seed=seed)
        return completion.choices[0].token_ids

    began_at = time.perf_counter()
    with ThreadPoolExecutor(workload.at_once) as clients:
        tokens = list(clients.map(ask, range(len(workload.prompts)), workload.prompts))
    return Run(tokens, sum(map(len, tokens)) / (time.perf_counter() - began_at))


def draft_counts(service):
    values = metrics(service.worker_url("generation"))
    return [values["speculative_tokens_total", outcome] for outcome in ("accepted", "rejected")]
