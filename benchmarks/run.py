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
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import httpx

from simulation.chats import recomputed_tokens
from support.checkpoints import GPT_NEO, SMOLLM, build_checkpoint, edited_copy, random_prompt
from support.servers import ALWAYS_REMOTE, TRANSOM, Process, Service, free_port, metrics
from support.waiting import eventually
from transom.services.router.fleet.routing import Routing

HERE = Path(__file__).parent
# As much of Gemma 3 1B's config as `transom plan` needs.
GEMMA_1B = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 26,
    "sliding_window": 512,
    "torch_dtype": "bfloat16",
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "hidden_size": 1152,
}


@dataclass(frozen=True)
class Setup:
    """What each part is given: a temporary folder, and the llama.cpp files that the command line named."""

    folder: Path
    llama_server: str | None
    gguf_files: dict[str, str | None]


def transom_bench(setup, *arguments):
    """Run `transom bench`, which prints its table, and return each side's medians."""
    json_path = setup.folder / "out.json"
    command = [*TRANSOM, "bench", *map(str, arguments), f"--json={json_path}"]
    subprocess.run(command, check=True, env=os.environ | {"COLUMNS": "130"})
    sides = json.loads(json_path.read_text())
    return [side["median"] for side in sides]


@contextmanager
def server(*arguments, command=TRANSOM):
    """Start a server on a free port, and yield its URL once it is healthy."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    process = Process(*arguments, "--port", port, command=command)

    def is_healthy():
        assert process.poll() is None, process.output
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", timeout=60).is_success

    try:
        eventually(is_healthy, "the server is healthy")
        yield url
    finally:
        process.kill()


def llama_server(setup, threads, weights="f16"):
    model = setup.gguf_files[weights]
    if not setup.llama_server or not model:
        sys.exit(f"This part needs --llama-server and --{weights}; docs/bench.md says how to make them.")
    return server("-m", model, "-np", 8, "-c", 16384, "-t", threads, command=[setup.llama_server])


def transfer(setup):
    """Measure the link alone, what a transfer adds to a real prefill, and what windows save on a larger model."""
    for pages in (256, 16):
        print(f"64 MiB in {pages} pages")
        transom_bench(setup, "transfer", f"--pages={pages}", f"--page-bytes={2**26 // pages}")

    requests = 3
    with server("serve", GPT_NEO, ALWAYS_REMOTE) as url:
        service = Service(url)
        shares = [transfer_wait_over_prefill(service, random_prompt(1500, seed)) for seed in range(requests)]
        print(f"gpt-neo-125m, 1,500 tokens: the wait beyond prefill is {statistics.median(shares):.2%} of it")
        print("Its blocks:", {window: count / requests for window, count in service.blocks_moved().items()})

    (setup.folder / "config.json").write_text(json.dumps(GEMMA_1B))
    subprocess.run([*TRANSOM, "plan", setup.folder, "--length=8192"], check=True)


def transfer_wait_over_prefill(service, prompt):
    """Send one request, and divide the part of its TTFT that went to the transfer by the part that went to prefill."""
    before = metrics(service.worker_url("generation"))
    service.complete(prompt, 1)
    after = metrics(service.worker_url("generation"))

    def seconds_in(stage):
        key = ("first_token_stage_seconds_sum", stage)
        return after[key] - before[key]

    return seconds_in("transfer") / seconds_in("prefill")


def start(setup):
    """Measure the time from `transom serve` to a first token, after one start that fills the caches."""
    start_seconds()
    times = [start_seconds() for _ in range(3)]
    print(f"Warm start to the first token: {statistics.median(times):.1f} s")


def start_seconds():
    started_at = time.perf_counter()
    with server("serve", SMOLLM) as url:
        Service(url).complete(random_prompt(32), 1)
        return time.perf_counter() - started_at


def scaling(setup):
    """Measure ten times the prompt, the streams and the workers.

    The model is tiny, so that Transom's own costs are not hidden behind the model's.
    """
    tiny = build_checkpoint("mistral", setup.folder / "tiny")
    model = edited_copy(tiny, setup.folder / "long", max_position_embeddings=65536)
    for tokens in (4000, 40000):
        workload = ["--requests=1", f"--prompt-tokens={tokens}", "--output-tokens=1"]
        measure_load_and_memory(setup, model, f"a prompt of {tokens} tokens", workload)
    for streams in (20, 200):
        workload = [f"--requests={streams}", "--prompt-tokens=32", "--output-tokens=200"]
        measure_load_and_memory(setup, model, f"{streams} streams", workload)
    for workers in (16, 160):
        print(f"{workers} simulated workers: {placement_seconds(workers) * 1e3:.2f} ms to place a request")


def measure_load_and_memory(setup, model, title, workload):
    with server("serve", model, ALWAYS_REMOTE, "--max-batch-size=256", "--no-block-reuse") as router_url:
        print(title)
        transom_bench(setup, "load", router_url, *workload, "--repeats=3")
        worker_urls = [worker["url"] for worker in Service(router_url).workers()]
        resident_bytes = sum(metrics(url)["process_resident_memory_bytes",] for url in [router_url, *worker_urls])
        print(f"{resident_bytes / 2**20:.0f} MiB resident")


def placement_seconds(workers):
    """Time the choice of workers for a request, which is the router's only work that grows with the fleet."""
    times = []
    place = Routing.place

    def timed_place(*arguments):
        started_at = time.perf_counter()
        placement = place(*arguments)
        times.append(time.perf_counter() - started_at)
        return placement

    with patch.object(Routing, "place", timed_place):
        recomputed_tokens("cache", workers=workers, chats_per_worker=1)
    return statistics.median(times)


