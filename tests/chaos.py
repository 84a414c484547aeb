"""`make chaos`: real workers are killed, frozen and restarted under load, and no client may notice."""

import argparse
import os
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from support.checkpoints import build_checkpoint, random_prompt
from support.fleet import frozen, kill, process_at, served_fleet, urls_of, wait_until_whole
from support.hooks.sitecustomize import SLOW
from support.servers import has_ended, metrics
from support.waiting import eventually

LAYOUT_HELP = "Other options go to `transom serve`, and give the workers a layout, as --data-parallel-size=2 does."
CLIENTS = 4
MODELS = ["gemma3", "qwen3.5", "deepseek-v4"]  # with windows, with recurrent layers, and with compressed attention
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 8}
# The kinds of request: greedy, sampled with stop strings, with two choices, and with a grammar.
KINDS = [
    {"temperature": 0},
    {"temperature": 1.2, "top_p": 0.9, "frequency_penalty": 0.5, "stop": ["zz", "q"]},
    {"temperature": 1, "echo": True, "n": 2, "extra_body": {"repetition_penalty": 1.3}},
    {"temperature": 2, "extra_body": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}},
]


def ask(service, number, max_tokens=40, on_chunk=lambda: None):
    """Stream the request that `number` stands for, and return each choice's chunks."""
    shared_prefix = random_prompt(30, number % 3)
    prompt = [SLOW, *shared_prefix, *random_prompt(number * 7 % 60, number)]
    fields = dict(KINDS[number % len(KINDS)])
    # Salts vary, so that some requests find their prompt cached and others do not.
    fields["extra_body"] = fields.get("extra_body", {}) | {"cache_salt": str(random.randrange(4))}
    choices = {}
    for chunk in service.complete(prompt, max_tokens, **fields, seed=number, logprobs=1, stream=True):
        choice = chunk.choices[0]
        choices.setdefault(choice.index, []).append(choice)
        on_chunk()
    return choices


@contextmanager
def load(service, different_requests):
    """Keep clients busy during the block, and check each answer against the undisturbed one.

    It yields a Counter, whose "answers" counts them. Afterwards no worker may have an active block.
    """
    counts = Counter()
    stop = threading.Event()

    def run_client(number):
        while not stop.is_set():
            number = (number + CLIENTS + 1) % different_requests
            assert ask(service, number) == expected[number], "an answer changed"
            counts["answers"] += 1

    with ThreadPoolExecutor(CLIENTS) as threads:
        expected = list(threads.map(lambda number: ask(service, number), range(different_requests)))
        clients = [threads.submit(run_client, number) for number in range(CLIENTS)]
        try:
            yield counts
        finally:
            stop.set()
        for client in clients:
            client.result()
    wait_until_whole(service)
    service.assert_clean()


def kill_some(service, urls):
    """Kill one or both of these workers, and return how many."""
    victims = random.sample(urls, random.randint(1, 2))
    for url in victims:
        kill(service, url)
    return len(victims)


def freeze_some(service, context_urls, generation_urls):
    """Freeze some workers for a while, but never both generation workers, and return how many."""
    victims = random.sample(context_urls, random.randint(0, 2)) + random.sample(generation_urls, random.randint(0, 1))
    processes = [process_at(service, url) for url in victims]
    with frozen(*processes):
        time.sleep(random.choice([0.5, 2.5, 5]))
    return len(victims)


def break_a_rank(service, url):
    """Kill or freeze for good one rank of a worker, and wait until all have ended."""
    head = process_at(service, url)
    ranks = [head, *(child for child in head.children() if " rank " in child.name())]
    victim = random.choice(ranks)
    # `serve` is held back, so that the router is sure to miss the worker before it is replaced.
    with frozen(psutil.Process(service.process.pid)):
        # Only another rank can end a frozen one.
        random.choice([victim.kill, victim.suspend] if len(ranks) > 1 else [victim.kill])()
        eventually(lambda: all(map(has_ended, ranks)), "all of its ranks have ended")
        eventually(lambda: not any(each["ready"] for each in service.workers() if each["url"] == url), "it is missed")


def pause_a_rank(service, url):
    """Freeze any of a worker's processes, too briefly for the others to give it up."""
    head = process_at(service, url)
    with frozen(random.choice([head, *head.children()])):
        time.sleep(0.5)


class Usage(NamedTuple):
    mebibytes: int
    descriptors: int


def assert_no_growth(name, history):
    early = history[len(history) // 4]
    late = history[-1]
    print(
        f"{name}: {early.mebibytes} MiB and {early.descriptors} descriptors after a quarter, "
        f"{late.mebibytes} and {late.descriptors} at the end"
    )
    assert late.mebibytes < 1.1 * early.mebibytes, f"the {name} grows"
    assert late.descriptors < early.descriptors + 20, f"the {name} grows"


def run(service, seconds, has_layout):
    context_urls = urls_of(service, "context")
    generation_urls = urls_of(service, "generation")
    # The first worker of each role is frozen but never killed, so that its memory can be watched.
    survivors = {
        "router": service.children["router"],
        "context": process_at(service, context_urls[0]),
        "generation": process_at(service, generation_urls[0]),
    }
    histories = {name: [] for name in survivors}
    with load(service, different_requests=32) as counts:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(random.uniform(0, 2))
            mortal_urls = [context_urls[1], generation_urls[1]]
            is_deadly = random.random() < 0.4
            if has_layout and is_deadly:
                # In turns, since `serve` waits longer and longer to restart a worker that keeps dying.
                break_a_rank(service, mortal_urls[counts["broken ranks"] % 2])
                counts["broken ranks"] += 1
            elif has_layout:
                pause_a_rank(service, random.choice(context_urls + generation_urls))
                counts["pauses"] += 1
            elif is_deadly:
                counts["kills"] += kill_some(service, mortal_urls)
            else:
                counts["freezes"] += freeze_some(service, context_urls, generation_urls)
            time.sleep(1)
            wait_until_whole(service)
            for name, process in survivors.items():
                histories[name].append(Usage(process.memory_info().rss >> 20, process.num_fds()))
    counts["failovers"] = int(metrics(service.url)["failovers_total",])
    print(dict(counts))
    for name, history in histories.items():
        assert_no_growth(name, history)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=LAYOUT_HELP, allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=600, help="for all models together")
    parser.add_argument("--model", action="append", help=f"a tiny checkpoint; by default {', '.join(MODELS)}")
    options, layout = parser.parse_known_args()
    os.environ["UCX_NET_DEVICES"] = "lo"
    names = options.model or MODELS
    for name in names:
        print(name)
        with tempfile.TemporaryDirectory() as folder:
            model = build_checkpoint(name, Path(folder))
            with served_fleet(model, "--device=cpu", *layout) as fleet:
                run(fleet, options.seconds / len(names), has_layout=bool(layout))


if __name__ == "__main__":
    main()
