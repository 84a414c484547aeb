"""What "right" means: the greedy tokens of Hugging Face's eager float32 model, and its log-probabilities."""

from functools import lru_cache
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

TOLERANCE = 1e-3


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]


def auto_class(config):
    """For these multimodal models, AutoModelForCausalLM has nothing, or only their text half."""
    return (
        AutoModelForImageTextToText if config.model_type in ("llama4", "mistral3", "kimi_k25") else AutoModelForCausalLM
    )


def reference_config(model):
    """Kimi K2 is DeepSeek V3, by a name that transformers does not know."""
    raw, _ = PreTrainedConfig.get_config_dict(model)
    if raw["model_type"] == "kimi_k2":
        return AutoConfig.for_model(**raw | {"model_type": "deepseek_v3"})
    return AutoConfig.from_pretrained(model, trust_remote_code=False)


@lru_cache(maxsize=2)
def reference_model(model):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    config = reference_config(model)
    return auto_class(config).from_pretrained(model, config=config, dtype=torch.float32, **eager).eval()


def reference_logprobs(model, prompt, tokens):
    """A row for each of `tokens`: the distribution that it was drawn from."""
    with torch.inference_mode():
        inputs = torch.tensor([[*prompt, *tokens[:-1]]])
        logits = reference_model(str(model))(inputs, use_cache=False).logits
    return logits[0, len(prompt) - 1 :].log_softmax(-1)


def assert_right(model, prompt, answer):
    """Check a greedy answer against the reference, token for token and within TOLERANCE in log-probability."""
    assert answer.tokens, "the answer is empty"
    assert_greedy(reference_logprobs(model, prompt, answer.tokens), prompt, answer)


def assert_greedy(logprobs, prompt, answer):
    best = logprobs.max(-1)
    assert answer.tokens == best.indices.tolist(), f"wrong tokens after a prompt of {len(prompt)}"
    error = (best.values - torch.tensor(answer.logprobs)).abs().max().item()
    assert error < TOLERANCE, f"log-probabilities are off by {error} after a prompt of {len(prompt)}"