def cache(setup):
    subprocess.run([sys.executable, HERE / "cache_manager.py"], check=True)


def routing(setup):
    subprocess.run([sys.executable, "-m", "simulation.chats"], check=True)


def cores(setup):
    """Compare one worker's prefill and decode rates with llama-server's, on equally many threads."""
    for threads, weights, streams in ((1, "f16", (1, 8)), (1, "q8", (1, 8)), (2, "f16", (1,))):
        print(f"{threads} threads each; Transom, then llama-server with {weights} weights")
        stream_flags = [f"--streams={count}" for count in streams]
        with (
            server("serve", SMOLLM, "--context=0", f"--threads={threads}") as ours,
            llama_server(setup, threads, weights) as theirs,
        ):
            transom_bench(setup, "rates", ours, theirs, *stream_flags)


def mixed(setup):
    """Compare how much long prompts disturb chats that are decoding, with disaggregation and in llama-server."""
    with server("serve", SMOLLM) as ours, llama_server(setup, threads=2) as theirs:
        print("Each kind of work alone; the default `transom serve`, then llama-server on two threads")
        _, their_rates = transom_bench(setup, "rates", ours, theirs, "--streams=1")
        prefill_ms = 1000 * 1024 / their_rates["prefill of 1024, tokens/s"]

        # With T as llama-server's time for one long prompt, those come at T/3, 4T/3 and 7T/3.
        chats = [{"input_length": 32, "output_length": 160, "label": "chat"}] * 4
        long_prompts = [
            {"timestamp": prefill_ms * thirds / 3, "input_length": 1024, "output_length": 1, "label": "long"}
            for thirds in (1, 4, 7)
        ]
        trace = setup.folder / "mixed.jsonl"
        trace.write_text("\n".join(map(json.dumps, chats + long_prompts)))
        print(f"Mixed load, with T = {prefill_ms / 1000:.2f} s")
        transom_bench(setup, "load", ours, theirs, f"--trace={trace}", "--repeats=3")


PARTS = {part.__name__: part for part in (transfer, start, scaling, cache, routing, cores, mixed)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"some of: {' '.join(PARTS)}")
    parser.add_argument("--llama-server", help="the program, built for this processor")
    parser.add_argument("--f16", help="SmolLM2-135M-Instruct as an F16 GGUF file")
    parser.add_argument("--q8", help="the same as Q8_0")
    options = parser.parse_args()

    os.environ["UCX_NET_DEVICES"] = "lo"
    # Our lines must stay in order with the tables that child processes print.
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(Path(folder), options.llama_server, {"f16": options.f16, "q8": options.q8})
        for name in options.parts:
            PARTS[name](setup)


if __name__ == "__main__":
    main()
