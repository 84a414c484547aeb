"""A whole model with random weights: one decode step, and a request through `transom serve`."""

import torch
import transformers as hf

from gpu_check.setting import row
from support.checkpoints import FULL, SLIDING, byte_tokenizer, random_prompt


def build_model(setting):
    config = hf.Gemma3TextConfig(
        vocab_size=setting.pick(262_144, 300),
        hidden_size=setting.pick(1152, 64),
        intermediate_size=setting.pick(6912, 64),
        num_hidden_layers=setting.pick(26, 2),
        layer_types=setting.pick((([SLIDING] * 5 + [FULL]) * 5)[:26], [SLIDING, FULL]),
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=setting.head_size,
        query_pre_attn_scalar=setting.head_size,
        sliding_window=setting.window,
        max_position_embeddings=32_768,
    )
    torch.manual_seed(0)
    with setting.device:
        hf.AutoModelForCausalLM.from_config(config, dtype=setting.dtype).save_pretrained(setting.folder)
    byte_tokenizer().save_pretrained(setting.folder)
    return []


def time_step(setting):
    from support.pair import Pair

    options = {"device": str(setting.device), "backend": "triton", "dtype": "auto", "tokens_per_block": 32}
    options["no_async_scheduling"] = True
    pair = Pair(setting.folder, kv_cache_size=setting.pick("256MiB", "1MiB"), **options)
    side, length = pair.generation, setting.pick(1024, 20)
    client = pair.submit(random_prompt(length), remote=False)
    pair.run(until=lambda: client.outputs)
    step = side.engine.schedule(0.0)
    # So that it can be repeated, the step takes its token from the host rather than from the last run.
    step.batch.tokens[0] = client.outputs[0].id
    seconds = setting.seconds(lambda: side.runner.run(step), repeats=100)

    assert side.runner.graphs, "no graphs were captured"
    replayed = side.runner.run(step).sampled.row(0, 0)
    side.runner.graphs = None
    launched = side.runner.run(step).sampled.row(0, 0)
    assert abs(replayed.logprob - launched.logprob) < 0.02, f"a graph gives {replayed}, and no graph {launched}"
    weight_bytes = sum(file.stat().st_size for file in setting.folder.glob("*.safetensors"))
    measure = f"Decode step, one stream at {length} tokens, against reading the weights"
    return [row(measure, seconds * 1e3, weight_bytes / setting.bandwidth() * 1e3, "ms", "<= 3")]


def time_request(setting):
    from support.servers import served

    prompt, count = random_prompt(setting.pick(2000, 20)), setting.pick(128, 2)
    options = setting.pick([], ["--device=cpu", "--backend=triton", "--kv-cache-size=1MiB"])
    with served(setting.folder, *options) as service:
        answers = []
        ours = setting.seconds(lambda: answers.append(service.answer(prompt, count)), repeats=3)
        assert all(service.blocks_moved().values()) and not service.failures(), "prefill was not remote"
        assert "could not be captured" not in service.process.output

    model = hf.AutoModelForCausalLM.from_pretrained(setting.folder, dtype=setting.dtype).to(setting.device)
    ids = torch.tensor([prompt], device=setting.device)
    limits = {"min_new_tokens": count, "max_new_tokens": count}
    theirs = setting.seconds(lambda: model.generate(ids, do_sample=False, **limits), repeats=1)

    # 16-bit answers differ from float32's. Ours may do so about as much as transformers' own.
    tokens, logprobs = answers[-1]
    rounded, exact = logprobs_of(model, prompt, tokens), logprobs_of(model.float(), prompt, tokens)
    error, allowed = (torch.tensor(logprobs) - exact).abs().max(), 3 * (rounded - exact).abs().max() + 1e-3
    assert error < allowed, f"log-probabilities are off by {error}, and {allowed} is allowed"
    measure = f"Request of {len(prompt)} tokens in and {count} out, against generate"
    return [row(measure, count / ours, count / theirs, "tokens/s")]


@torch.inference_mode()
def logprobs_of(model, prompt, tokens):
    ids = torch.tensor([prompt + tokens], device=model.device)
    logits = model(ids[:, :-1], logits_to_keep=len(tokens)).logits[0].float()
    return logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0].cpu()
