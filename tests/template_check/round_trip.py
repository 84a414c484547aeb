"""Takes one template through a request with tools, the model's reply, and the request that sends the reply back."""

import json
from dataclasses import dataclass, field
from itertools import product

from support.chats import tool
from support.templates import markers_in
from template_check.conversations import CONVERSATIONS, missing_words
from template_check.router import RefusedError, Router, train_tokenizer
from template_check.spelling import QUESTION, Reply, Speller, next_messages, shared_length
from transom.services.router.errors import ApiError
from transom.services.router.text.formats import ReplyFormat
from transom.services.router.text.templates import ChatTemplates

_TEXT = {"type": "string"}
_OPTIONS = {"type": "object", "properties": {"tags": {"type": "array", "items": _TEXT}, "depth": {"type": "number"}}}
TOOLS = [
    tool("run", "W_RUNS", ticket=_TEXT, code=_TEXT, times={"type": "integer"}, dry={"type": "boolean"}),
    tool("look", "W_LOOKS", at=_TEXT, options=_OPTIONS, limit={"type": ["integer", "null"]}),
]
_RUN = ("run", {"ticket": "007", "code": '  if é < 1:\n    say("a")  # W_CODE', "times": 3, "dry": True})
_LOOK = ("look", {"at": "W_SKY", "options": {"tags": ["a", "b"], "depth": 1.5}, "limit": None})

# Each has its reply, and the request's `tool_choice`.
CASES = {
    "an answer": (Reply(content="W_REPLY, it is."), "auto"),
    "a call": (Reply(calls=(_RUN,)), "auto"),
    "a required call": (Reply(calls=(_LOOK,)), "required"),
    "text and a call": (Reply(content="W_WAIT a moment.", calls=(_LOOK,)), "auto"),
    "two calls": (Reply(calls=(_RUN, _LOOK)), "auto"),
    "text and two calls": (Reply(content="W_WAIT a moment.", calls=(_LOOK, _RUN)), "auto"),
}
_THOUGHT = "W_THOUGHT comes first.\nThen a reply."


@dataclass
class Trip:
    """One reply's way there and back."""

    case: str
    is_from_template: bool
    generated: int
    """The characters of the prompt and the reply."""
    reused: int
    """How many of those begin the next prompt."""


@dataclass
class Report:
    reply_format: ReplyFormat
    trips: list[Trip] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


class FaultError(Exception):
    pass


def check_template(source):
    reply_format = ChatTemplates(train_tokenizer(source)).reply_format(has_tools=True)
    report = Report(reply_format)
    spellers = {thinks: Speller(source, reply_format, TOOLS, thinks) for thinks in (True, False)}
    ends = spellers[True].ends
    routers = {"special": Router(source, markers_in(source), ends), "text": Router(source, [], ends)}

    for name, conversation in CONVERSATIONS.items():
        try:
            _check_prompt(routers["special"], *conversation)
        except (FaultError, ApiError) as error:
            report.faults.append(f"{name}: {error}")

    for kind, thinks, case in product(routers, spellers, CASES):
        # In harmony a call ends the turn.
        if reply_format.is_harmony and len(CASES[case][0].calls) > 1:
            continue
        try:
            report.trips.append(_trip(routers[kind], spellers[thinks], case, thinks))
        except (FaultError, RefusedError, ApiError) as error:
            report.faults.append(f"{case}, thinking {'on' if thinks else 'off'}, markers as {kind}: {error}")
    return report


def _check_prompt(router, messages, tools, **fields):
    """Return the request, whose prompt has all that was sent but for past thoughts, which a template may drop."""
    request = router.preprocess(messages=messages, tools=tools, **fields)
    missing = [word for word in missing_words(router.prompt_of(request), messages, tools) if word != "W_THOUGHT"]
    if missing:
        raise FaultError(f"the prompt lacks {', '.join(missing)}")
    return request


def _trip(router, speller, case, thinks):
    reply, tool_choice = CASES[case]
    reply = reply._replace(reasoning=_THOUGHT if speller.has_thought else "")
    reply = speller.in_declared_order(reply)
    effort = "medium" if thinks else "none"
    request = _check_prompt(router, [QUESTION], TOOLS, reasoning_effort=effort, tool_choice=tool_choice)

    spelled = speller.spell(reply)
    tokens = router.tokenizer.encode(spelled.text + spelled.end, add_special_tokens=False)
    whole, streamed = router.generate(request, tokens)
    expected = (reply, "tool_calls" if reply.calls else "stop")
    for way, choice in {"whole": whole, "streamed": streamed}.items():
        if _read(choice) != expected:
            raise FaultError(f"{spelled.text!r} is read, {way}, as {_read(choice)}")

    ids = [call["id"] for call in whole["message"].get("tool_calls", [])]
    messages = [QUESTION, whole["message"], *next_messages(ids)]
    next_prompt = router.prompt_of(_check_prompt(router, messages, TOOLS, reasoning_effort=effort))
    generated = router.prompt_of(request) + spelled.text
    reused = shared_length(generated, next_prompt)
    if len(generated) - reused > speller.least_lost(reply, spelled.text, ids):
        raise FaultError(f"{generated[reused:][:40]!r} comes back as {next_prompt[reused:][:40]!r}")
    return Trip(case, spelled.is_from_template, len(generated), reused)


def _read(choice):
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls", [])]
    calls = tuple((function["name"], _parsed(function["arguments"])) for function in functions)
    return Reply(message.get("reasoning_content", ""), message["content"] or "", calls), choice["finish_reason"]


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
