"""The speed of KV transfers."""

import json
import statistics
import subprocess
from itertools import product

from rig import server, transom_bench
from simulation.long_prompt import transfer_cost
from support.checkpoints import GPT_NEO, random_prompt
from support.servers import ALWAYS_REMOTE, TRANSOM, Service, metrics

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


ONE_HOST_GOALS = {256: 0.6, 16: 0.3}  # against memcpy, by the KiB in a page
GPU_STEP_SECONDS = 0.012


def transfer(setup):
    """Measure the link alone, what a transfer adds to a real prefill, and what windows save on a larger model."""
    for page_kibibytes, into_run in product(ONE_HOST_GOALS, (False, True)):
        link_speed(setup, page_kibibytes, into_run)
    messages_and_planning()

    requests = 3
    with server("serve", GPT_NEO, ALWAYS_REMOTE) as url:
        service = Service(url)
        shares = [transfer_wait_over_prefill(service, random_prompt(1500, seed)) for seed in range(requests)]
        print(f"gpt-neo-125m, 1,500 tokens: the wait beyond prefill is {statistics.median(shares):.2%} of it")
        print("Its blocks:", {window: count / requests for window, count in service.blocks_moved().items()})

    (setup.folder / "config.json").write_text(json.dumps(GEMMA_1B))
    subprocess.run([*TRANSOM, "plan", setup.folder, "--length=8192"], check=True)


def link_speed(setup, page_kibibytes, into_run):
    page_bytes = page_kibibytes << 10
    options = [f"--pages={2**26 // page_bytes}", f"--page-bytes={page_bytes}", *["--into-run"] * into_run]
    ours, baselines = transom_bench(setup, "transfer", *options)
    one_host, over_tcp = (ours[measure] / baselines[measure] for measure in ours)
    print(f"64 MiB from scattered pages of {page_kibibytes} KiB into {'a run' if into_run else 'scattered pages'}")
    print(f"  on one host: {one_host:.2f}x memcpy (goal: {ONE_HOST_GOALS[page_kibibytes]})")
    print(f"  over TCP: {over_tcp:.2f}x a plain socket (goal: 1.0)")


def messages_and_planning():
    for tokens_per_step in (512, 8192):
        packed, paged = (transfer_cost(8000, tokens_per_step, can_pack=each).messages for each in (True, False))
        print(
            f"Gemma-3-27B, 8,000 tokens in chunks of {tokens_per_step}: {packed} messages (goal: at most 200), "
            f"{packed / paged:.3f}x the {paged:,} without packing"
        )

    runs = [transfer_cost(32_000, 8192, ranks=4).longest_seconds for _ in range(5)]
    print("Gemma-3-27B, 4 ranks, 32,000 tokens: the event loop's longest stretch (goal: within a step of 12 ms)")
    stages = {"_ask_context": "asking", "_on_request": "accepting", "_send_written_blocks": "sending a chunk"}
    for method, stage in stages.items():
        seconds = statistics.median(run[method] for run in runs)
        print(f"  {stage}: {seconds * 1e3:.1f} ms, {seconds / GPU_STEP_SECONDS:.2f}x that step")


def transfer_wait_over_prefill(service, prompt):
    """Send one request, and divide the part of its TTFT that went to the transfer by the part that went to prefill."""
    before = metrics(service.worker_url("generation"))
    service.complete(prompt, 1)
    after = metrics(service.worker_url("generation"))

    def seconds_in(stage):
        key = ("first_token_stage_seconds_sum", stage)
        return after[key] - before[key]

    return seconds_in("transfer") / seconds_in("prefill")
