"""A real router with several API servers, in front of workers whose answers wait until the test lets them go."""

import json
import os
import re
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.checkpoints import random_prompt
from support.fleet import frozen
from support.servers import Process, has_ended, metrics
from support.waiting import PATIENCE_SECONDS, eventually
from transom.proto.codec import decode, encode
from transom.proto.generate import GenerateRequest, Token, frame
from transom.proto.identity import model_scope
from transom.proto.workers import WorkerInfo, WorkerStatus
from transom.services.kvcache.keys import prompt_keys
from transom.services.models.config import read_spec
from transom.services.router.api_servers import coordinator

API_SERVERS = 3
MAX_QUEUED = 12
TOKENS_PER_BLOCK = 4


class Handler(BaseHTTPRequestHandler):
    """Plays a generation worker that caches each prompt, and answers with three tokens once `may_answer` is set."""

    def do_GET(self):
        worker = self.server
        keys = list(worker.cached_keys)
        if self.path == "/info":
            status = WorkerStatus(run="one", next_event=len(keys))
            self._answer(encode(worker.info.model_copy(update={"status": status})))
        else:
            events = [{"kind": "stored", "window": "full", "key": key.hex()} for key in keys]
            self._answer(json.dumps({"run": "one", "next": len(keys), "snapshot": True, "events": events}).encode())
            worker.reported_keys = keys

    def do_POST(self):
        worker = self.server
        request = decode(self.rfile.read(int(self.headers["Content-Length"])), GenerateRequest)
        worker.requests.append(request)
        worker.may_answer.wait(PATIENCE_SECONDS)
        prompt = request.prompt_so_far()
        keys = prompt_keys(prompt, model_scope(worker.info.model), TOKENS_PER_BLOCK)
        worker.cached_keys += map(keys.prefix_key, range(TOKENS_PER_BLOCK, len(prompt.tokens), TOKENS_PER_BLOCK))
        tokens = [Token(id=7, logprob=0.0, finish=finish) for finish in (None, None, "length")]
        self._answer(b"".join(map(frame, tokens)))

    def _answer(self, body):
        with suppress(ConnectionError):
            self.send_response_only(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)


class Worker(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, model, may_answer):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.info = WorkerInfo(
            role="generation",
            address=b"",
            max_model_len=999,
            transfer_all_blocks=False,
            model=read_spec(model).identity(),
            transport={},
            tokens_per_block=TOKENS_PER_BLOCK,
        )
        self.may_answer = may_answer
        self.requests = []
        self.cached_keys = []
        self.reported_keys = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class Client:
    """One connection, which stays with the API server that it was handed to."""

    def __init__(self, url):
        self._connection = HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE_SECONDS)
        self.get("/live")
        self.port = self._connection.sock.getsockname()[1]

    def close(self):
        self._connection.close()

    def get(self, path):
        self._connection.request("GET", path)
        return self._read()

    def complete(self, prompt):
        self._connection.request("POST", "/v1/completions", json.dumps({"prompt": prompt, "max_tokens": 3}))
        return self._read()[0]

    def workers(self):
        return json.loads(self.get("/cluster_info")[1])["workers"]

    def _read(self):
        response = self._connection.getresponse()
        return response.status, response.read().decode()


