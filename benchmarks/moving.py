"""The pause that clients see when their worker drains, with live migration and with failover."""

import os
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from statistics import median

import psutil

from against_transformers import write_qwen3_5
from support.checkpoints import GPT_NEO, random_prompt
from support.fleet import frozen, wait_until_whole
from support.moving import Stream, moves
from support.servers import Process, Service, metrics
from support.waiting import eventually

STREAMS = 8
PROMPT_TOKENS = 500
REPLY_TOKENS = 1500
MEASURED_TOKENS = 20
GOAL_STEPS = 5
WORKER = ["--port=0", "--threads=1", "--kv-cache-size=2GiB", "--max-model-len=2048"]


def migration(setup):
    unequal = ["--pipeline-parallel-size=2", "--tokens-per-block=16"]
    cases = {
        "gpt-neo-125m": (GPT_NEO, []),
        "gpt-neo-125m, to two stages with smaller blocks": (GPT_NEO, unequal),
        "a Qwen 3.5 shape": (write_qwen3_5(setup), []),
    }
    print(f"A worker drains under {STREAMS} streams with prompts of {PROMPT_TOKENS} tokens. Each worker has one core.")
    for name, (model, target_options) in cases.items():
        print(f"  {name}")
        for migrates in (True, False):
            step, targets_step, pause, prefilled = drain(model, target_options, migrates)
            way, goal = ("migration", f" (goal: under {GOAL_STEPS})") if migrates else ("failover", "")
            print(
                f"    {way}: the longest pause is {pause * 1000:.0f} ms, or {pause / step:.1f} steps of "
                f"{step * 1000:.0f} ms{goal}; {prefilled:,.0f} tokens are prefilled again, "
                f"and the target's steps then take {targets_step * 1000:.0f} ms"
            )


def drain(model, target_options, migrates):
    """Return both workers' decode steps and the longest pause, in seconds, and the tokens that the target prefilled."""
    with ExitStack() as stack:
        # Failover takes over only once the drain has timed out.
        source, source_url = start_worker(stack, model, 0, [] if migrates else ["--drain-timeout=2"])
        target, target_url = start_worker(stack, model, -1, target_options)
        options = [f"--generation-url={url}" for url in (source_url, target_url)]
        options += [] if migrates else ["--no-migration"]
        router = start(stack, "router", model, "--port=0", "--worker-timeout=3", *options)
        service = Service(router.wait_for(r"listening at (\S+)")[1])
        wait_until_whole(service)
        # One prompt for each worker, so that the target's first steps are not among those measured.
        service.complete([random_prompt(PROMPT_TOKENS, f"warm {n}") for n in range(2)], MEASURED_TOKENS)
        prefilled = metrics(target_url)["prefill_tokens_total",]

        with frozen(psutil.Process(target.pid)):
            eventually(lambda: not service.workers()[1]["ready"], "all streams will go to the source")
            streams = [Stream(service, random_prompt(PROMPT_TOKENS, seed), REPLY_TOKENS) for seed in range(STREAMS)]
        wait_until_whole(service)
        wait_for_tokens(streams)
        firsts = [len(stream.times) - 1 for stream in streams]
        step = latest_step(streams)

        source.terminate()
        assert source.wait() == 0, source.output
        wait_for_tokens(streams)
        pause = max(gap for stream, first in zip(streams, firsts, strict=True) for gap in gaps(stream.times[first:]))
        assert moves(service, "moved") == ({"drain": STREAMS} if migrates else {}), router.output
        targets_step = latest_step(streams)
        for stream in streams:
            stream.hang_up()
        return step, targets_step, pause, metrics(target_url)["prefill_tokens_total",] - prefilled


def start(stack, *arguments, **popen_options):
    process = Process(*arguments, **popen_options)
    stack.callback(process.kill)
    return process


def start_worker(stack, model, core_index, options):
    pin = partial(os.sched_setaffinity, 0, [sorted(os.sched_getaffinity(0))[core_index]])
    process = start(stack, "generation", model, *WORKER, *options, preexec_fn=pin)
    return process, process.wait_for(r"ready at (http://[0-9.:]+)")[1]


def wait_for_tokens(streams):
    """Wait until all streams have had some more tokens together."""
    eventually(lambda: all(stream.times for stream in streams), "all streams decode")
    wanted = [len(stream.times) + MEASURED_TOKENS for stream in streams]
    eventually(lambda: all(len(each.times) >= n for each, n in zip(streams, wanted, strict=True)), "they go on")


def latest_step(streams):
    return median(gap for stream in streams for gap in gaps(stream.times[-MEASURED_TOKENS:]))


def gaps(times):
    return [later - earlier for earlier, later in pairwise(times)]
