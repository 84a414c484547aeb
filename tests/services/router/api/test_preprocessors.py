"""The processes that preprocess costly bodies."""

import json
import socket
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

import psutil
import pytest

from support.checkpoints import byte_tokenizer
from support.servers import Forked, Service, free_port, has_ended, served
from support.waiting import eventually
from transom.services.router.api.limits import PREPROCESSING_SECONDS
from transom.services.router.api.preprocessors.pool import QUICK_LANE_BYTES

TEMPLATE = """
{%- if cost == "time" %}{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}{% endif %}
{%- if cost == "memory" %}{% for i in range(99999) %}{% for j in range(99999) %}{{ "a" * (1000 + i) }}{% endfor %}
{%- endfor %}{% endif %}
{%- for message in messages %}{{ message.content }}{% endfor %}"""
LONG_CHAT = [{"role": "user", "content": "a"}] * 100


@contextmanager
def lone_router(model, template):
    """`/tokenize` needs no worker."""
    flags = [f"--generation-url=http://127.0.0.1:{free_port()}", f"--chat-template={template}"]
    with Forked("router", model, "--port=0", *flags) as process:
        service = Service(process.wait_for(r"listening at (\S+)")[1])
        service.process = psutil.Process(process.pid)
        yield service
        assert "Traceback" not in process.output


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    file = tmp_path_factory.mktemp("template") / "costly.jinja"
    file.write_text(TEMPLATE)
    return file


@pytest.fixture(scope="module")
def router(tiny, template):
    with lone_router(tiny("gemma3"), template) as service:
        yield service


def preprocessors(router):
    [fork_server] = router.process.children()
    return [process for process in fork_server.children() if not has_ended(process)]


def slow_lane(router):
    def is_niced(process):
        try:
            return process.nice() > router.process.nice()
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_niced, preprocessors(router)))


def endless_request(router, padding=0):
    """Send a chat whose template never ends, and return the open connection."""
    fields = {"messages": LONG_CHAT, "chat_template_kwargs": {"cost": "time"}}
    body = json.dumps(fields).encode() + b" " * padding
    address = urlsplit(router.url)
    connection = socket.create_connection((address.hostname, address.port))
    connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
    return connection


def count_tokens(router):
    return router.post("/tokenize", messages=LONG_CHAT).json()["count"]


@pytest.mark.parametrize("padding", [0, 100_000, QUICK_LANE_BYTES], ids=["thread", "quick lane", "slow lane"])
def test_an_answer_or_a_refusal_is_the_same_from_each_lane(service, padding):
    def post(path, **fields):
        return service.http.post(path, content=json.dumps(fields).encode() + b" " * padding)

    assert post("/tokenize", prompt="héllo").json()["tokens"] == byte_tokenizer().encode("héllo")
    reply = post("/v1/completions", prompt="Hi", max_tokens=4, temperature=0, ignore_eos=True, return_token_ids=True)
    assert reply.json()["choices"][0]["token_ids"] == service.answer("Hi").tokens
    refusal = post("/v1/completions", prompt="Hi", model="other")
    assert refusal.status_code == 404
    assert refusal.json() == service.post("/v1/completions", prompt="Hi", model="other").json()


def test_costly_chats_keep_no_other_waiting_and_end_with_their_clients(router):
    with ExitStack() as clients:
        for padding in (0, *[QUICK_LANE_BYTES] * 5):
            clients.enter_context(endless_request(router, padding))
            if not padding:
                eventually(lambda: slow_lane(router), "the small body has moved to the slow lane")
        eventually(lambda: len(slow_lane(router)) == 2, "the slow lane is full")
        busy = slow_lane(router)
        assert count_tokens(router) == len(LONG_CHAT)
        assert not any(map(has_ended, busy))
    seconds_used = {}

    def have_ended():
        for process in slow_lane(router):
            with suppress(psutil.NoSuchProcess):
                seconds_used[process] = process.cpu_times().user
        return not slow_lane(router)

    eventually(have_ended, "the work has ended")
    assert router.post("/tokenize", prompt="a" * QUICK_LANE_BYTES).is_success
    assert max(seconds_used.values(), default=0) < PREPROCESSING_SECONDS / 2


@pytest.mark.parametrize(
    ("cost", "limit"), [("memory", "208 MiB of memory"), pytest.param("time", "10 s of", marks=pytest.mark.wide)]
)
def test_a_template_that_runs_away_is_stopped(router, cost, limit):
    response = router.post("/tokenize", messages=LONG_CHAT, chat_template_kwargs={"cost": cost})
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "limit_exceeded")
    assert limit in error["message"]


@pytest.mark.wide
def test_a_text_of_a_million_tokens_is_within_the_budget(scripted):
    assert scripted.post("/tokenize", prompt="1 " * 520_000, return_token_strs=True).json()["count"] == 1_040_000


@pytest.mark.wide
def test_the_longest_text_that_is_tokenized_at_once_is_within_the_budget(scripted):
    assert scripted.post("/tokenize", prompt="1 " * (224 << 10)).json()["count"] == 448 << 10


def test_the_death_of_a_process_costs_only_its_own_request(router):
    assert count_tokens(router) == len(LONG_CHAT)
    eventually(lambda: not slow_lane(router), "the processes of earlier requests have ended")
    with endless_request(router, QUICK_LANE_BYTES) as connection:
        eventually(lambda: slow_lane(router), "the request runs")
        victims = router.process.children(recursive=True)
        for process in victims:
            process.kill()
        assert connection.recv(12) == b"HTTP/1.1 500"
    eventually(lambda: all(map(has_ended, victims)), "they have ended")
    assert count_tokens(router) == len(LONG_CHAT)


@pytest.mark.wide
def test_the_processes_end_with_a_router_that_is_killed(tiny, template):
    with lone_router(tiny("gemma3"), template) as router, endless_request(router, QUICK_LANE_BYTES):
        count_tokens(router)
        eventually(lambda: slow_lane(router), "the request runs")
        descendants = router.process.children(recursive=True)
        router.process.kill()
        eventually(lambda: all(map(has_ended, descendants)), "they have ended")


@pytest.mark.wide
def test_streams_do_not_keep_their_bodies(long_model):
    body = {"prompt": "Hi", "max_tokens": 60_000, "ignore_eos": True, "stream": True, "user": "a" * (15 << 20)}
    options = ["--context=0", "--dtype=float32", "--kv-cache-size=64MiB", "--threads=1"]
    with served(long_model, *options) as service, ExitStack() as streams:
        router = service.children["router"]
        before = router.memory_info().rss
        for _ in range(12):
            assert streams.enter_context(service.http.stream("POST", "/v1/completions", json=body)).is_success
        assert router.memory_info().rss - before < 100 << 20


@pytest.mark.wide
def test_the_limit_on_memory_holds_while_the_tokenizer_runs(router):
    assert router.post("/tokenize", prompt="a " * 520_000).json()["count"] >= 1_040_000
    assert router.post("/tokenize", prompt='\0"auto0' * 70_000).json()["count"] >= 490_000
    # No word ends in it, so this is tokenized at once.
    refusal = router.post("/tokenize", prompt=" " * 530_000 + "a1" * 255_000)
    assert refusal.status_code == 400
    assert "MiB of memory" in refusal.json()["error"]["message"]
