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
    """Run a command to its end, and return its CompletedProcess."""
    command = [*TRANSOM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Logged:
    """A process whose output goes to a file. When its `with` block ends, it is killed and its output is printed."""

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
        """Return the pattern's match in the output once there is one. It fails if the process ends first."""

        def found():
            has_ended = self.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not has_ended, self.output
            return match

        return eventually(found, f"the output has {pattern!r}")


class Process(Logged, subprocess.Popen):
    """`transom ARGUMENTS`, or another `command`, in a new interpreter."""

    def __init__(self, *arguments, command=TRANSOM, **settings):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        super().__init__([*command, *map(str, arguments)], stdout=self._log, stderr=self._log, **settings)


class Forked(Logged):
    """Like Process, but quicker to start, since it is forked with the libraries already imported."""

    def __init__(self, *arguments, host=None, prepare=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._process = fork(list(map(str, arguments)), self._log.name, host, prepare)
        self.pid = self._process.pid

    def kill(self):
        self._process.kill()

    def terminate(self):
        self._process.terminate()

    def send_signal(self, number):
        os.kill(self.pid, number)

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join(PATIENCE_SECONDS)
        return self.poll()


def metrics(url):
    """Scrape a server's /metrics, into keys such as ("requests_total", "completions", "200").

    A key is the name without its prefix, and then the labels' values in the order of the labels' names.
    """
    values = {}
    for family in text_string_to_metric_families(httpx.get(f"{url}/metrics").text):
        for sample in family.samples:
            name = sample.name.removeprefix("transom_")
            label_values = [value for _, value in sorted(sample.labels.items())]
            values[name, *label_values] = sample.value
    return values


def active_blocks(url):
    return sum(value for key, value in metrics(url).items() if key[:2] == ("kv_blocks", "active"))


class Service:
    """A client of a router: `client` is the OpenAI SDK, and `http` is for all else."""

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
        """Ask for a completion, which by default is greedy, has all `max_tokens`, and includes its token ids."""
        extra = {"ignore_eos": True, "return_token_ids": True}
        fields = {"temperature": 0, "extra_body": extra} | fields
        return self.client.completions.create(model=self.model, prompt=prompt, max_tokens=max_tokens, **fields)

    def answer(self, prompt, max_tokens=4, **fields):
        choice = self.complete(prompt, max_tokens, logprobs=0, **fields).choices[0]
        assert len(choice.token_ids) == max_tokens
        return Answer(choice.token_ids, choice.logprobs.token_logprobs)

    def blocks_moved(self):
        """Count the blocks transferred so far, by window, once both workers agree on the counts."""

        def count(role):
            values = metrics(self.worker_url(role))
            return {key[1]: value for key, value in values.items() if key[0] == "kv_transfer_blocks_total"}

        eventually(lambda: count("context") == count("generation"), "both workers count the same blocks")
        return count("generation")

    def failures(self):
        """Count the remote prefills that have failed so far."""
        return metrics(self.worker_url("generation"))["remote_prefill_failures_total",]

    def assert_clean(self):
        """Check that no worker has leaked a block."""
        urls = [worker["url"] for worker in self.workers() if worker["ready"]]
        eventually(lambda: not any(map(active_blocks, urls)), "no block is active")


@contextmanager
def served(model, *options, access=(), **settings):
    """Run `transom serve`, and yield a Service that also has its `process`, and its `children` by role.

    `access` is Service's API key and `verify`, and `settings` go to Popen.
    """
    with Process("serve", model, "--port=0", ALWAYS_REMOTE, *options, **settings) as process:
        url = process.wait_for(r"Transom serves .* at (\S+)/v1")[1]
        started = re.findall(r"started the (\w+) process \((\d+)\)", process.output)
        service = Service(url, *access)
        service.process = process
        service.children = {role: psutil.Process(int(pid)) for role, pid in started}
        yield service
        assert "Traceback" not in process.output


@contextmanager
def started_apart(model, *worker_options, router_options=(), role_options=None):
    """Start a router and then a worker of each role, each by its own command. `role_options` are for one role.

    The Service also has the `processes` by role, and `restart(role, *options)`, which starts a new worker on the port.
    """
    ports = {role: free_port() for role in ("context", "generation")}
    url_flags = [f"--{role}-url=http://127.0.0.1:{port}" for role, port in ports.items()]
    processes = {}
    with ExitStack() as stack:

        def start(role, *options):
            processes[role] = stack.enter_context(Forked(role, model, *options))
            return processes[role]

        def start_worker(role, *options):
            return start(role, f"--port={ports[role]}", *worker_options, *options)

        router = start("router", "--port=0", ALWAYS_REMOTE, *url_flags, *router_options)
        workers = [start_worker(role, *(role_options or {}).get(role, ())) for role in ports]
        for process in workers:
            process.wait_for("ready at")
        url = router.wait_for(r"listening at (\S+)")[1]
        service = Service(url)
        eventually(lambda: all(worker["ready"] for worker in service.workers()), "both workers are ready")
        service.processes = processes
        service.restart = start_worker
        yield service
        assert not any("Traceback" in process.output for process in processes.values())
