"""How time and memory grow with the prompt, the streams and the fleet."""

import statistics
import time
from unittest.mock import patch

from rig import server, transom_bench
from simulation.chats import recomputed_tokens
from support.checkpoints import build_checkpoint, edited_copy
from support.servers import ALWAYS_REMOTE, Service, metrics
from transom.services.router.fleet.routing import Routing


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

    def timed_place(*arguments, **options):
        started_at = time.perf_counter()
        placement = place(*arguments, **options)
        times.append(time.perf_counter() - started_at)
        return placement

    with patch.object(Routing, "place", timed_place):
        recomputed_tokens("cache", workers=workers, chats_per_worker=1)
    return statistics.median(times)
