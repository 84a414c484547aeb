"""Where a choice's text ends."""

import pytest


@pytest.mark.parametrize(
    ("script", "fields", "text", "finish"),
    [
        ("Hello wonderful world", {"stop": "der"}, "Hello won", "stop"),
        ("Hello wonderful world", {"stop": ["x", "", "lo wo"]}, "Hel", "stop"),
        ("Hello wonderful world", {"stop": ["wonderful w", "nd"]}, "Hello wo", "stop"),
        ("Hello wonderful world", {"stop": "ful world", "max_tokens": 2}, "Hello wonderful", "length"),
        ("Hello wonderful world", {"stop": "worlds"}, "Hello wonderful world", "stop"),
        ("one two one two one", {"stop": " two", "extra_body": {"min_tokens": 2}}, "one two one", "stop"),
        ("a 𓀀 日本 🙂 b", {}, "a 𓀀 日本 🙂 b", "stop"),
        ("a 𓀀 日本 🙂 b", {"stop": "本"}, "a 𓀀 日", "stop"),
    ],
)
def test_a_stream_and_a_whole_reply_stop_alike(scripted, script, fields, text, finish):
    scripted.worker.script = script
    fields = {"max_tokens": 50} | fields
    [choice] = scripted.complete("Say:", **fields).choices
    assert (choice.text, choice.finish_reason) == (text, finish)
    chunks = [chunk.choices[0] for chunk in scripted.complete("Say:", **fields, stream=True)]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (text, finish)
