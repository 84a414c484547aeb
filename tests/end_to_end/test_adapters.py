"""Adapters that PEFT wrote, served by real fleets."""

import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from copy import copy

import httpx
import openai
import pytest

from support.adapters import assert_right_with, write_adapter
from support.checkpoints import random_prompt
from support.fleet import kill
from support.images import said
from support.reference import assert_right
from support.servers import ALWAYS_REMOTE, TINY, Forked, Service, free_port, metrics, run_transom, served
from support.vision_checkpoints import picture
from support.waiting import PATIENCE_SECONDS, eventually
from transom.proto.codec import decode, encode
from transom.proto.generate import Failure, GenerateRequest, Sampling

TOKEN, KEY = "cluster-secret", "client-key"
PROMPT = random_prompt(21)
HELLO = [{"role": "user", "content": "Hello"}]


def using(service, name):
    client = copy(service)
    client.model = name
    return client


def change(service, verb, name, path=None, secret=TOKEN, **fields):
    body = {"lora_name": name, "lora_path": path and str(path), **fields}
    headers = {"Authorization": f"Bearer {secret}"}
    return httpx.post(f"{service.url}/v1/{verb}_lora_adapter", json=body, headers=headers, timeout=PATIENCE_SECONDS)


def names(service):
    return [model.id for model in service.client.models.list()][1:]


def cluster(service):
    return service.http.get("/cluster_info").json()


def cached_tokens(service, prompt):
    return service.complete(prompt).usage.prompt_tokens_details.cached_tokens


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("gemma3")


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: write_adapter(model, folder / name, seed) for seed, name in enumerate("abc")}


@pytest.fixture(scope="module")
def service(model, adapters, tmp_path_factory):
    """It has more adapters than slots."""
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text("{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}")
    options = [f"--lora-modules={name}={path}" for name, path in adapters.items()]
    options += ["--max-loras=2", "--served-model-name=tiny", f"--chat-template={template}", "--api-server-count=2"]
    with served(model, *TINY, *options, f"--cluster-token={TOKEN}", f"--api-key={KEY}", access=[KEY]) as running:
        yield running


def test_adapters_answer_as_peft_does_across_the_link_alone_and_mixed(service, model, adapters):
    def check(name, prompt, answer):
        if name == "tiny":
            assert_right(model, prompt, answer)
        else:
            assert_right_with(model, adapters[name], prompt, answer)

    everyone = ["tiny", *adapters]
    moved = 0
    for name in everyone:
        check(name, PROMPT, using(service, name).answer(PROMPT))
        assert service.blocks_moved()["full"] == (moved := moved + 5), "each needs KV of its own"
    prompt = random_prompt(30, 1)
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda name: using(service, name).answer(prompt, 12), everyone * 2))
    for name, answer in zip(everyone * 2, answers, strict=True):
        check(name, prompt, answer)
    assert service.failures() == 0
    service.assert_clean()

    counted = metrics(service.worker_url("generation"))
    assert (counted["adapters_loaded",], counted["adapters_in_slots",]) == (3, 2)
    assert counted["adapter_page_ins_total",] >= 4
    assert metrics(service.url)["adapter_requests_total", "a"] >= 3


def test_every_api_takes_an_adapters_name_and_replies_with_it(service, adapters):
    listed = service.client.models.retrieve("a")
    assert (names(service), listed.root, listed.parent) == (["a", "b", "c"], str(adapters["a"]), "tiny")
    bodies = {
        # The third is so large that another process parses it.
        "/v1/completions": {"prompt": "Hello", "max_tokens": 8, "temperature": 0},
        "/v1/chat/completions": {"messages": HELLO, "max_tokens": 8, "temperature": 0},
        "/v1/responses": {"input": "Hello", "max_output_tokens": 16, "temperature": 0, "user": "x" * 70_000},
        "/v1/messages": {"messages": HELLO, "max_tokens": 8, "temperature": 0},
    }
    for path, body in bodies.items():
        before = metrics(service.url).get(("adapter_requests_total", "b"), 0)
        assert service.post(path, model="b", **body).json()["model"] == "b"
        assert '"model":"b"' in service.post(path, model="b", stream=True, **body).text
        assert metrics(service.url)["adapter_requests_total", "b"] == before + 2
        assert service.post(path, model="d", **body).status_code == 404
    for path in ("/tokenize", "/v1/messages/count_tokens"):
        assert [service.post(path, model=name, messages=HELLO).status_code for name in "bd"] == [200, 404]


