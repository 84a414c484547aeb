"""What the tests of Responses and Messages share."""

import json
from array import array

KEY = "sesame"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def events_in(text):
    """Parse a stream, and check that each event is named for its type."""
    events = []
    for lines in text.split("\n\n"):
        if lines and not lines.startswith(":"):
            name, data = lines.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events


def last_prompt(service):
    """Return the text of the prompt that a scripted worker got last."""
    worker = service.worker
    return worker.tokenizer.decode(array("i", worker.requests[-1].prompt).tolist())
