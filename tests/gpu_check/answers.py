"""Compares a tiny model's answers on the Triton backend with transformers', in float32."""

from support.checkpoints import random_prompt
from support.pair import Pair
from support.reference import assert_right


def check_streams(setting, model, prompt_lengths, max_tokens):
    """The streams decode together after a remote prefill. Three of them leave a row of padding in their graph."""
    pair = Pair(model, device=str(setting.device), backend="triton", max_batch_size=setting.pick(4, 1))
    assert pair.generation.runner.graphs, "no graphs were captured"
    clients = [pair.submit(random_prompt(length), max_tokens=max_tokens) for length in prompt_lengths]
    pair.run()
    for client in clients:
        assert_right(model, client.prompt, client.answer)
