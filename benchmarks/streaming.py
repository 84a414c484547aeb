"""The processor time that a streamed token costs the router and the generation worker, against the first release."""

import statistics
from contextlib import contextmanager

import transformers as hf

from rig import FIRST_RELEASE, server
from support.checkpoints import save_checkpoint
from support.light_client import stream_completions
from support.servers import metrics

STREAMS = 256
TOKENS = 500
REPEATS = 3
GOAL = 0.25


def streaming(setup):
    """Stream from a model too small to matter. The figures include each request's start and end."""
    model = negligible_model(setup.folder / "negligible")
    released = seconds_per_token(model, env=setup.release.environment)
    ours = seconds_per_token(model)
    print(f"Processor time for a streamed token, {STREAMS} streams of {TOKENS} tokens")
    for role in ours:
        figures = f"{ours[role] * 1e6:.1f} µs, against {released[role] * 1e6:.1f} µs in {FIRST_RELEASE}"
        print(f"  {role}: {figures}: {ours[role] / released[role]:.2f}x (goal: at most {GOAL}x)")


def negligible_model(folder):
    """One narrow layer with a short window, so that a step's arithmetic neither counts nor grows with the reply."""
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = hf.MistralConfig(**shape, num_hidden_layers=1, sliding_window=16, vocab_size=258, eos_token_id=257)
    return save_checkpoint(config, folder)


def seconds_per_token(model, **popen_options):
    with router_and_worker(model, **popen_options) as urls:
        stream_completions(urls["router"], STREAMS, tokens=8)
        runs = [one_run(urls) for _ in range(REPEATS)]
    return {role: statistics.median(run[role] for run in runs) for role in urls}


def one_run(urls):
    before = processor_seconds(urls)
    stream_completions(urls["router"], STREAMS, TOKENS)
    after = processor_seconds(urls)
    return {role: (after[role] - before[role]) / (STREAMS * TOKENS) for role in urls}


def processor_seconds(urls):
    """Each server's time so far, in all its threads and in the kernel."""
    return {role: metrics(url)["process_cpu_seconds_total",] for role, url in urls.items()}


@contextmanager
def router_and_worker(model, **popen_options):
    worker_options = [f"--max-batch-size={STREAMS}", "--threads=1", "--kv-cache-size=64MiB", "--max-model-len=2048"]
    with (
        server("generation", model, *worker_options, **popen_options) as worker_url,
        server("router", model, f"--generation-url={worker_url}", **popen_options) as router_url,
    ):
        yield {"router": router_url, "generation worker": worker_url}
