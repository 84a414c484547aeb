"""Workers that each span two hosts, and lose one. Run by test_hosts.py, in namespaces of its own."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil

from end_to_end.hosts import ip, make_network
from support.checkpoints import random_prompt
from support.reference import assert_right
from support.servers import ALWAYS_REMOTE, TINY, Forked, Service, active_blocks, has_ended, metrics
from support.waiting import eventually

HOSTS = {"left": "10.77.0.2", "right": "10.77.0.3", "spare": "10.77.0.4"}
PORTS = {"context": 8001, "generation": 8002}
URLS = {role: f"http://{HOSTS['left']}:{port}" for role, port in PORTS.items()}
SPARE_URL = f"http://{HOSTS['spare']}:8000"
OPTIONS = [*TINY, "--backend=torch", "--host=0.0.0.0", "--step-timeout=4", "--transfer-timeout=2"]


class Fleet:
    """A router, a generation worker on a host of its own, and a split worker of each role on two others."""

    def __init__(self, stack, model):
        self.model = model
        self._stack = stack
        self._seeds = iter(range(1000))
        self._start("generation", *OPTIONS, host="spare")
        urls = [f"--{role}-url={url}" for role, url in [*URLS.items(), ("generation", SPARE_URL)]]
        router = self._start("router", "--port=0", ALWAYS_REMOTE, "--worker-timeout=3", *urls)
        self.service = Service(router.wait_for(r"listening at (\S+)")[1])

    def _start(self, role, *options, host=None):
        return self._stack.enter_context(Forked(role, self.model, *options, host=host))

    def start_split(self, role, *layout, first=0):
        """The same command on both hosts but for --node-rank, and the same ports every time."""
        machines = ["--nnodes=2", "--master-addr=master.test", f"--master-port={20_000 + PORTS[role]}"]
        options = [*OPTIONS, f"--port={PORTS[role]}", *layout, *machines]
        halves = {}
        for number in (first, 1 - first):
            halves[number] = self._start(role, *options, f"--node-rank={number}", host=list(HOSTS)[number])
            halves[number].wait_for(f"waiting for machine {1 - number}" if number == first else "have met")
        halves[0].wait_for("ready at")
        eventually(lambda: self.is_ready(URLS[role]) and self.is_ready(SPARE_URL), "the router has the workers")
        return [halves[0], halves[1]]

    def is_ready(self, url):
        return any(worker["ready"] for worker in self.service.workers() if worker["url"] == url)

    def assert_all_answered(self, max_tokens, meanwhile=lambda: None):
        prompts = [random_prompt(40, next(self._seeds)) for _ in range(4)]
        with ThreadPoolExecutor(len(prompts)) as threads:
            answers = [threads.submit(self.service.answer, prompt, max_tokens) for prompt in prompts]
            meanwhile()
        for prompt, answer in zip(prompts, answers, strict=True):
            assert_right(self.model, prompt, answer.result())

    def total(self, metric):
        return sum(metrics(url)[metric] for url in (URLS["generation"], SPARE_URL))

    def assert_served_remotely(self):
        before = self.total(("remote_prefill_failures_total",)), metrics(URLS["context"])["prefill_tokens_total",]
        self.assert_all_answered(4)
        assert self.total(("remote_prefill_failures_total",)) == before[0]
        assert metrics(URLS["context"])["prefill_tokens_total",] > before[1]


def processes_of(halves):
    heads = [psutil.Process(half.pid) for half in halves]
    return heads + [child for head in heads for child in head.children()]


def assert_all_end(fleet, role, processes):
    eventually(lambda: all(map(has_ended, processes)), "the worker has ended on both hosts")
    eventually(lambda: not fleet.is_ready(URLS[role]), "it is missed")


def lose_a_context_half(fleet, halves, lost):
    processes = processes_of(halves)
    fleet.assert_served_remotely()
    # Frozen first, so that the prefills are sure to be unfinished.
    processes[lost].suspend()

    def kill():
        eventually(lambda: active_blocks(URLS["generation"]) + active_blocks(SPARE_URL), "a request waits for KV")
        halves[lost].kill()

    fleet.assert_all_answered(4, meanwhile=kill)
    assert_all_end(fleet, "context", processes)
    assert f"rank {lost} on machine {lost} has " in halves[1 - lost].output


def lose_streams(fleet, halves, fault):
    processes = processes_of(halves)
    fleet.assert_served_remotely()
    failovers = metrics(fleet.service.url)["failovers_total",]
    tokens = metrics(URLS["generation"])["generated_tokens_total",]

    def strike():
        eventually(lambda: metrics(URLS["generation"])["generated_tokens_total",] > tokens + 4, "it streams")
        fault()

    fleet.assert_all_answered(80, meanwhile=strike)
    assert metrics(fleet.service.url)["failovers_total",] > failovers
    assert_all_end(fleet, "generation", processes)


def serve_from_halves_that_meet_on_loopback(fleet):
    """Only machine 0 is given --host, and yet every rank's link must reach the other hosts."""
    options = [*TINY, "--backend=torch", f"--port={PORTS['context']}", "--tensor-parallel-size=2", "--nnodes=2"]
    with (
        Forked("context", fleet.model, *options, "--host=0.0.0.0", host="left"),
        Forked("context", fleet.model, *options, "--node-rank=1", "--headless", host="left"),
    ):
        eventually(lambda: fleet.is_ready(URLS["context"]), "the router has the worker")
        fleet.assert_served_remotely()
    eventually(lambda: not fleet.is_ready(URLS["context"]), "it is missed")


def main(model, hosts_file):
    make_network(hosts_file, HOSTS)
    hosts_file.write_text(f"{HOSTS['left']} master.test\n")
    # No variable names an interface. Without UCX_TLS, UCX would find that the hosts share their memory.
    del os.environ["UCX_NET_DEVICES"]
    os.environ |= {"UCX_TLS": "tcp", "TRANSOM_CLUSTER_TOKEN": "secret"}
    with ExitStack() as stack:
        fleet = Fleet(stack, model)
        generation = fleet.start_split("generation", "--tensor-parallel-size=2")
        assert httpx.get(f"http://{HOSTS['right']}:{PORTS['generation']}/health").status_code == 200
        serve_from_halves_that_meet_on_loopback(fleet)
        for lost in (0, 1):
            lose_a_context_half(fleet, fleet.start_split("context", "--pipeline-parallel-size=2", first=lost), lost)

        fleet.start_split("context", "--tensor-parallel-size=2")
        lose_streams(fleet, generation, generation[1].kill)
        assert "rank 1 on machine 1 has ended" in generation[0].output

        generation = fleet.start_split("generation", "--data-parallel-size=2", "--tensor-parallel-size=2", first=1)
        lose_streams(fleet, generation, generation[0].kill)
        assert "rank 0 on machine 0 has ended" in generation[1].output

        generation = fleet.start_split("generation", "--tensor-parallel-size=2")
        lose_streams(fleet, generation, lambda: ip("link set to-right down"))
        assert "rank 1 on machine 1 has been silent" in generation[0].output
        assert "rank 0 on machine 0 has been silent" in generation[1].output
