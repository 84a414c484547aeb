"""What "right" means: the greedy tokens of Hugging Face's eager float32 model, and its log-probabilities."""

from functools import lru_cache
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

TOLERANCE = 1e-3


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]


def auto_class(config):
    """For these multimodal models, AutoModelForCausalLM has nothing, or only their text half."""
    return AutoModelForImageTextToText if config.model_type in ("llama4", "mistral3") else AutoModelForCausalLM


@lru_cache(maxsize=2)
def reference_model(model):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return auto_class(AutoConfig.from_pretrained(model)).from_pretrained(model, dtype=torch.float32, **eager).eval()


def reference_logprobs(model, prompt, tokens):
    """A row for each of `tokens`: the distribution that it was drawn from."""
    with torch.inference_mode():
        inputs = torch.tensor([[*prompt, *tokens[:-1]]])
        logits = reference_model(str(model))(inputs, use_cache=False).logits
    return logits[0, len(prompt) - 1 :].log_softmax(-1)


def assert_right(model, prompt, answer):
    """Check a greedy answer against the reference, token for token and within TOLERANCE in log-probability."""
    assert answer.tokens, "the answer is empty"
    best = reference_logprobs(model, prompt, answer.tokens).max(-1)
    assert answer.tokens == best.indices.tolist(), f"wrong tokens after a prompt of {len(prompt)}"
    error = (best.values - torch.tensor(answer.logprobs)).abs().max().item()
    assert error < TOLERANCE, f"log-probabilities are off by {error} after a prompt of {len(prompt)}"
