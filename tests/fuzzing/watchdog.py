"""Watches a `transom serve` for what no single reply shows: a crash, a traceback, or memory that runs away."""

import resource
import threading
from contextlib import suppress

import psutil

from support.servers import has_ended

MOST_GROWTH_BYTES = 256 << 20
# The kernel's cap, for growth that is faster than the watchdog. It counts pages that are never touched, too.
HARD_CAP_BYTES = 4 << 30
_POLL_SECONDS = 0.05


class Watchdog:
    """A process that starts later, such as a preprocessor, is measured against the size of its parent."""

    def __init__(self, service):
        self._service = service
        self._root = psutil.Process(service.process.pid)
        self._baselines = {process: process.memory_info().rss for process in self._processes()}
        self._fault = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch_memory)
        for process in self._baselines:
            cap_memory(process)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def check(self):
        assert self._fault is None, self._fault
        for role, process in self._service.children.items():
            assert not has_ended(process), f"the {role} process has died"
        assert "Traceback" not in self._service.process.output, "the log has a traceback"

    def _processes(self):
        return [self._root, *self._root.children(recursive=True)]

    def _watch_memory(self):
        while not self._stop.wait(_POLL_SECONDS):
            with suppress(psutil.NoSuchProcess):
                for process in self._processes():
                    self._check_memory(process)

    def _check_memory(self, process):
        size = process.memory_info().rss
        if process not in self._baselines:
            self._baselines[process] = max(size, self._baselines.get(process.parent(), 0))
        growth = size - self._baselines[process]
        if growth > MOST_GROWTH_BYTES:
            self._fault = f"{' '.join(process.cmdline()).strip()} has grown by {growth >> 20} MiB"


def cap_memory(process):
    """Keep a process, and each that it forks, from allocating much more than it has now."""
    _, hard_limit = process.rlimit(resource.RLIMIT_DATA)
    process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + HARD_CAP_BYTES, hard_limit))
