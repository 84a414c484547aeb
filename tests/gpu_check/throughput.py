"""Many streams through `transom serve` on one GPU, from models that have a published shape and random weights."""

import sys
import time
from typing import NamedTuple

import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from gpu_check.setting import remark, row
from support.light_client import stream_completions
from support.servers import metrics, served

WITH_RANDOM_WEIGHTS = [sys.executable, "-m", "gpu_check.random_weights"]
LEAST_GPU_BYTES = 75 << 30
# TensorRT-LLM's figure for one H100, at 1,000 tokens in and 1,000 out.
PUBLISHED_GPT_OSS_RATE = 11_557
EXPERT_PARTS = ("gate_up", "down")
TINY = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}


class Load(NamedTuple):
    streams: int
    prompt_tokens: int
    tokens: int


def time_llama(setting):
    shape = {"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = hf.LlamaConfig(**setting.pick(shape, TINY), max_position_embeddings=8192)
    # With 1,000 tokens out, the streams' KV would not fit in 80 GB.
    return time_streams(setting, "Llama-8B", config, Load(256, 1000, 500))


def time_gpt_oss(setting):
    shape = {"vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24}
    shape |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "num_local_experts": 32}
    config = hf.GptOssConfig(**setting.pick(shape, TINY | {"num_local_experts": 4}), sliding_window=128)
    config.quantization_config = {"quant_method": "mxfp4"}
    return time_streams(setting, "gpt-oss-20b", config, Load(256, 1000, 1000), PUBLISHED_GPT_OSS_RATE)


def time_streams(setting, name, config, load, published_rate=None):
    """The time runs from the first request to the last token, so it includes the prefill."""
    if not setting.is_small and torch.cuda.get_device_properties(setting.device).total_memory < LEAST_GPU_BYTES:
        return [remark(f"{name}'s shape was not measured, since it needs a GPU of 80 GB")]

    load = setting.pick(load, Load(2, 4, 3))
    model = save_without_weights(config, setting.folder / name)
    options = ["--context=0", f"--max-batch-size={load.streams}", "--max-model-len=2048", "--log-level=warning"]
    options += setting.pick(["--dtype=bfloat16"], ["--dtype=float16", "--backend=triton", "--kv-cache-size=1MiB"])
    with served(model, *options, command=WITH_RANDOM_WEIGHTS) as service:
        worker_url = service.worker_url("generation")
        stream_completions(service.url, load.streams, tokens=2, prompt_tokens=2, temperature=1)
        before = metrics(worker_url)
        started_at = time.monotonic()
        stream_completions(service.url, load.streams, load.tokens, load.prompt_tokens, temperature=1)
        seconds = time.monotonic() - started_at
        after = metrics(worker_url)
        assert "could not be captured" not in service.process.output

    assert not after["preemptions_total",], "the KV cache is too small for all the streams"
    busy_seconds = after["device_busy_seconds_total",] - before["device_busy_seconds_total",]
    assert 0 < busy_seconds < 1.01 * seconds, f"the device was busy for {busy_seconds} s of {seconds} s"
    rate = load.streams * load.tokens / seconds
    measure = f"{name}'s shape, {load.streams} streams of {load.prompt_tokens} tokens in and {load.tokens} out"
    if published_rate:
        rate_row = row(f"{measure}, against TensorRT-LLM on an H100", rate, published_rate, "tokens/s")
    else:
        rate_row = remark(measure, f"{rate:.0f} tokens/s")
    busy_row = row("The device's busy time in that run, against all of it", busy_seconds, seconds, "s", ">= 0.9")
    return [rate_row, busy_row]


def save_without_weights(config, folder):
    """Every token has a text, so that the router has as much to do as for a real model."""
    config.save_pretrained(folder)
    # The loader tells MXFP4 by these names.
    packed_layers = range(config.num_hidden_layers) if hasattr(config, "quantization_config") else []
    names = [f"model.layers.{layer}.mlp.experts.{name}_proj_blocks" for layer in packed_layers for name in EXPERT_PARTS]
    save_file({name: torch.empty(0) for name in names}, folder / "model.safetensors")
    words = {f"t{token}": token for token in range(config.vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="t0"))
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder
