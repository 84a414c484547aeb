"""Whether the host keeps a fast device busy."""

import math
import os
import time
from pathlib import Path

import transformers as hf

from rig import server
from support.checkpoints import save_checkpoint
from support.light_client import stream_completions
from support.servers import metrics

STAND_IN = Path(__file__).parent / "stand_in"
STEP_SECONDS = 0.012  # about what an H100 takes for 256 streams of Llama-8B
STREAMS = 256
PROMPT_TOKENS = 500
TOKENS = 1000
GOAL = 0.9


def feeding(setup):
    """Stream sampled tokens through the router. The time runs from the first request to the last token."""
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = hf.LlamaConfig(**shape, num_hidden_layers=1, vocab_size=258, eos_token_id=257)
    model = save_checkpoint(config, setup.folder / "stand-in")
    print(f"A stand-in device that takes {STEP_SECONDS * 1e3:.0f} ms a step, {STREAMS} streams of {TOKENS} tokens")
    busy_share, rate = busy_share_and_rate(model)
    print(f"  busy {busy_share:.1%} of the time (goal: {GOAL:.0%}), {rate:,.0f} tokens/s")
    busy_share, rate = busy_share_and_rate(model, "--no-async-scheduling")
    print(f"  with --no-async-scheduling: {busy_share:.1%}, {rate:,.0f} tokens/s")


def busy_share_and_rate(model, *options):
    environment = os.environ | {"PYTHONPATH": str(STAND_IN), "STAND_IN_STEP_SECONDS": str(STEP_SECONDS)}
    limits = [f"--max-batch-size={STREAMS}", "--max-num-tokens=8192", "--kv-cache-size=64MiB"]
    with (
        server("generation", model, "--threads=1", *limits, *options, env=environment) as worker_url,
        server("router", model, f"--generation-url={worker_url}") as router_url,
    ):
        # This fills the cache, so that the timed run has to evict as a long-running worker does.
        stream_completions(router_url, STREAMS, 8, prompt_tokens=2000)
        busy_before = metrics(worker_url)["device_busy_seconds_total",]
        started_at = time.monotonic()
        stream_completions(router_url, STREAMS, TOKENS, PROMPT_TOKENS, temperature=1, top_p=0.9, cache_salt="fresh")
        seconds = time.monotonic() - started_at
        busy_seconds = metrics(worker_url)["device_busy_seconds_total",] - busy_before
    steps = busy_seconds / STEP_SECONDS
    assert steps >= TOKENS and math.isclose(steps, round(steps)), "the worker did not run on the stand-in"
    return busy_seconds / seconds, STREAMS * TOKENS / seconds
