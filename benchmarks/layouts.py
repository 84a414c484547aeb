"""What stages gain on a long prompt, and what context ranks gain in room for one."""

import os
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

import httpx

from rig import server
from support.checkpoints import SMOLLM, random_prompt
from support.servers import ALWAYS_REMOTE, Service, metrics
from support.waiting import eventually
from transom.proto.codec import decode
from transom.proto.workers import WorkerInfo

PROMPT_TOKENS = 2000
ROUNDS = 5
PIPELINE_GOAL = 1.5
POOL = "24MiB"
CONTEXT_GOAL = 1.8


def stages(setup):
    """Each stage has one thread, and its worker has as many cores as stages. The two workers take turns."""
    cores = sorted(os.sched_getaffinity(0))
    assert len(cores) >= 2, "this needs two cores"
    with ExitStack() as stack:
        services = []
        for count in (1, 2):
            pin = partial(os.sched_setaffinity, 0, cores[:count])
            services.append(stack.enter_context(fleet([f"--pipeline-parallel-size={count}"], [], preexec_fn=pin)))
        # The first round warms up.
        _, *rounds = [[first_token_seconds(service, seed) for service in services] for seed in range(1 + ROUNDS)]

    print(f"SmolLM2-135M, a prompt of {PROMPT_TOKENS:,} tokens: one rank on one core, and two stages on two")
    for column, measure in enumerate(("the prefill", "the client's TTFT")):
        one, two = (median(each[service][column] for each in rounds) for service in range(2))
        print(f"  {measure}: {one:.2f} s and {two:.2f} s, so {one / two:.2f}x (goal: at least {PIPELINE_GOAL}x)")


def stripes(setup):
    """Each generation worker is given the longest prompt that its pools hold, and has to refuse one token more."""
    print(f"SmolLM2-135M, with a pool of {POOL} on each rank of the generation worker")
    longest = []
    for count in (1, 2):
        with fleet([], [f"--context-parallel-size={count}", f"--kv-cache-size={POOL}"]) as service:
            info = decode(httpx.get(f"{service.worker_url('generation')}/info").content, WorkerInfo)
            tokens = info.max_model_len - 1
            assert service.complete(random_prompt(tokens), 1).usage.prompt_tokens == tokens
            assert not service.failures(), "the prefill was not remote"
            refusal = service.post("/v1/completions", prompt=random_prompt(tokens + 1), max_tokens=1)
            assert refusal.status_code == 400, refusal.text
        longest.append(tokens)
        print(f"  --context-parallel-size {count} served a prompt of {tokens:,} tokens, and refused a longer one")
    print(f"  That is {longest[1] / longest[0]:.2f}x (goal: at least {CONTEXT_GOAL}x)")


@contextmanager
def fleet(context_options, generation_options, **context_settings):
    """They are started apart, since `serve` would let a worker borrow the cores of idle ones."""
    with (
        server("context", SMOLLM, "--threads=1", *context_options, **context_settings) as context,
        server("generation", SMOLLM, "--threads=1", *generation_options) as generation,
        server("router", SMOLLM, ALWAYS_REMOTE, f"--context-url={context}", f"--generation-url={generation}") as url,
    ):
        service = Service(url)
        eventually(lambda: all(worker["ready"] for worker in service.workers()), "both workers are ready")
        yield service


def first_token_seconds(service, seed):
    """The time of a fresh prompt's prefill, and that until its first token."""
    worker_url = service.worker_url("generation")
    prefill = ("first_token_stage_seconds_sum", "prefill")
    before = metrics(worker_url).get(prefill, 0.0)
    started_at = time.perf_counter()
    service.complete(random_prompt(PROMPT_TOKENS, seed), 1)
    seconds = time.perf_counter() - started_at
    assert not service.failures(), "the prefill was not remote"
    return metrics(worker_url)[prefill] - before, seconds
