"""Real fleets on a store: Valkey, with each of its faults under load, and a plug-in that pip has installed."""

import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from support.checkpoints import random_prompt
from support.plugins import write_documented_plugin
from support.servers import TINY, metrics, run_transom, served
from support.valkey import valkey_server
from support.waiting import eventually

pytestmark = pytest.mark.wide

PASSWORD = "open-sesame"
# Far more than the pools hold, so that a prompt's KV has left them when it comes again.
PROMPTS = [random_prompt(150, f"stored {index}") for index in range(12)]
SMALL_POOL = ["--kv-cache-size=512KiB", "--tokens-per-block=16", "--max-model-len=200"]
CLIENTS = 3
READ = ("kv_reused_blocks_total", "store")
REACHABLE = ("kv_store_reachable",)
STORED = ("kv_store_entries_total", "put", "stored")
REFUSED = ("kv_store_entries_total", "put", "error")
DAMAGED = ("kv_store_entries_total", "get", "damaged")


class Load:
    """Clients that go on asking, and check each answer."""

    def __init__(self, service, expected):
        self.service, self.expected = service, expected
        self.urls = [worker["url"] for worker in service.workers()]
        self.answers = 0
        self.clients = []
        self.is_over = threading.Event()

    def ask_until_over(self, seed):
        choices = random.Random(seed)
        while not self.is_over.is_set():
            index = choices.randrange(len(PROMPTS))
            assert self.service.answer(PROMPTS[index]) == self.expected[index]
            self.answers += 1

    def total(self, key):
        return sum(metrics(url)[key] for url in self.urls)

    def until(self, condition, what):
        """A client that has failed ends the wait, with its error."""
        eventually(lambda: any(client.done() and client.result() for client in self.clients) or condition(), what)

    def until_more(self, key):
        before = self.total(key)
        self.until(lambda: self.total(key) > before, f"{key} has grown")

    def for_a_while(self):
        goal = self.answers + len(PROMPTS)
        self.until(lambda: self.answers >= goal, "more answers have come")


@contextmanager
def under_load(service, expected):
    load = Load(service, expected)
    with ThreadPoolExecutor(CLIENTS) as threads:
        load.clients = [threads.submit(load.ask_until_over, seed) for seed in range(CLIENTS)]
        try:
            yield load
        finally:
            load.is_over.set()
    for client in load.clients:
        client.result()


def corrupt(server):
    """Spoil every entry, each in one of four ways."""
    keys = server.keys()
    values = server.mget(keys)
    pipeline = server.pipeline()
    for index, (key, value) in enumerate(zip(keys, values, strict=True)):
        match index % 4:
            case 0:
                pipeline.set(key, value[:-1] + bytes([value[-1] ^ 0x40]))
            case 1:
                pipeline.set(key, value[: len(value) // 2])
            case 2:
                pipeline.set(key, next(other for other in values if len(other) == len(value) and other != value))
            case 3 if index % 64 == 3:  # Seldom, since such an entry is never read, nor any after it.
                pipeline.delete(key).rpush(key, value)
            case 3:
                pipeline.append(key, b"\0")
    pipeline.execute()


def test_no_fault_of_the_store_changes_an_answer_or_fails_a_request(tiny, service):
    expected = [service.answer(prompt) for prompt in PROMPTS]
    with valkey_server(password=PASSWORD) as valkey:
        url = f"redis://:{PASSWORD}@127.0.0.1:{valkey.port}/0"
        valkey.kill()
        with served(tiny("gemma3"), *TINY, *SMALL_POOL, f"--kv-store={url}", "--kv-store-timeout=1") as fleet:
            fleet.process.wait_for(f"the KV store at {valkey.url}/0 is not used until it answers")
            with under_load(fleet, expected) as load:
                load.for_a_while()
                valkey.start()
                load.until_more(READ)

                for fail, recover in ((valkey.freeze, valkey.thaw), (valkey.kill, valkey.start)):
                    fail()
                    load.until(lambda: load.total(REACHABLE) == 0, "both workers have given the store up")
                    load.for_a_while()
                    recover()
                    load.until(lambda: load.total(REACHABLE) == 2, "both workers have found the store again")
                    load.until_more(READ)

                load.for_a_while()
                corrupt(valkey.client)
                load.until_more(DAMAGED)
                load.for_a_while()
                load.until_more(READ)

                valkey.client.config_set("maxmemory", 1)
                valkey.client.flushall()
                load.until_more(REFUSED)
                load.for_a_while()
                assert not valkey.client.dbsize()
                valkey.client.config_set("maxmemory", 0)
                load.until_more(STORED)
                load.until_more(READ)
            fleet.assert_clean()
            assert fleet.failures() == 0 and metrics(fleet.url)["failovers_total",] == 0

            pages = [httpx.get(f"{worker}/{page}").text for worker in load.urls for page in ("info", "metrics")]
            titles = [child.cmdline() for child in fleet.children.values()]
            assert PASSWORD not in f"{pages} {titles} {fleet.workers()} {fleet.process.output}"

            valkey.freeze()
            fleet.answer(random_prompt(150, "unwritten"))
            fleet.process.terminate()
            assert eventually(lambda: fleet.process.poll() is not None, "it has ended") and fleet.process.poll() == 0


def test_the_documented_plugin_is_installed_and_keeps_a_fleets_kv(tiny, tmp_path, monkeypatch):
    (folder := tmp_path / "kv").mkdir()
    option = f"--kv-store=folder://{folder}"
    assert "there is no connector for folder://" in run_transom("serve", "never-fetched", option).stderr

    source = write_documented_plugin(tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    with served(tiny("gemma3"), *TINY, *SMALL_POOL, option) as fleet:
        expected = [fleet.answer(prompt) for prompt in PROMPTS]
        with under_load(fleet, expected) as load:
            load.until_more(READ)
    assert any(folder.glob("transom-1-*"))
