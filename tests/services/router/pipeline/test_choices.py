"""Batches of prompts, and several choices for each."""

import asyncio
from unittest import mock

import pytest

from support.checkpoints import byte_tokenizer
from support.waiting import PATIENCE_SECONDS
from transom.services.router.pipeline.choices import ChoiceRunner


@pytest.mark.parametrize("as_ids", [False, pytest.param(True, marks=pytest.mark.wide)])
def test_a_batch_with_several_choices_is_in_order_and_counts_each_prompt_once(service, as_ids):
    prompts = [byte_tokenizer().encode(text) if as_ids else text for text in ("a", "bcd", "efghijkl")]
    fields = {"n": 3, "temperature": 1.5, "seed": 4, "max_tokens": 9}
    whole = service.complete(prompts, **fields)
    alone = [choice.token_ids for prompt in prompts for choice in service.complete(prompt, **fields).choices]
    assert [(choice.index, choice.token_ids) for choice in whole.choices] == list(enumerate(alone))
    assert len(set(map(tuple, alone))) == 9
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (2 + 4 + 9, 81)

    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = service.complete(prompts, **fields, stream=True, stream_options=options)
    texts = ["".join(chunk.choices[0].text for chunk in chunks if chunk.choices[0].index == i) for i in range(9)]
    assert texts == [choice.text for choice in whole.choices]
    assert [chunk.usage.completion_tokens for chunk in [*chunks, last]] == [*range(1, 82), 81]


def test_more_choices_than_run_at_once_all_finish(service):
    assert len(service.complete([[1], [2], [3]], 1, n=50).choices) == 150
    service.assert_clean()


async def test_a_fault_in_starting_a_choice_fails_the_request():
    job = mock.Mock(**{"generate_request.side_effect": KeyError("our own fault")})
    request, trace = mock.Mock(jobs=[job], n=1, choice_count=1, concurrent_choices=1, logprobs_per_token=0), mock.Mock()
    runner = ChoiceRunner(request, client=None, tokenizer=None, trace=trace, on_first_token=None)
    with pytest.raises(KeyError, match="our own fault"):
        await asyncio.wait_for(anext(runner.deltas(keep_alive_seconds=0)), PATIENCE_SECONDS)
    assert trace.error == (500, None)


def test_all_choices_of_a_request_have_its_priority_and_one_parent(scripted):
    def sent(path, **fields):
        scripted.worker.requests.clear()
        assert scripted.post(path, **fields).is_success
        [(priority, parent_id)] = {(request.priority, request.parent_id) for request in scripted.worker.requests}
        return priority, parent_id

    scripted.worker.script = "Hello"
    assert sent("/v1/completions", prompt="a") == (0, b"")
    priorities, parent_ids = zip(
        sent("/v1/completions", prompt=["a", "b"], priority=-(2**63)),
        sent("/v1/completions", prompt=["a", "b"], n=2),
        sent("/v1/chat/completions", messages=[{"role": "user", "content": "a"}], n=2, priority=7),
        strict=True,
    )
    assert priorities == (-(2**63), 0, 7)
    assert [len(parent_id) for parent_id in set(parent_ids)] == [8, 8, 8]
