"""Speed on CPUs, against llama-server."""

import json

from rig import llama_server, server, transom_bench
from support.checkpoints import SMOLLM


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
