"""Adapters that PEFT writes for a tiny checkpoint, and what "right" means with one: PEFT's own answers."""

import warnings
from functools import lru_cache

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from support.checkpoints import random_prompt
from support.reference import assert_greedy, assert_right, reference_model
from transom.proto.adapters import BASE


def _base_model(model):
    """A copy of its own, since PEFT changes the model that it is given."""
    return reference_model.__wrapped__(str(model))


def linear_layers(model):
    """The names of the modules that PEFT adapts as plain linear layers, the head among them."""
    modules = reference_model(str(model)).named_modules()
    names = [name for name, module in modules if type(module) is torch.nn.Linear]
    # PEFT refuses a Mamba layer's.
    return [name for name in names if not name.endswith("mixer.out_proj")]


def write_adapter(model, folder, seed=0, dtype=torch.float32, **config):
    """`config` is PEFT's LoraConfig. The weights are random, and large enough to change every answer."""
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(_base_model(model), LoraConfig(**defaults | config))
        for name, parameter in adapted.named_parameters():
            if "lora_A" in name or "lora_B" in name:
                noise = torch.randn(parameter.shape, generator=generator) / parameter.shape[-1] ** 0.5
                parameter.data = (0.4 * noise).to(dtype)
        adapted.save_pretrained(folder)
    return folder


@lru_cache(maxsize=4)
def _adapted_model(model, adapter, _version):
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(_base_model(model), adapter).eval()


def adapted_logprobs(model, adapter, prompt, tokens):
    """As `reference_logprobs`, with the adapter that is in that folder now."""
    version = tuple(path.read_bytes() for path in sorted(adapter.glob("adapter_*")))
    with torch.inference_mode():
        inputs = torch.tensor([[*prompt, *tokens[:-1]]])
        logits = _adapted_model(str(model), str(adapter), version)(input_ids=inputs, use_cache=False).logits
    return logits[0, len(prompt) - 1 :].log_softmax(-1)


def assert_right_with(model, adapter, prompt, answer):
    """As `assert_right`."""
    assert answer.tokens, "the answer is empty"
    assert_greedy(adapted_logprobs(model, adapter, prompt, answer.tokens), prompt, answer)


def mixed_answers(server, adapters, max_tokens=6, **fields):
    """Prompts and their answers from a Pair or a Replica, all at once: one for each folder, or for None the base."""
    digests = [BASE if folder is None else server.add_adapter(folder) for folder in adapters]
    clients = [
        server.submit(random_prompt(21 + 9 * index), max_tokens, adapter=digest, **fields)
        for index, digest in enumerate(digests)
    ]
    server.run()
    return [(client.prompt, client.answer) for client in clients]


def assert_all_right(model, adapters, answers):
    for folder, (prompt, answer) in zip(adapters, answers, strict=True):
        if folder is None:
            assert_right(model, prompt, answer)
        else:
            assert_right_with(model, folder, prompt, answer)
