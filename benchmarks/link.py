"""The speed of KV transfers."""

import json
import statistics
import subprocess

from rig import server, transom_bench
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
