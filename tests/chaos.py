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

from support.checkpoints import build_checkpoint, random_prompt
from support.fleet import frozen, kill, process_at, served_fleet, urls_of, wait_until_whole
from support.hooks.sitecustomize import SLOW
from support.servers import metrics

CLIENTS = 4
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 8}
KINDS = [
    {"temperature": 0},
    {"temperature": 1.2, "top_p": 0.9, "frequency_penalty": 0.5, "stop": ["zz", "q"]},
    {"temperature": 1, "echo": True, "n": 2, "extra_body": {"repetition_penalty": 1.3}},
    {"temperature": 2, "extra_body": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}},
]


def ask(service, number, max_tokens=40, on_chunk=lambda: None):
    """Each choice's chunks. Salts vary, so that some requests find their prompt cached and others do not."""
    prompt = [SLOW, *random_prompt(30, number % 3), *random_prompt(number * 7 % 60, number)]
    fields = KINDS[number % len(KINDS)]
    extra = fields.get("extra_body", {}) | {"cache_salt": str(random.randrange(4))}
    choices = {}
    for chunk in service.complete(
        prompt, max_tokens, **fields | {"extra_body": extra}, seed=number, logprobs=1, stream=True
    ):
        choices.setdefault(chunk.choices[0].index, []).append(chunk.choices[0])
        on_chunk()
    return choices


@contextmanager
def load(service, kinds):
    """Yields a counter of the answers, each of which must equal the undisturbed one."""
    counts, stop = Counter(), threading.Event()

    def client(number):
        while not stop.is_set():
            number = (number + CLIENTS + 1) % kinds
            assert ask(service, number) == expected[number], "an answer changed"
            counts["answers"] += 1

    with ThreadPoolExecutor(CLIENTS) as threads:
        expected = list(threads.map(lambda number: ask(service, number), range(kinds)))
        clients = [threads.submit(client, number) for number in range(CLIENTS)]
        try:
            yield counts
        finally:
            stop.set()
        for each in clients:
            each.result()
    wait_until_whole(service)
    service.assert_clean()


def run(service, seconds):
    # The first worker of each role is frozen but never killed, so that its memory can be watched.
    contexts, generations = urls_of(service, "context"), urls_of(service, "generation")
    lasting = [service.children["router"], process_at(service, contexts[0]), process_at(service, generations[0])]
    started, sizes = time.monotonic(), []
    with load(service, kinds=32) as counts:
        while time.monotonic() - started < seconds:
            time.sleep(random.uniform(0, 2))
            if random.random() < 0.4:
                for url in random.sample([contexts[1], generations[1]], random.randint(1, 2)):
                    kill(service, url)
                    counts["kills"] += 1
            else:
                urls = random.sample(contexts, random.randint(0, 2)) + random.sample(generations, random.randint(0, 1))
                with frozen(*(process_at(service, url) for url in urls)):
                    time.sleep(random.choice([0.5, 2.5, 5]))
                counts["freezes"] += len(urls)
            time.sleep(1)
            wait_until_whole(service)
            sizes.append([(process.memory_info().rss >> 20, process.num_fds()) for process in lasting])
    counts["failovers"] = int(metrics(service.url)["failovers_total",])
    print(dict(counts))
    for name, early, late in zip(("router", "context", "generation"), sizes[len(sizes) // 4], sizes[-1], strict=True):
        print(f"{name}: {early[0]} MiB and {early[1]} descriptors after a quarter, {late[0]} and {late[1]} at the end")
        assert late[0] < 1.1 * early[0] and late[1] < early[1] + 20, f"the {name} grows"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    os.environ["UCX_NET_DEVICES"] = "lo"
    with (
        tempfile.TemporaryDirectory() as folder,
        served_fleet(build_checkpoint("gemma3", Path(folder)), "--device=cpu") as fleet,
    ):
        run(fleet, parser.parse_args().seconds)
