"""What bad requests cost a bystander and the servers' memory, and how long a short prompt waits behind others."""

import json
import os
import random
import re
import socket
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil

from bad_requests import bad_requests, post, with_schema
from rig import FIRST_RELEASE, server
from support.checkpoints import SMOLLM
from support.servers import ALWAYS_REMOTE, Process
from support.waiting import PATIENCE_SECONDS

PROMPT_TOKENS = 100
REPLY_TOKENS = 40
QUIET_REQUESTS = 6
SLOWDOWN_GOAL = 3
GROWTH_GOAL_MIB = 256
SAMPLE_SECONDS = 0.05


def new_prompt(tokens):
    return random.choices(range(1000, 40_000), k=tokens)


class Bystander:
    """A client that streams one ordinary request at a time, and keeps its latencies."""

    def __init__(self, url):
        self._address = urlsplit(url).netloc
        self.ttfts = []
        self.itls = []

    def ask(self, on_first_token=lambda: None):
        # The brackets of a long conversation, which send a body through the router's preprocessor processes.
        labels = {"metadata": {str(number): [] for number in range(50)}}
        body = {"prompt": new_prompt(PROMPT_TOKENS), "max_tokens": REPLY_TOKENS, "stream": True, "ignore_eos": True}
        connection = HTTPConnection(self._address, timeout=600)
        times = [time.perf_counter()]
        connection.request("POST", "/v1/completions", json.dumps(body | labels))
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
                if len(times) == 2:
                    on_first_token()
        connection.close()
        assert len(times) == 1 + REPLY_TOKENS, "the bystander was not served"
        ttft, *itls = (later - earlier for earlier, later in pairwise(times))
        self.ttfts.append(ttft)
        self.itls += itls

    @property
    def ttft(self):
        return statistics.median(self.ttfts)

    @property
    def p99_itl(self):
        return np.percentile(self.itls, 99)


def send(url, data):
    """Send bytes, read until the server closes the connection, and return the status that it answered with."""
    # A real client has processors of its own.
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
    address = urlsplit(url)
    reply = b""
    with socket.create_connection((address.hostname, address.port), timeout=10 * PATIENCE_SECONDS) as connection:
        with suppress(ConnectionError):
            connection.sendall(data)
        with suppress(ConnectionError):
            while piece := connection.recv(1 << 20):
                reply = reply or piece
    return reply[9:12].decode() or "closed"


def run_burst(url, copies, bystander, starts_in_mid_reply):
    """Send all copies at once, and keep the bystander asking until the last has ended. Returns their statuses."""
    with ThreadPoolExecutor(len(copies)) as threads:
        go = threading.Event()
        sending = [threads.submit(lambda data=data: go.wait() and send(url, data)) for data in copies]
        if starts_in_mid_reply:
            bystander.ask(on_first_token=go.set)
            bystander.ttfts.pop()  # That came before the burst.
        else:
            go.set()
            bystander.ask()
        while wait(sending, timeout=0).not_done:
            bystander.ask()
    return [each.result() for each in sending]


def kibibytes(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@contextmanager
def watching_growth(root):
    """Yield a Counter of the KiB by which each process has peaked above its start. A fork starts as its parent is."""
    starts = {}
    for process in [root, *root.children(recursive=True)]:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # This resets its peak.
        starts[process.pid] = kibibytes(process.pid, "VmRSS")
    growth = Counter()
    is_over = threading.Event()

    def sample(pid, parents_start):
        # It can end at any moment.
        with suppress(OSError, TypeError):
            start = starts.setdefault(pid, parents_start)
            growth[pid] = kibibytes(pid, "VmHWM") - start
            for listing in Path(f"/proc/{pid}/task").glob("*/children"):
                for child in listing.read_text().split():
                    sample(int(child), start)

    def watch():
        while not is_over.wait(SAMPLE_SECONDS):
            sample(root.pid, 0)
        sample(root.pid, 0)

    with ThreadPoolExecutor(1) as threads:
        watching = threads.submit(watch)
        try:
            yield growth
        finally:
            is_over.set()
        watching.result()


def isolation(setup):
    # The pool is small, since a large one would grow its workers as it is first used.
    options = ["--port=0", "--kv-cache-size=200MiB", "--request-read-timeout=15", "--log-level=warning"]
    process = Process("serve", SMOLLM, *options)
    with ExitStack() as stack:
        stack.callback(process.kill)
        url = process.wait_for(r"Transom serves .* at (\S+)/v1")[1]
        # These start the helper processes.
        with ThreadPoolExecutor(1) as threads:
            threads.submit(send, url, with_schema({"type": "object"}, user="x" * 1_000_000)).result()
        Bystander(url).ask()

        print(f"A bystander against its quiet self (goal: {SLOWDOWN_GOAL}x), and growth (goal: {GROWTH_GOAL_MIB} MiB)")
        for bad in bad_requests():
            measure(url, psutil.Process(process.pid), bad)
        assert "restarting" not in process.output, process.output


def measure(url, root, bad):
    quiet = Bystander(url)
    disturbed = Bystander(url)
    statuses = Counter()
    with watching_growth(root) as growth:
        for _ in range(QUIET_REQUESTS):
            quiet.ask()
        for burst in range(bad.bursts):
            statuses.update(run_burst(url, bad.copies, disturbed, starts_in_mid_reply=burst % 2))
    ttft = f"TTFT {disturbed.ttft / quiet.ttft:.1f}x of {quiet.ttft * 1e3:.0f} ms"
    worst = f"worst {max(disturbed.ttfts) / quiet.ttft:.1f}x"
    itl = f"p99 ITL {disturbed.p99_itl / quiet.p99_itl:.1f}x of {quiet.p99_itl * 1e3:.0f} ms"
    print(f"  {bad.title}: {ttft} ({worst}), {itl}, {max(growth.values()) >> 10} MiB, statuses {dict(statuses)}")


QUEUES = {
    "one of 3,000 tokens": lambda: [{"prompt": new_prompt(3000), "max_tokens": 1}],
    "160 of 200 tokens": lambda: [{"prompt": new_prompt(200), "max_tokens": 1} for _ in range(160)],
    "one with n of 128": lambda: [{"prompt": new_prompt(8), "n": 128, "max_tokens": 100, "ignore_eos": True}],
}


def waiting(setup):
    released = ttfts_behind_queues(env=setup.release.environment)
    ours = ttfts_behind_queues()
    print(f"TTFT of a {PROMPT_TOKENS}-token prompt that comes a second after others")
    for queue, seconds in ours.items():
        print(f"  behind {queue}: {seconds:.2f} s, against {released[queue]:.2f} s in {FIRST_RELEASE}")


def ttfts_behind_queues(**popen_options):
    ttfts = {}
    with server("serve", SMOLLM, ALWAYS_REMOTE, **popen_options) as url:
        address = urlsplit(url)
        for queue, bodies in QUEUES.items():
            bystander = Bystander(url)
            bystander.ask()
            connections = []
            for body in bodies():
                connections.append(socket.create_connection((address.hostname, address.port)))
                connections[-1].sendall(post(body))
            time.sleep(1)
            bystander.ask(on_first_token=lambda connections=connections: [each.close() for each in connections])
            ttfts[queue] = bystander.ttfts[-1]
    return ttfts