def test_one_reloaded_under_its_name_reuses_no_old_kv(service, model, adapters, tmp_path):
    folder, prompt = shutil.copytree(adapters["a"], tmp_path / "new"), random_prompt(21, 2)
    assert cached_tokens(using(service, "a"), prompt) == 0
    assert change(service, "load", "new", folder).text == "Success: LoRA adapter 'new' added successfully."
    assert cached_tokens(using(service, "new"), prompt) == 20, "the same files share their KV"

    write_adapter(model, folder, seed=9)
    assert change(service, "load", "new", folder).status_code == 400
    assert_right_with(model, adapters["a"], prompt, using(service, "new").answer(prompt))
    assert change(service, "load", "new", folder, load_inplace=True).status_code == 200
    assert cached_tokens(using(service, "new"), prompt) == 0
    # Each new connection goes to the API server that has the fewest.
    for client in [Service(service.url, KEY) for _ in range(3)]:
        assert_right_with(model, folder, prompt, using(client, "new").answer(prompt))

    assert change(service, "unload", "new").text == "Success: LoRA adapter 'new' removed successfully."
    with pytest.raises(openai.NotFoundError):
        using(service, "new").answer(prompt)
    assert_right_with(model, adapters["a"], prompt, using(service, "a").answer(prompt))


