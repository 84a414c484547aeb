"""SIGTERM drains, whichever processes get it and in whatever order, and it leaves none behind."""

import os
import signal
import socket
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest

import support
from support.hooks.sitecustomize import SLOW
from support.servers import TINY, Forked, Process, has_ended, served
from support.waiting import PATIENCE_SECONDS, eventually

TOKENS = 200


@contextmanager
def slow_service(tiny, *options):
    environment = os.environ | {"PYTHONPATH": str(Path(support.__file__).with_name("hooks"))}
    with served(tiny("gemma3"), *TINY, *options, env=environment, start_new_session=True) as service:
        service.everyone = psutil.Process(service.process.pid).children(recursive=True)
        yield service


def is_closed(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) != 0


def to_the_group(service):
    os.killpg(service.process.pid, signal.SIGTERM)


def to_serve_first(service):
    service.process.terminate()
    service.process.wait_for("router +draining")
    for process in service.everyone:
        process.terminate()


def to_serve_last(service):
    for process in reversed(service.everyone):
        process.terminate()
    service.process.wait_for("router +draining")
    service.process.terminate()


@pytest.mark.parametrize(
    ("send", "options"),
    [
        (to_the_group, ["--context=0"]),
        pytest.param(to_serve_first, ["--api-server-count=2"], marks=pytest.mark.wide),
        pytest.param(to_serve_last, ["--context=0", "--tensor-parallel-size=2"], marks=pytest.mark.wide),
    ],
)
def test_streams_finish_and_workers_stay_up_until_the_router_has_drained(tiny, send, options):
    # The stream also outlasts the read timeout, which must cut neither it nor the channel that carries it.
    with slow_service(tiny, "--request-read-timeout=2", *options) as service:
        workers = [worker["url"] for worker in service.workers()]
        stream = service.complete([SLOW], TOKENS, stream=True)
        send(service)
        eventually(lambda: is_closed(service.url), "the router takes no more connections")
        assert all(httpx.get(f"{url}/health").is_success for url in workers)
        assert len(list(stream)) == TOKENS
        assert service.process.wait(PATIENCE_SECONDS) == 0
        eventually(lambda: all(map(has_ended, service.everyone)), "no process is left")
        assert "a request moves on" not in service.process.output


@pytest.mark.wide
def test_a_second_sigterm_stops_a_worker_or_the_service_at_once(tiny):
    with slow_service(tiny, "--context=0") as service:
        stream = service.complete([[SLOW, number] for number in range(256)], 250, stream=True)
        worker = service.children["generation"]
        worker.terminate()
        service.process.wait_for("generation +draining")
        worker.terminate()
        service.process.wait_for(rf"\({worker.pid}\) was killed by signal 15; restarting")

        service.process.terminate()
        service.process.wait_for("router +draining")
        service.process.terminate()
        assert service.process.wait(PATIENCE_SECONDS) == 0
        with pytest.raises((httpx.TransportError, openai.APIConnectionError)):
            list(stream)


@pytest.mark.wide
@pytest.mark.parametrize("moment", ["started the router", "started the generation"])
def test_serve_ends_cleanly_while_it_starts(tiny, moment):
    with Process("serve", tiny("llama"), "--port=0", *TINY, start_new_session=True) as process:
        process.wait_for(moment)
        children = psutil.Process(process.pid).children()
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(PATIENCE_SECONDS) == 0
        assert all(map(has_ended, children))
        assert "Traceback" not in process.output and "Error" not in process.output


@pytest.mark.wide
def test_a_worker_ends_cleanly_while_it_waits_for_a_frozen_rank_to_load(tiny):
    with Forked("generation", tiny("gemma3"), "--port=0", *TINY, "--tensor-parallel-size=2") as worker:
        worker.wait_for("loading")
        [rank] = psutil.Process(worker.pid).children()
        rank.suspend()
        worker.terminate()
        assert worker.wait() == 0
        eventually(lambda: has_ended(rank), "the rank has ended")
