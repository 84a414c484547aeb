"""Real `transom` processes, and clients for them."""

import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from support.preloaded import fork
from support.reference import Answer
from support.waiting import PATIENCE_SECONDS, eventually

TRANSOM = [sys.executable, "-m", "transom"]
TINY = ["--dtype=float32", "--tokens-per-block=4", "--kv-cache-size=1MiB", "--threads=1"]
ALWAYS_REMOTE = "--max-local-prefill-length=0"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_transom(*arguments):
    return subprocess.run([*TRANSOM, *map(str, arguments)], capture_output=True, text=True, timeout=PATIENCE_SECONDS)


class Logged:
    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()
        print(self.output)
        self._log.close()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait_for(self, pattern):
        def found():
            has_ended = self.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not has_ended, self.output
            return match

        return eventually(found, f"the output has {pattern!r}")


class Process(Logged, subprocess.Popen):
    def __init__(self, *arguments, command=TRANSOM, **settings):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        super().__init__([*command, *map(str, arguments)], stdout=self._log, stderr=self._log, **settings)


class Forked(Logged):
    """As Process, but quicker to start."""

    def __init__(self, *arguments):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._process = fork(list(map(str, arguments)), self._log.name)
        self.pid, self.kill = self._process.pid, self._process.kill

    def send_signal(self, number):
        os.kill(self.pid, number)

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join(PATIENCE_SECONDS)
        return self.poll()


def metrics(url):
    """Keyed by the name and then the label values, in the order of the labels' names."""
    return {
        (sample.name.removeprefix("transom_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
        for sample in family.samples
    }


def active_blocks(url):
    return sum(value for key, value in metrics(url).items() if key[:2] == ("kv_blocks", "active"))


class Service:
    def __init__(self, url, api_key="none", verify=True):
        self.url = url
        self.http = httpx.Client(base_url=url, verify=verify, timeout=PATIENCE_SECONDS)
        self.http.headers["Authorization"] = f"Bearer {api_key}"
        self.client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=api_key,
            http_client=openai.DefaultHttpxClient(verify=verify),
            max_retries=0,
            timeout=PATIENCE_SECONDS,
        )
        self.model = self.client.models.list().data[0].id

    def workers(self):
        return self.http.get("/cluster_info").json()["workers"]

    def worker_url(self, role):
        return next(worker["url"] for worker in self.workers() if worker["role"] == role)

    def post(self, path, **body):
        return self.http.post(f"{self.url}{path}", json=body)

    def complete(self, prompt, max_tokens=4, **fields):
        extra = {"ignore_eos": True, "return_token_ids": True}
        fields = {"temperature": 0, "extra_body": extra} | fields
        return self.client.completions.create(model=self.model, prompt=prompt, max_tokens=max_tokens, **fields)

    def answer(self, prompt, max_tokens=4, **fields):
        choice = self.complete(prompt, max_tokens, logprobs=0, **fields).choices[0]
        assert len(choice.token_ids) == max_tokens
        return Answer(choice.token_ids, choice.logprobs.token_logprobs)

    def blocks_moved(self):
        """By window, once both workers agree on it."""

        def count(role):
            values = metrics(self.worker_url(role))
            return {key[1]: value for key, value in values.items() if key[0] == "kv_transfer_blocks_total"}

        eventually(lambda: count("context") == count("generation"), "both workers count the same blocks")
        return count("generation")

    def failures(self):
        return metrics(self.worker_url("generation"))["remote_prefill_failures_total",]

    def assert_clean(self):
        urls = [worker["url"] for worker in self.workers() if worker["ready"]]
        eventually(lambda: not any(map(active_blocks, urls)), "no block is active")


@contextmanager
def served(model, *options, access=(), **settings):
    """`transom serve`. The service has its `process`, and its `children` by role. `access` is for Service."""
    with Process("serve", model, "--port=0", ALWAYS_REMOTE, *options, **settings) as process:
        service = Service(process.wait_for(r"Transom serves .* at (\S+)/v1")[1], *access)
        started = re.findall(r"started the (\w+) process \((\d+)\)", process.output)
        service.process, service.children = process, {role: psutil.Process(int(pid)) for role, pid in started}
        yield service
        assert "Traceback" not in process.output


@contextmanager
def started_apart(model, *worker_options, router_options=()):
    """Each of the three by its own command, the router first. `restart(role)` starts a worker anew."""
    ports = {role: free_port() for role in ("context", "generation")}
    urls = [f"--{role}-url=http://127.0.0.1:{port}" for role, port in ports.items()]
    with ExitStack() as stack:
        processes = {
            "router": stack.enter_context(Forked("router", model, "--port=0", ALWAYS_REMOTE, *urls, *router_options))
        }

        def restart(role, *options):
            processes[role] = stack.enter_context(
                Forked(role, model, f"--port={ports[role]}", *worker_options, *options)
            )
            return processes[role]

        for process in [restart(role) for role in ports]:
            process.wait_for("ready at")
        url = processes["router"].wait_for(r"listening at (\S+)")[1]
        service = Service(url)
        eventually(lambda: all(worker["ready"] for worker in service.workers()), "both workers are ready")
        service.processes, service.restart = processes, restart
        yield service
        assert not any("Traceback" in process.output for process in processes.values())
