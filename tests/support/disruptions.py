"""What `make chaos` does to a fleet of two workers of each role, and to its store."""

import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from support.checkpoints import random_prompt
from support.fleet import AUTHORIZATION, change_role, frozen, kill, process_at, request_role, urls_of, wait_until_whole
from support.hooks.sitecustomize import SOURCE_STAGES, TARGET_STAGES
from support.servers import has_ended, metrics
from support.waiting import eventually

# The longest of them outlasts the fleet's timeouts.
FREEZE_SECONDS = [0.5, 2.5, 5]
TRAP_SECONDS = 10


class Victim(NamedTuple):
    process: psutil.Process
    url: str
    ranks: list[psutil.Process]
    """All of its worker's."""


class Disruptions:
    """Each leaves the workers in their own roles. The first worker of each role is never ended."""

    def __init__(self, service, trap, has_layout):
        """`trap` is the file that hooks/sitecustomize.py has been told of."""
        self.counts = Counter()
        self._service = service
        self._trap = trap
        self._has_layout = has_layout
        self._contexts, self._generations = urls_of(service, "context"), urls_of(service, "generation")
        self._mortal_urls = [self._contexts[1], self._generations[1]]

    def shuffled(self):
        """One of each kind, to be called in turn."""
        kinds = [self._break_a_rank, self._pause_a_rank] if self._has_layout else [self._kill_some, self._freeze_some]
        kinds += [self._drain, self._swap_roles, self._kill_in_a_migration, self._freeze_in_a_migration]
        kinds.append(self._reset_caches)
        return random.sample(kinds, len(kinds))

    def _kill_some(self):
        for url in random.sample(self._mortal_urls, random.randint(1, 2)):
            kill(self._service, url)
            self.counts["kills"] += 1

    def _freeze_some(self):
        """Never both generation workers."""
        urls = random.sample([*self._contexts, random.choice(self._generations)], random.randint(1, 3))
        with frozen(*(process_at(self._service, url) for url in urls)):
            time.sleep(random.choice(FREEZE_SECONDS))
        self.counts["freezes"] += len(urls)

    def _break_a_rank(self):
        """Kill or freeze for good one rank of a worker, and wait until all have ended."""
        url = random.choice(self._mortal_urls)
        ranks = self._ranks_at(url)
        victim = random.choice(ranks)
        with self._no_restarts():
            # Only another rank can end a frozen one.
            random.choice([victim.kill, victim.suspend] if len(ranks) > 1 else [victim.kill])()
            self._wait_until_gone(url, ranks)
        self.counts["kills"] += 1

    def _pause_a_rank(self):
        """Freeze any of a worker's processes, too briefly for the others to give it up."""
        head = process_at(self._service, random.choice(self._contexts + self._generations))
        with frozen(random.choice([head, *head.children()])):
            time.sleep(FREEZE_SECONDS[0])
        self.counts["freezes"] += 1

    def _drain(self):
        urls = self._mortal_urls[random.randrange(2) :]
        workers = {url: self._ranks_at(url) for url in urls}
        with self._no_restarts():
            for head, *_ in workers.values():
                head.terminate()
            for url, ranks in workers.items():
                self._wait_until_gone(url, ranks)
        self.counts["drains"] += len(urls)

    def _swap_roles(self):
        with self._as_generation_worker(random.choice(self._contexts)):
            change_role(self._service, random.choice(self._generations), "context")
            time.sleep(random.uniform(0, 3))
        self.counts["swaps of roles"] += 1

    def _reset_caches(self):
        """A prompt that is sent on either side of that can come only from the store, as those of the load seldom do.

        It is done more than once, since the store may be down.
        """
        for _ in range(3):
            prompt = random_prompt(97, random.random())
            answer = self._service.answer(prompt)
            time.sleep(0.5)
            self._service.http.post("/reset_prefix_cache", headers=AUTHORIZATION).raise_for_status()
            assert self._service.answer(prompt) == answer, "an answer changed"
            self.counts["resets of the caches"] += 1

    def _kill_in_a_migration(self):
        source, targets = self._generations[1], [self._generations[0], self._contexts[0]]
        stage = random.choice(SOURCE_STAGES + TARGET_STAGES)
        if stage in TARGET_STAGES:
            source, targets = self._generations[0], self._mortal_urls
        with self._migration_with_a_trap(source, targets, stage, "SIGKILL") as victim:
            if victim:
                self.counts["kills in a migration"] += 1
                self._wait_until_gone(victim.url, victim.ranks)

    def _freeze_in_a_migration(self):
        source, other = random.sample(self._generations, 2)
        targets = [other, random.choice(self._contexts)]
        stage = random.choice(SOURCE_STAGES + TARGET_STAGES)
        with self._migration_with_a_trap(source, targets, stage, "SIGSTOP") as victim:
            if victim:
                self.counts["freezes in a migration"] += 1
                eventually(lambda: victim.process.status() == psutil.STATUS_STOPPED, "it has stopped itself")
                time.sleep(FREEZE_SECONDS[0] if self._has_layout else random.choice(FREEZE_SECONDS))
                victim.process.resume()

    @contextmanager
    def _migration_with_a_trap(self, source, targets, stage, signal_name):
        """Make the source's streams leave, and yield the Victim that has got the signal at that stage, if one has.

        There are two targets, of which one is a context worker, so that the fleet always has a generation worker.
        """
        suspects = {url: self._ranks_at(url) for url in ([source] if stage in SOURCE_STAGES else targets)}
        by_pid = {rank.pid: Victim(rank, url, ranks) for url, ranks in suspects.items() for rank in ranks}
        [borrowed] = set(targets).intersection(self._contexts)
        with self._as_generation_worker(borrowed), self._no_restarts(), ThreadPoolExecutor(1) as thread:
            unfinished = self._trap.with_suffix(".new")
            unfinished.write_text(json.dumps({"stage": stage, "signal": signal_name, "pids": list(by_pid)}))
            unfinished.rename(self._trap)
            eventually(lambda: metrics(source)["requests_running",], "the source has a stream")
            # The router may lose the source before it has answered.
            thread.submit(request_role, self._service, source, "context")
            pid = self._wait_for_the_trap()
            if pid is None:
                yield None
                return
            self.counts[f"{signal_name} as {stage}"] += 1
            yield by_pid[pid]

    def _wait_for_the_trap(self):
        """Return the id of the process that has sprung it. If none does in time, take it away."""
        deadline = time.monotonic() + TRAP_SECONDS
        while self._trap.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        with suppress(FileNotFoundError):
            self._trap.unlink()
            return None
        [sprung] = self._trap.parent.glob(f"{self._trap.name}.*")
        sprung.unlink()
        return int(sprung.suffix[1:])

    @contextmanager
    def _as_generation_worker(self, context_url):
        """Afterwards, every worker is given its own role back."""
        change_role(self._service, context_url, "generation")
        time.sleep(random.uniform(0, 1))
        yield
        for role, urls in (("generation", self._generations), ("context", self._contexts)):
            for url in urls:
                # One that has just been thawed may yet be taken for lost.
                eventually(lambda url=url, role=role: request_role(self._service, url, role).is_success, "it is back")
            wait_until_whole(self._service)

    def _ranks_at(self, url):
        head = process_at(self._service, url)
        return [head, *(child for child in head.children() if " rank " in child.name())]

    def _no_restarts(self):
        """`serve` is held back, so that the router is sure to miss a worker before it is replaced."""
        return frozen(psutil.Process(self._service.process.pid))

    def _wait_until_gone(self, url, ranks):
        def is_ready():
            return any(each["ready"] for each in self._service.workers() if each["url"] == url)

        eventually(lambda: all(map(has_ended, ranks)), "all of its ranks have ended")
        eventually(lambda: not is_ready(), "it is missed")


@contextmanager
def disrupted_store(store):
    """Kill and freeze the store in turns during the block, whatever else happens. It yields a Counter of both."""
    counts = Counter()
    stop = threading.Event()

    def disrupt():
        faults = [("store freezes", store.freeze, store.thaw), ("store kills", store.kill, store.start)]
        while not stop.wait(random.uniform(5, 15)):
            name, begin, end = faults[counts.total() % len(faults)]
            begin()
            time.sleep(random.choice(FREEZE_SECONDS))
            end()
            counts[name] += 1

    with ThreadPoolExecutor(1) as thread:
        disrupting = thread.submit(disrupt)
        try:
            yield counts
        finally:
            stop.set()
        disrupting.result()
