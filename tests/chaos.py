"""`make chaos`: real workers and their store are killed, frozen, drained and changed, and no client may notice."""

import argparse
import os
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

from support.checkpoints import build_checkpoint, random_prompt
from support.disruptions import Disruptions, disrupted_store
from support.fleet import process_at, served_fleet, urls_of, wait_until_whole
from support.hooks.sitecustomize import SLOW
from support.servers import metrics
from support.valkey import valkey_server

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
RETENTION = {
    "token_range_retention_configs": [{"token_end": 31, "priority": 80, "duration_ms": 5000}],
    "decode_retention_priority": 10,
}
OPTIONS = ["--device=cpu", "--peer-reads=always"]
STORE_OPTIONS = ["--maxmemory", "128mb", "--maxmemory-policy", "allkeys-lru"]
METRICS = {
    "failovers": ("failovers_total",),
    "migrations for a drain": ("stream_moves_total", "drain", "moved"),
    "migrations for a change of role": ("stream_moves_total", "role", "moved"),
    "migrations for a full pool": ("stream_moves_total", "full-pool", "moved"),
    "changes of role": ("worker_role_changes_total",),
    "transfers of prefilled KV": ("first_token_stage_seconds_count", "transfer"),
    "blocks read from peers": ("kv_reused_blocks_total", "peer"),
    "blocks read from the store": ("kv_reused_blocks_total", "store"),
    "prefixes retained for a while": ("kv_retention_ends_total",),
}
REQUIRED = [
    *("answers", "kills", "freezes", "drains", "store kills", "store freezes"),
    *("kills in a migration", "freezes in a migration"),
    *(name for name in METRICS if name != "migrations for a full pool"),
]
# A run goes on past its time while something that is required has not happened, but only this far.
FEWEST_DISRUPTIONS_TO_GIVE_UP = 30


def ask(service, number, max_tokens=40, on_chunk=lambda: None, retention=None):
    """Stream the request that `number` stands for, and return each choice's chunks."""
    shared_prefix = random_prompt(30, number % 3)
    prompt = [SLOW, *shared_prefix, *random_prompt(number * 7 % 60, number)]
    fields = dict(KINDS[number % len(KINDS)])
    # Salts vary, so that some requests find their prompt cached and others do not, even in a store.
    salt = str(random.randrange(3) or random.random())
    fields["extra_body"] = fields.get("extra_body", {}) | {"cache_salt": salt}
    if retention:
        fields["extra_body"]["kv_cache_retention_config"] = retention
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
            retention = random.choice([None, RETENTION])
            assert ask(service, number, retention=retention) == expected[number], "an answer changed"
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


class Tally:
    """Adds up the fleet's counters, with those of workers that have since died as of the last look."""

    def __init__(self, service):
        self._service = service
        self._by_process = {}

    def look(self):
        for url in [worker["url"] for worker in self._service.workers()]:
            self._by_process[process_at(self._service, url)] = metrics(url)
        self._by_process["router"] = metrics(self._service.url)

    def counts(self):
        series = [each for values in self._by_process.values() for each in values.items()]
        return {
            name: int(sum(value for key, value in series if key[: len(metric)] == metric))
            for name, metric in METRICS.items()
        }


def missing(counts):
    return [name for name in REQUIRED if not counts.get(name)]


def run(service, disruptions, store, seconds):
    """Return how often each thing happened, and the usage of some processes over time."""
    # The first worker of each role is never ended, so that its memory can be watched.
    survivors = {role: process_at(service, urls_of(service, role)[0]) for role in ("context", "generation")}
    survivors["router"] = service.children["router"]
    histories = {name: [] for name in survivors}
    tally = Tally(service)
    with load(service, different_requests=32) as answers, disrupted_store(store) as store_counts:

        def counts():
            return {**answers, **disruptions.counts, **store_counts, **tally.counts()}

        deadline = time.monotonic() + seconds
        for number, disrupt in enumerate(each for _ in count() for each in disruptions.shuffled()):
            time.sleep(random.uniform(0, 2))
            disrupt()
            time.sleep(1)
            wait_until_whole(service)
            tally.look()
            for name, process in survivors.items():
                histories[name].append(Usage(process.memory_info().rss >> 20, process.num_fds()))
            if time.monotonic() > deadline and (not missing(counts()) or number >= FEWEST_DISRUPTIONS_TO_GIVE_UP):
                break
    return counts(), histories


def report(counts, histories):
    for name in sorted(counts, key=str.lower):
        print(f"{counts[name]:8} {name}")
    assert not missing(counts), f"these never happened: {', '.join(missing(counts))}"
    for name, history in histories.items():
        assert_no_growth(name, history)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=LAYOUT_HELP, allow_abbrev=False)
    parser.add_argument(
        "--seconds", type=float, default=600, help="for all models together, if all has happened by then"
    )
    parser.add_argument("--model", action="append", help=f"a tiny checkpoint; by default {', '.join(MODELS)}")
    options, layout = parser.parse_known_args()
    os.environ["UCX_NET_DEVICES"] = "lo"
    names = options.model or MODELS
    outcomes = {}
    for name in names:
        with tempfile.TemporaryDirectory() as folder, valkey_server(*STORE_OPTIONS) as store:
            model = build_checkpoint(name, Path(folder))
            trap = Path(folder) / "trap"
            with served_fleet(model, *OPTIONS, f"--kv-store={store.url}", *layout, CHAOS_TRAP=str(trap)) as fleet:
                disruptions = Disruptions(fleet, trap, has_layout=bool(layout))
                outcomes[name] = run(fleet, disruptions, store, options.seconds / len(names))
    # Only now, since each server prints its whole log as it ends.
    for name, outcome in outcomes.items():
        print(name)
        report(*outcome)


if __name__ == "__main__":
    main()
