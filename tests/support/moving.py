"""A router with two generation workers, for moving streams from the first to the second."""

import json
import os
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from support.fleet import wait_until_whole
from support.reference import Answer
from support.servers import TINY, Forked, Service, metrics

SLOW_STEP_SECONDS = 0.05


class Stream:
    """A completion that a thread reads as it comes. It has been placed on a worker when this returns."""

    def __init__(self, service, prompt, max_tokens, **fields):
        usual = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True, "stream": True}
        self.body = usual | {"prompt": prompt, "max_tokens": max_tokens} | fields
        self.tokens, self.logprobs, self.times = [], [], []
        self._last_event = None
        self._is_wanted = True
        request = service.http.build_request("POST", "/v1/completions", json=self.body)
        self._response = service.http.send(request, stream=True)
        assert self._response.is_success, self._response.read()
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def _read(self):
        for line in self._response.iter_lines():
            if line.startswith("data: "):
                self._on_event(line.removeprefix("data: "))
            if not self._is_wanted:
                break
        self._response.close()

    def _on_event(self, data):
        if data == "[DONE]":
            return
        self._last_event = json.loads(data)
        for choice in self._last_event.get("choices", ()):
            self.tokens += choice["token_ids"]
            self.logprobs += choice["logprobs"]["token_logprobs"]
            self.times.append(time.perf_counter())

    def hang_up(self):
        self._is_wanted = False
        self._thread.join()

    def answer(self):
        self._thread.join()
        assert "error" not in self._last_event and self._last_event["choices"][0]["finish_reason"], self._last_event
        return Answer(self.tokens, self.logprobs)


def _add_faults(brake, last_message):
    """In a worker: slow each step while the file `brake` exists, and die when about to send a `last_message`."""
    from transom.proto import migration, transfer
    from transom.services.engine.execution.model_runner import ModelRunner

    launch_sampling = ModelRunner.launch_sampling

    def launch_slowly(runner, forward):
        if brake.exists():
            time.sleep(SLOW_STEP_SECONDS)
        return launch_sampling(runner, forward)

    ModelRunner.launch_sampling = launch_slowly
    if last_message:
        (vars(migration) | vars(transfer))[last_message].__init__ = lambda *_, **__: os._exit(9)


@contextmanager
def two_workers(model, source=(), target=(), both=(), router=(), last_messages=(None, None)):
    """Yield a Service with a `source` and a `target`, which take new streams in turn. The arguments are their options.

    Their steps are slow until `hurry()`, so that a stream is sure to outlast whatever a test does.
    """
    with ExitStack() as stack:
        brake = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "brake"
        command = ["generation", model, "--port=0", *TINY, "--kv-cache-size=16MiB", *both]
        workers = [
            stack.enter_context(Forked(*command, *own, prepare=partial(_add_faults, brake, last)))
            for own, last in zip((source, target), last_messages, strict=True)
        ]
        for worker in workers:
            worker.url = worker.wait_for(r"ready at (http://[0-9.:]+)")[1]
        urls = [f"--generation-url={worker.url}" for worker in workers]
        process = stack.enter_context(Forked("router", model, "--port=0", "--routing=round-robin", *urls, *router))
        service = Service(process.wait_for(r"listening at (\S+)")[1])
        wait_until_whole(service)
        brake.touch()
        service.source, service.target = workers
        service.hurry = brake.unlink
        yield service
        assert not any("Traceback" in each.output for each in (*workers, process))


def moves(service, outcome):
    """The router's count of moves with that outcome, by cause."""
    counts = metrics(service.url).items()
    return {key[1]: count for key, count in counts if key[0] == "stream_moves_total" and key[2] == outcome and count}
