"""A CPU reads a step's arrays where they are. These tests take them through buffers instead, as a GPU must."""

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from support.checkpoints import random_prompt
from support.drafts import REPETITIVE, draft_counts, speculating
from support.pair import Pair
from transom.services.engine.execution import model_runner
from transom.services.engine.execution.drafting import runner
from transom.services.engine.execution.drafting.prompt_lookup import PromptLookup
from transom.services.engine.execution.input_buffers import InputBuffers
from transom.services.engine.startup import loading

pytestmark = pytest.mark.wide


def answers_and_draft_counts(pair, **fields):
    prompts = [random_prompt(length, seed=length) for length in (1, 17, 40)]
    clients = [pair.submit(prompt, max_tokens=16, remote=len(prompt) > 20, **fields) for prompt in prompts]
    pair.run()
    assert all(draft_counts(pair.generation))
    return [client.answer for client in clients], draft_counts(pair.generation)


def use_buffers(monkeypatch):
    """What a send replaces is spoilt, even if the new arrays are shorter."""
    send = InputBuffers.send

    def spoiling_send(buffers):
        if buffers._unsent:
            buffers._device[: 1 << 16] = 0
        send(buffers)

    monkeypatch.setattr(InputBuffers, "send", spoiling_send)
    monkeypatch.setattr(InputBuffers, "lend", InputBuffers.place)
    monkeypatch.setattr(model_runner.ModelRunner, "_place", lambda runner, array: runner._inputs.place(array))


@pytest.mark.parametrize(("name", "method"), [("gemma3", "draft_model"), ("qwen3-next", "mtp")])
def test_no_buffer_is_overwritten_before_a_network_has_read_it(drafter_case, monkeypatch, name, method):
    good = drafter_case(name, method)
    in_place = answers_and_draft_counts(good.pair(max_num_tokens=16, max_batch_size=4))
    use_buffers(monkeypatch)
    assert answers_and_draft_counts(good.pair(max_num_tokens=16, max_batch_size=4)) == in_place


def test_no_buffer_is_overwritten_before_prompt_lookup_has_read_it(tiny, monkeypatch):
    def run():
        pair = Pair(tiny("gemma3"), max_num_tokens=16, **speculating(prompt_lookup_min=1))
        return answers_and_draft_counts(pair, temperature=1, sampling=REPETITIVE | {"frequency_penalty": 0.1})

    in_place = run()
    use_buffers(monkeypatch)
    assert run() == in_place


def test_prompt_lookup_reads_nothing_back_from_the_device(tiny, monkeypatch):
    # A meta tensor has no values, so whatever would wait for a GPU raises. The warm-up drafts after chunks and decodes.
    monkeypatch.setattr(loading.devices, "choose_device", lambda *_: torch.device("meta"))
    monkeypatch.setattr(model_runner.LaunchedStep, "wait", lambda _: None)
    monkeypatch.setattr(runner, "copy_to_host", lambda table: table)
    monkeypatch.setattr(runner.PendingOnHost, "__init__", lambda *_: None)
    monkeypatch.setattr(runner.PendingOnHost, "resolve", lambda _, tokens, positions: (tokens, positions))
    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: None)
    propose, proposed = PromptLookup.propose, []
    monkeypatch.setattr(PromptLookup, "propose", lambda *given: proposed.append(propose(*given)) or proposed[-1])
    Pair(tiny("gemma3"), generation={"backend": "triton", "max_batch_size": 2} | speculating())
    assert [(drafts.device.type, drafts.shape) for drafts in proposed] == [("meta", (1, 2))] * 2