def test_only_the_cluster_token_changes_adapters_and_a_refusal_names_its_cause(service, model, adapters):
    for secret in (KEY, "wrong"):
        assert change(service, "load", "d", adapters["a"], secret).status_code == 401
        assert change(service, "unload", "a", secret=secret).status_code == 401
    for path in ("//v1/unload_lora_adapter/", "/v1/unload_lora_adapter%0A", "/v1/unload_lora_adapter%0A/%0A"):
        assert httpx.post(service.url + path, headers={"x-api-key": KEY}).status_code == 401
    assert httpx.get(f"{service.url}/v1/models", headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 401
    assert httpx.get(f"{service.worker_url('context')}/adapters").status_code == 401

    for name, path, cause in [
        ("d", model, "adapter_config.json"),
        ("tiny", adapters["a"], "name of the base model"),
        ("d" * 257, adapters["a"], "256 characters"),
        ("d\n", adapters["a"], "printable"),
        ("d", None, "lora_path"),
    ]:
        refusal = change(service, "load", name, path)
        assert refusal.status_code == 400
        assert cause in refusal.json()["error"]["message"]
    assert change(service, "unload", "d").status_code == 404
    assert names(service) == ["a", "b", "c"]


def test_a_worker_refuses_a_digest_that_it_lacks(service):
    request = GenerateRequest(prompt=bytes(8), max_tokens=1, sampling=Sampling(seed=0), adapter=bytes(32))
    headers = {"Authorization": f"Bearer {TOKEN}"}
    response = httpx.post(f"{service.worker_url('generation')}/generate", content=encode(request), headers=headers)
    assert response.status_code == 404
    assert decode(response.content, Failure).lacks_adapter


def is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True


class Fleet:
    """A context worker and two generation workers, each of which a test starts when it likes."""

    ROLES = ("context", "generation", "generation")

    def __init__(self, model, stack, *options):
        self._model, self._stack, self._options = model, stack, options
        self.urls = [f"http://127.0.0.1:{free_port()}" for _ in self.ROLES]

    def worker(self, index, *options):
        number = int(self.urls[index].rpartition(":")[2])
        # A worker that was killed, or one of its ranks, keeps the port for a moment.
        eventually(lambda: is_free(number), "the port is free")
        port = f"--port={number}"
        process = self._stack.enter_context(
            Forked(self.ROLES[index], self._model, port, *TINY, *self._options, *options)
        )
        process.wait_for("ready at")
        return process

    def router(self, *options, workers=(0, 1, 2)):
        urls = [f"--{self.ROLES[index]}-url={self.urls[index]}" for index in workers]
        arguments = ("router", self._model, "--port=0", ALWAYS_REMOTE, *urls, *self._options, *options)
        process = self._stack.enter_context(Forked(*arguments))
        service = Service(process.wait_for(r"listening at (\S+)")[1])
        service.process = process
        return service


def until_held(service, workers):
    def is_held():
        return {adapter["workers"] for adapter in cluster(service)["adapters"]} == {workers}

    eventually(is_held, f"{workers} workers have the adapters")


@pytest.mark.wide
def test_a_stream_fails_over_to_a_late_joiner_with_the_adapter_that_it_began_with(long_model, tmp_path):
    old, new = (write_adapter(long_model, tmp_path / str(seed), seed) for seed in range(2))
    with ExitStack() as stack:
        fleet = Fleet(long_model, stack, f"--cluster-token={TOKEN}")
        fleet.worker(0)
        first = fleet.worker(1, "--kv-cache-size=8MiB")
        service = fleet.router(f"--worker-timeout={PATIENCE_SECONDS}")
        eventually(lambda: sum(each["ready"] for each in service.workers()) == 2, "two workers are ready")
        assert change(service, "load", "a", old).status_code == 200
        expected = using(service, "a").answer(PROMPT, 1000).tokens

        stream = using(service, "a").complete(PROMPT, 1000, stream=True)
        tokens = next(stream).choices[0].token_ids
        first.send_signal(signal.SIGSTOP)
        fleet.worker(2, "--kv-cache-size=8MiB")
        until_held(service, 3)
        # A router that starts now has the adapter from the workers. It does not know the frozen one.
        second = fleet.router(workers=(0, 2))
        until_held(second, 2)
        assert_right_with(long_model, old, PROMPT, using(second, "a").answer(PROMPT))
        assert change(second, "load", "a", new, load_inplace=True).status_code == 200
        eventually(lambda: service.client.models.retrieve("a").root == str(new), "the first router follows")
        first.kill()
        tokens += [token for chunk in stream for token in chunk.choices[0].token_ids]
        assert tokens == expected
        assert metrics(service.url)["failovers_total",] == 1
        assert_right_with(long_model, new, PROMPT, using(service, "a").answer(PROMPT))


@pytest.mark.wide
def test_a_routers_flag_reaches_replicas_and_files_that_changed_are_never_served(model, adapters, tmp_path):
    folder = shutil.copytree(adapters["a"], tmp_path / "a")
    with ExitStack() as stack:
        fleet = Fleet(model, stack)
        service = fleet.router(f"--lora-modules=a={folder}", "--routing=round-robin", workers=(0, 1))
        context, generation = fleet.worker(0), fleet.worker(1, "--data-parallel-size=2")
        eventually(lambda: service.http.get("/health").is_success, "the router has loaded its adapter")
        for _ in range(2):
            assert_right_with(model, folder, PROMPT, using(service, "a").answer(PROMPT))
        assert [metrics(fleet.urls[1])["replica_generated_tokens_total", replica] for replica in "01"] == [4, 4]
        assert change(service, "unload", "a").status_code == 403

        write_adapter(model, folder, seed=9)
        context.kill()
        fleet.worker(0)
        eventually(lambda: "lacks the adapter 'a'" in str(cluster(service)["degraded"]), "the router knows")
        prompt = random_prompt(21, 3)
        assert_right_with(model, adapters["a"], prompt, using(service, "a").answer(prompt))
        assert metrics(fleet.urls[0])["prefill_tokens_total",] == 0

        generation.kill()
        fleet.worker(1)
        eventually(lambda: str(cluster(service)["degraded"]).count("lacks the adapter") == 2, "both lack it")
        with pytest.raises(openai.InternalServerError, match="no ready generation worker has the adapter 'a'"):
            using(service, "a").answer(prompt)
        assert_right(model, prompt, service.answer(prompt))

        refused = fleet.router(f"--lora-modules=b={model}", workers=(0, 1)).process
        assert refused.wait() == 1
        assert "--lora-modules b: the context worker" in refused.output
        assert "Traceback" not in refused.output


@pytest.mark.wide
@pytest.mark.parametrize("command", ["serve", "generation", "plan"])
def test_an_adapter_that_cannot_be_used_stops_the_start(model, command):
    result = run_transom(command, model, "--port=0", *TINY, f"--lora-modules=a={model}")
    assert result.returncode == 1
    assert "--lora-modules a: the adapter" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.wide
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_offloaded_kv_is_only_for_the_files_that_made_it(model, adapters, tmp_path, tier):
    options = [f"--{tier}-cache-size=16MiB", *([f"--disk-cache-path={tmp_path}"] if tier == "disk" else [])]
    with ExitStack() as stack:
        fleet = Fleet(model, stack, f"--cluster-token={TOKEN}")
        fleet.worker(1, *options, f"--lora-modules=a={adapters['a']}")
        service = fleet.router(workers=[1])
        until_held(service, 1)
        assert cached_tokens(using(service, "a"), PROMPT) == 0
        for seed in range(1, 13):  # These push it off the device.
            service.complete(random_prompt(240, seed))

        assert change(service, "load", "a", adapters["b"], load_inplace=True).status_code == 200
        assert cached_tokens(using(service, "a"), PROMPT) == 0
        assert change(service, "load", "other", adapters["a"]).status_code == 200
        assert cached_tokens(using(service, "other"), PROMPT) == 20
        assert metrics(fleet.urls[1])["kv_reused_blocks_total", tier] > 0


@pytest.mark.wide
def test_an_adapter_for_the_vision_tower_too_takes_text_but_no_images(tiny_vision, tmp_path):
    model = tiny_vision("gemma3")
    adapter = write_adapter(model, tmp_path, target_modules=["q_proj"])
    with ExitStack() as stack:
        fleet = Fleet(model, stack)
        fleet.worker(1, f"--lora-modules=a={adapter}")
        service = fleet.router(workers=[1])
        until_held(service, 1)
        assert_right_with(model, adapter, PROMPT, using(service, "a").answer(PROMPT))
        with pytest.raises(openai.BadRequestError, match="also changes the vision tower"):
            service.client.chat.completions.create(model="a", messages=[said("What is ", picture(0))], stream=True)


@pytest.mark.wide
def test_serve_restarts_a_worker_whose_flags_files_have_gone(model, adapters, tmp_path):
    folder = shutil.copytree(adapters["a"], tmp_path / "a")
    with served(model, *TINY, "--context=0", f"--cluster-token={TOKEN}", f"--lora-modules=a={folder}") as service:
        assert change(service, "load", "a", adapters["b"], load_inplace=True).status_code == 200
        shutil.rmtree(folder)
        kill(service, service.worker_url("generation"))
        until_held(service, 1)
        assert_right_with(model, adapters["b"], PROMPT, using(service, "a").answer(PROMPT))