class Router:
    def __init__(self, process, workers, may_answer):
        self.process = process
        self.workers = workers
        self.may_answer = may_answer
        self.url = process.wait_for(r"listening at (\S+)")[1]
        process.wait_for(rf"(?s)(started the api-server.*){{{API_SERVERS}}}")
        pids = re.findall(r"started the api-server process \((\d+)\)", process.output)
        self.api_servers = [psutil.Process(int(pid)) for pid in pids]

    def client_ports(self):
        """For each API server, the ports of the clients that it is connected to."""
        port = urlsplit(self.url).port
        return [
            {each.raddr.port for each in server.net_connections() if each.laddr.port == port and each.raddr}
            for server in self.api_servers
        ]

    @contextmanager
    def clients(self, count=API_SERVERS):
        """Yield clients that are spread evenly over the API servers."""
        eventually(lambda: not any(self.client_ports()), "earlier connections are closed")
        with ExitStack() as stack:
            clients = [stack.enter_context(closing(Client(self.url))) for _ in range(count)]
            assert list(map(len, self.client_ports())) == [count // API_SERVERS] * API_SERVERS
            yield clients

    @contextmanager
    def burst(self, clients, prompts):
        """Send a request on each client at once, and yield their futures. No worker answers during the block."""
        for worker in self.workers:
            worker.requests.clear()
        self.may_answer.clear()
        with ThreadPoolExecutor(len(clients)) as threads:
            try:
                futures = [threads.submit(Client.complete, *pair) for pair in zip(clients, prompts, strict=True)]

                def have_all_arrived():
                    return sum(self.request_counts()) + sum(each.done() for each in futures) == len(futures)

                eventually(have_all_arrived, "each request is refused or at a worker")
                yield futures
            finally:
                self.may_answer.set()

    def request_counts(self):
        return [len(worker.requests) for worker in self.workers]


@contextmanager
def started(model, *options):
    may_answer = threading.Event()
    may_answer.set()
    workers = [Worker(model, may_answer) for _ in range(2)]
    flags = [f"--generation-url={worker.url}" for worker in workers]
    flags += [f"--api-server-count={API_SERVERS}", f"--max-queued-requests={MAX_QUEUED}", "--worker-timeout=200"]
    with Process("router", model, "--port=0", *flags, *options, start_new_session=True) as process:
        router = Router(process, workers, may_answer)
        with router.clients() as clients:
            eventually(lambda: all(client.get("/health")[0] == 200 for client in clients), "all are healthy")
        yield router
        assert "Traceback" not in process.output
    for worker in workers:
        worker.stop()


@pytest.fixture(scope="module")
def router(tiny):
    with started(tiny("llama")) as running:
        yield running


def test_a_new_connection_goes_to_the_api_server_with_the_fewest(router):
    with router.clients(9) as clients:
        ports_of_first = router.client_ports()[0]
        for client in clients:
            if client.port in ports_of_first:
                client.close()
        eventually(lambda: not router.client_ports()[0], "the first has none")
        with ExitStack() as stack:
            for _ in range(2):
                stack.enter_context(closing(Client(router.url)))
            assert list(map(len, router.client_ports())) == [2, 3, 3]


def test_each_api_server_reports_the_metrics_of_all(router):
    before = metrics(router.url)
    with router.clients() as clients:
        assert [client.complete([1, 2]) for client in clients] == [200] * API_SERVERS
        counted = ("requests_total", "completions", "200")
        eventually(lambda: metrics(router.url)[counted] == before[counted] + API_SERVERS, "all are counted")
        pages = [client.get("/metrics")[1] for client in clients]
    for page in pages:
        samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
        series = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
        assert len(series) == len(samples)
        assert series["transom_completion_tokens_total",] == before["completion_tokens_total",] + 3 * API_SERVERS
        assert series["transom_inter_token_seconds_count",] == before["inter_token_seconds_count",] + 2 * API_SERVERS
        assert series["transom_workers_ready", "generation"] == 2
        started_at = psutil.Process(router.process.pid).create_time()
        assert series["process_start_time_seconds",] == pytest.approx(started_at, abs=2)
        assert series["transom_failovers_created",] == pytest.approx(started_at, abs=PATIENCE_SECONDS)
        assert series["process_open_fds",] > sum(server.num_fds() for server in router.api_servers)


def test_the_queues_limit_holds_across_them_and_a_burst_is_shared_out(router):
    prompts = [random_prompt(40, seed) for seed in range(30)]
    with router.clients(30) as clients:
        with router.burst(clients, prompts) as futures:
            assert router.request_counts() == [MAX_QUEUED // 2] * 2
            assert metrics(router.url)["requests_queued",] == MAX_QUEUED
            refused = next(client for client, future in zip(clients, futures, strict=True) if future.done())
            assert [worker["requests"] for worker in refused.workers()] == [MAX_QUEUED // 2] * 2
        assert Counter(future.result() for future in futures) == {200: MAX_QUEUED, 429: 30 - MAX_QUEUED}
        eventually(lambda: not any(worker["requests"] for worker in refused.workers()), "no load is left")
    assert metrics(router.url)["requests_queued",] == 0


def test_what_one_has_put_in_a_cache_all_find_there(router):
    prompt = random_prompt(100, "shared")
    with router.clients() as clients:
        with router.burst(clients[:1], [prompt]):
            [holder] = [worker for worker in router.workers if worker.requests]
        eventually(lambda: holder.reported_keys == holder.cached_keys, "the router has asked for the keys")
        for client in clients:
            # An answer from the coordinator comes after all that it has published before.
            client.get("/metrics")
            assert client.complete(prompt) == client.complete(prompt) == 200
    assert len(holder.requests) == sum(router.request_counts()) == 1 + 2 * API_SERVERS


@pytest.mark.wide
def test_a_frozen_api_server_stalls_only_its_own_clients(router):
    counted = ("requests_total", "completions", "200")
    with router.clients() as clients:
        before = metrics(router.url)[counted]
        ports_of_first = router.client_ports()[0]
        others = [client for client in clients if client.port not in ports_of_first]
        with frozen(router.api_servers[0]):
            assert [client.complete([1, 2]) for client in others] == [200, 200]
            page = others[0].get("/metrics")[1]

            def new_connections_are_served():
                with suppress(httpx.TimeoutException), ExitStack() as stack:
                    pools = [stack.enter_context(httpx.Client(timeout=2)) for _ in range(2 * API_SERVERS)]
                    return all(pool.get(f"{router.url}/live").is_success for pool in pools)

            eventually(new_connections_are_served, "the frozen one gets no more connections")

        def the_thawed_one_gets_a_connection():
            with ExitStack() as stack:
                ports = {stack.enter_context(closing(Client(router.url))).port for _ in range(API_SERVERS)}
                return ports & router.client_ports()[0]

        eventually(the_thawed_one_gets_a_connection, "the thawed one gets connections again")
    assert f'transom_requests_total{{route="completions",status="200"}} {before + 2}' in page


def test_an_api_server_is_killed_only_once_it_has_missed_many_polls_in_a_row():
    child = coordinator._Child(mock.Mock(pid=1), None, None, None, heartbeats=SimpleNamespace(total=0))
    for heartbeat in (1, 2):
        child.heartbeats.total = heartbeat
        for _ in range(coordinator.FROZEN_POLLS):
            child.check_pulse()
    child.process.kill.assert_not_called()
    child.check_pulse()
    child.process.kill.assert_called_once()


def test_sigterm_to_all_of_them_drains_all_of_them(router):
    with router.clients(6) as clients:
        with router.burst(clients[:3], [[1, 2]] * 3) as futures:
            os.killpg(router.process.pid, signal.SIGTERM)
            eventually(lambda: is_closed(router.url), "the port is closed")
            assert router.process.poll() is None
        assert [future.result() for future in futures] == [200] * 3
        assert router.process.wait(PATIENCE_SECONDS) == 0
    assert all(map(has_ended, router.api_servers))


def is_closed(url):
    try:
        Client(url).close()
    except ConnectionError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def test_they_take_turns_together_and_the_death_of_one_ends_the_router_gently(tiny):
    with started(tiny("llama"), "--routing=round-robin") as router, router.clients() as clients:
        for turn in range(1, 4):
            assert clients[turn - 1].complete([1]) == clients[turn % 3].complete([1]) == 200
            assert router.request_counts() == [turn, turn]

        victim = router.api_servers[0]
        is_victims = [client.port in router.client_ports()[0] for client in clients]
        with router.burst(clients, [[1, 2]] * 3) as futures:
            victim.kill()
            eventually(lambda: is_closed(router.url), "the port is closed")
        assert [future.exception() is not None for future in futures] == is_victims
        assert router.process.wait(PATIENCE_SECONDS) == 1
        assert f"Error: the api-server process ({victim.pid}) was killed by signal 9" in router.process.output
        assert all(map(has_ended, router.api_servers))


@pytest.mark.wide
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_all_see_a_worker_go_and_none_outlives_the_coordinator(tiny, number):
    with started(tiny("llama")) as router, router.clients() as clients:
        router.workers[0].stop()
        assert clients[0].complete([1]) == 200
        eventually(lambda: all(not client.workers()[0]["ready"] for client in clients), "all miss the worker")
        assert clients[0].workers() == clients[1].workers() == clients[2].workers()
        router.process.send_signal(number)
        eventually(lambda: all(map(has_ended, router.api_servers)), "the API servers have ended")
