"""How deltas become blocks, in the cases that a script cannot be sure to bring about."""

import asyncio
from types import SimpleNamespace

import pytest

from support.block_apis import events_in
from transom.services.router.api.anthropic.reply import MessageReply
from transom.services.router.pipeline.postprocess import ChoiceDelta
from transom.services.router.text.parsers.tool_calls import ToolCallDelta


def delta(text="", **fields):
    return ChoiceDelta(0, text, token_id=1, tokens=(), reused_tokens=0, **fields)


async def streamed(deltas, keep_alive_seconds=0.0):
    async def batches():
        for each in deltas:
            await asyncio.sleep(keep_alive_seconds)
            yield [each]

    options = SimpleNamespace(is_streamed=True)
    request = SimpleNamespace(jobs=[], n=1, choice_count=1, reply=options, omits_thoughts=True)
    reply = MessageReply(request, SimpleNamespace(name="tiny"), keep_alive_seconds)
    return b"".join([chunk async for chunk in reply.events(batches())]).decode()


async def test_one_token_can_end_a_call_and_begin_a_text_and_another_call():
    first = delta(calls=[ToolCallDelta(0, "a", '{"x": 1', id="ownId1234")])
    second = delta("And", calls=[ToolCallDelta(0, None, "}"), ToolCallDelta(1, "b", "{}")], finish="tool_calls")
    events = events_in(await streamed([first, second]))
    pieces = [(event["index"], *event["delta"].values()) for event in events if event["type"] == "content_block_delta"]
    assert pieces == [
        (0, "input_json_delta", '{"x": 1'),
        (0, "input_json_delta", "}"),
        (1, "text_delta", "And"),
        (2, "input_json_delta", "{}"),
    ]
    assert events[1]["content_block"]["id"] == "ownId1234"


@pytest.mark.parametrize(("keep_alive_seconds", "comments"), [(0.01, 3), (0, 0)])
async def test_a_thought_that_is_not_shown_leaves_no_silence(keep_alive_seconds, comments):
    deltas = [*[delta(reasoning="Hm")] * 4, delta("Yes", finish="stop")]
    assert (await streamed(deltas, keep_alive_seconds)).count(": keep-alive") == comments
