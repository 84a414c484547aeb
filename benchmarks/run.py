"""`make bench`: measures every figure in docs/performance.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import httpx

from simulation.chats import recomputed_tokens
from support.checkpoints import GPT_NEO, SMOLLM, build_checkpoint, edited_copy, random_prompt
from support.servers import ALWAYS_REMOTE, TRANSOM, Process, Service, free_port, metrics
from support.waiting import eventually
from transom.services.router.fleet.routing import Routing

HERE = Path(__file__).parent
GEMMA_1B = {"model_type": "gemma3_text", "num_hidden_layers": 26, "sliding_window": 512, "torch_dtype": "bfloat16"}
GEMMA_1B |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "hidden_size": 1152}


def bench(*arguments):
    command = [*TRANSOM, "bench", *map(str, arguments), f"--json={folder}/out.json"]
    subprocess.run(command, check=True, env=os.environ | {"COLUMNS": "130"})
    return [side["median"] for side in json.loads((folder / "out.json").read_text())]


@contextmanager
def server(*arguments, command=TRANSOM):
    def is_healthy():
        assert process.poll() is None, process.output
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", timeout=60).is_success

    url = f"http://127.0.0.1:{(port := free_port())}"
    process = Process(*arguments, "--port", port, command=command)
    try:
        eventually(is_healthy, "the server is healthy")
        yield url
    finally:
        process.kill()


def llama(threads, weights="f16"):
    if not (options.llama_server and (model := getattr(options, weights))):
        sys.exit(f"This part needs --llama-server and --{weights}; docs/bench.md says how to make them.")
    return server("-m", model, "-np", 8, "-c", 16384, "-t", threads, command=[options.llama_server])


def cores():
    for threads, weights, streams in ((1, "f16", (1, 8)), (1, "q8", (1, 8)), (2, "f16", (1,))):
        print(f"{threads} threads each; Transom, then llama-server with {weights} weights")
        with server("serve", SMOLLM, "--context=0", f"--threads={threads}") as ours, llama(threads, weights) as theirs:
            bench("rates", ours, theirs, *(f"--streams={count}" for count in streams))


def mixed():
    with server("serve", SMOLLM) as ours, llama(2) as theirs:
        print("Each kind of work alone; the default `transom serve`, then llama-server on two threads")
        prefill_ms = 1024e3 / bench("rates", ours, theirs, "--streams=1")[1]["prefill of 1024, tokens/s"]
        lines = [{"input_length": 32, "output_length": 160, "label": "chat"}] * 4
        lines += [
            {"timestamp": prefill_ms * at / 3, "input_length": 1024, "output_length": 1, "label": "long"}
            for at in (1, 4, 7)
        ]
        (folder / "mixed.jsonl").write_text("\n".join(map(json.dumps, lines)))
        print(f"Mixed load, with T = {prefill_ms / 1000:.2f} s")
        bench("load", ours, theirs, f"--trace={folder}/mixed.jsonl", "--repeats=3")


def transfer():
    for pages in (256, 16):
        print(f"64 MiB in {pages} pages")
        bench("transfer", f"--pages={pages}", f"--page-bytes={2**26 // pages}")
    with server("serve", GPT_NEO, ALWAYS_REMOTE) as url:
        service, shares = Service(url), []
        for seed in range(3):
            before = metrics(service.worker_url("generation"))
            service.complete(random_prompt(1500, seed), 1)
            after = metrics(service.worker_url("generation"))
            wait, prefill = (
                after[key] - before[key]
                for key in (("first_token_stage_seconds_sum", each) for each in ("transfer", "prefill"))
            )
            shares.append(wait / prefill)
        print(f"gpt-neo-125m, 1,500 tokens: the wait beyond prefill is {statistics.median(shares):.2%} of it")
        print("Its blocks:", {window: count / 3 for window, count in service.blocks_moved().items()})
    (folder / "config.json").write_text(json.dumps(GEMMA_1B))
    subprocess.run([*TRANSOM, "plan", folder, "--length=8192"], check=True)


def start():
    def seconds():
        started = time.perf_counter()
        with server("serve", SMOLLM) as url:
            Service(url).complete(random_prompt(32), 1)
            return time.perf_counter() - started

    print(f"Warm start to the first token: {statistics.median([seconds() for _ in range(4)][1:]):.1f} s")


def scaling():
    """On a tiny model, so that Transom's own costs are not hidden behind the model's."""
    model = edited_copy(build_checkpoint("mistral", folder / "tiny"), folder / "long", max_position_embeddings=65536)
    workloads = {
        "a prompt of {} tokens": (4000, lambda size: ["--requests=1", f"--prompt-tokens={size}", "--output-tokens=1"]),
        "{} streams": (20, lambda size: [f"--requests={size}", "--prompt-tokens=32", "--output-tokens=200"]),
    }
    for name, (small, arguments) in workloads.items():
        for size in (small, 10 * small):
            with server("serve", model, ALWAYS_REMOTE, "--max-batch-size=256", "--no-block-reuse") as url:
                print(name.format(size))
                bench("load", url, *arguments(size), "--repeats=3")
                urls = [url, *(worker["url"] for worker in Service(url).workers())]
                print(
                    f"{sum(metrics(each)['process_resident_memory_bytes',] for each in urls) / 2**20:.0f} MiB resident"
                )
    for workers in (16, 160):
        print(f"{workers} simulated workers: {placement_seconds(workers) * 1e3:.2f} ms to place a request")


def placement_seconds(workers):
    """The router's only work that grows with the fleet."""
    times, place = [], Routing.place

    def timed_place(*arguments):
        started = time.perf_counter()
        placement = place(*arguments)
        times.append(time.perf_counter() - started)
        return placement

    with patch.object(Routing, "place", timed_place):
        recomputed_tokens("cache", workers=workers, chats_per_worker=1)
    return statistics.median(times)


def cache():
    subprocess.run([sys.executable, HERE / "cache_manager.py"], check=True)


def routing():
    subprocess.run([sys.executable, "-m", "simulation.chats"], check=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (transfer, start, scaling, cache, routing, cores, mixed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of: {' '.join(parts)}")
    parser.add_argument("--llama-server", help="the program, built for this processor")
    parser.add_argument("--f16", help="SmolLM2-135M-Instruct as an F16 GGUF file")
    parser.add_argument("--q8", help="the same as Q8_0")
    options, os.environ["UCX_NET_DEVICES"] = parser.parse_args(), "lo"
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in options.parts or parts:
            parts[part]()
