"""Decode speed of a recurrent model on CPUs, against transformers on the same cores."""

import os
import time
from statistics import median

import torch
import transformers as hf

from against_llama import EIGHT_STREAMS
from rig import server, transom_bench
from support.checkpoints import SMOLLM

STREAMS = 8
PROMPT_TOKENS = 32
OUTPUT_TOKENS = 64
ROUNDS = 3
GOAL = 3.0


def qwen3_5_config():
    """Qwen3.5-0.8B's layers, but half as many, and a smaller vocabulary."""
    return hf.Qwen3_5TextConfig(
        vocab_size=49152,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=12,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        tie_word_embeddings=True,
    )


def write_qwen3_5(setup):
    """Return the folder of a checkpoint of that shape, with random weights."""
    folder = setup.folder / "qwen3.5"
    hf.AutoModelForCausalLM.from_config(qwen3_5_config(), dtype=torch.bfloat16).save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    return folder


@torch.inference_mode()
def their_rate(model):
    """Greedy steps of one batch, without the prefill, and without the bookkeeping of `generate`."""
    output = model(torch.randint(1000, (STREAMS, PROMPT_TOKENS)), use_cache=True, logits_to_keep=1)
    start = time.perf_counter()
    for _ in range(OUTPUT_TOKENS - 1):
        output = model(output.logits.argmax(-1), past_key_values=output.past_key_values, use_cache=True)
    return STREAMS * (OUTPUT_TOKENS - 1) / (time.perf_counter() - start)


def recurrent(setup):
    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(cores)
    folder = write_qwen3_5(setup)
    # Which type is the faster in transformers depends on the processor.
    theirs = {name: hf.AutoModelForCausalLM.from_pretrained(folder, dtype=name) for name in ("bfloat16", "float32")}

    rates = {name: [] for name in ("Transom", *theirs)}
    workload = [f"--streams={STREAMS}", f"--prompt-tokens={PROMPT_TOKENS}", f"--output-tokens={OUTPUT_TOKENS}"]
    with server("serve", folder) as ours:
        for _ in range(ROUNDS):
            (our_rates,) = transom_bench(setup, "rates", ours, *workload, "--repeats=1")
            rates["Transom"].append(our_rates[EIGHT_STREAMS])
            for name, model in theirs.items():
                rates[name].append(their_rate(model))

    our_rate = median(rates["Transom"])
    millions = theirs["float32"].num_parameters() / 1e6
    print(f"Eight streams of a Qwen 3.5 shape with {millions:.0f}M random parameters, on {cores} cores")
    print(f"  The default `transom serve`, in bfloat16: {our_rate:.0f} tokens/s")
    for name in theirs:
        rate = median(rates[name])
        print(f"  transformers in {name}: {rate:.0f} tokens/s, so {our_rate / rate:.2f}x (goal: at least {GOAL}x)")
