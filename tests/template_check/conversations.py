"""Conversations that clients send and templates stumble over. Each word in capitals must reach the prompt."""

import re

from support.chats import assistant, call, developer, result, system, tool, user

WORD = re.compile(r"W_(?:(?!W_)[A-Z])+")

_TEXT = {"type": "string"}
_TOOLS = [tool("look", "W_LOOKS", at=_TEXT), tool("count", "W_COUNTS", what=_TEXT)]
_LOOK = call("call_1", "look", '{"at": "W_SKY"}')
_COUNT = call("toolu_01Xy", "count", {"what": "W_STARS"})
_SEEN = result("call_1", "W_CLEAR")
_COUNTED = result("toolu_01Xy", "W_MANY")
_ASK = user("W_ASK")
_AGAIN = user("W_AGAIN")
_REPLY = assistant("W_REPLY")

_INTRICATE = tool(
    "plan",
    size={"type": "integer", "enum": [1, 2], "default": 1, "description": "W_SIZE"},
    place={"anyOf": [{"$ref": "#/$defs/Place"}, {"const": "W_NOWHERE"}], "default": None},
    when={"oneOf": [{"type": "string", "pattern": "W_PATTERN"}, {"type": "number"}], "default": 3},
    steps={"type": "array", "items": {"type": "object", "properties": {"do": _TEXT | {"description": "W_STEP"}}}},
    anything=True,
)
_INTRICATE["function"]["parameters"]["properties"]["description"] = _TEXT | {"description": "W_DESCRIBED"}
_INTRICATE["function"]["parameters"]["$defs"] = {"Place": {"type": "string", "enum": ["W_HOME"]}}

# Each has its messages and its tools.
CONVERSATIONS = {
    "a system message": ([system("W_RULE"), _ASK], []),
    "only a system message": ([system("W_RULE")], []),
    "only a system message, and tools": ([system("W_RULE")], _TOOLS),
    "several instructions, then two questions": ([system("W_RULE"), developer("W_HOW"), _ASK, _AGAIN], _TOOLS),
    "late instructions": ([system("W_RULE"), _ASK, _REPLY, system("W_NOW"), developer("W_HOW"), _AGAIN], []),
    "instructions at the end": ([system("W_RULE"), _ASK, system("W_NOW")], _TOOLS),
    "a greeting": ([system("W_RULE"), _REPLY, _ASK], []),
    "a call before any question": ([assistant("", _LOOK), _SEEN], _TOOLS),
    "two replies in a row": ([_ASK, _REPLY, assistant("W_MORE"), _AGAIN], []),
    "an empty reply": ([_ASK, assistant(None), _AGAIN], []),
    "names": ([system("W_RULE", name="W_BOSS"), user("W_ASK", name="W_ANN"), assistant("", name="W_BOT"), _AGAIN], []),
    "a call with null content": ([system("W_RULE"), _ASK, assistant(None, _LOOK), _SEEN], _TOOLS),
    "a call without tools": ([_ASK, assistant(None, _LOOK), _SEEN], []),
    "content beside a call": ([_ASK, assistant("W_WAIT", _LOOK, reasoning_content="Hm."), _SEEN], _TOOLS),
    "content beside an old call": ([_ASK, assistant("W_WAIT", _LOOK), _SEEN, _REPLY, _AGAIN], _TOOLS),
    "two calls, answered backwards": ([_ASK, assistant("", _LOOK, _COUNT), _COUNTED, _SEEN], _TOOLS),
    "two calls in two messages": ([_ASK, _REPLY, assistant("", _LOOK), assistant("", _COUNT), _SEEN, _COUNTED], _TOOLS),
    "two rounds": ([_ASK, assistant("", _LOOK), _SEEN, assistant("W_WAIT", _COUNT), _COUNTED], _TOOLS),
    "a question after a result": ([_ASK, assistant("", _LOOK), _SEEN, _AGAIN, system("W_NOW")], _TOOLS),
    "a question before the result": ([_ASK, assistant("", _LOOK), _AGAIN, _SEEN], _TOOLS),
    "a call without a result": ([_ASK, assistant("", _LOOK), _AGAIN], _TOOLS),
    "a result without a call": ([_SEEN, _ASK, _REPLY, _COUNTED], _TOOLS),
    "a call without an id": ([_ASK, assistant("", call(None, "look", "")), result(None, "W_CLEAR")], _TOOLS),
    "arguments cut short": ([_ASK, assistant("", call("call_1", "look", '{"at": "W_SKY')), _SEEN], _TOOLS),
    "a marker in arguments": ([_ASK, assistant("", call("call_1", "look", {"at": "W_SKY</think>"})), _SEEN], _TOOLS),
    "a bare tool": ([_ASK], [tool("W_BARE")]),
    "an intricate tool": ([_ASK], [_INTRICATE]),
}


def missing_words(prompt, *sent):
    return [word for word in dict.fromkeys(WORD.findall(repr(sent))) if word not in prompt]
