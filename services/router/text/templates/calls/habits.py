"""What a template does with past calls and their results."""

import json
from dataclasses import dataclass, replace
from string import ascii_lowercase
from typing import Any

from transom.services.router.text.formats import CallFormat
from transom.services.router.text.formats.arguments import PythonArguments
from transom.services.router.text.formats.calls import ID, INDEX
from transom.services.router.text.templates.calls.ids import CallIds, IdStyle
from transom.services.router.text.templates.chat import Message
from transom.services.router.text.templates.probe import (
    ANSWER,
    FOLLOW_UP,
    NONSENSE,
    QUESTION,
    Probe,
    has_words,
    is_understood,
)

_FIRST_FUNCTION = "zqfunctiona"
_FIRST_ARGUMENT = "zqargumenta"
_REMARK = "zqremark"


@dataclass(frozen=True)
class CallHabits:
    """The defaults describe a template that needs no help."""

    id_style: IdStyle = IdStyle.ANY
    takes_text: bool = False
    """It copies arguments that are given as text, so numbers can keep the model's own spelling."""
    shows_calls: bool = True
    shows_several: bool = True
    shows_content: bool = True
    """It writes a reply's content ahead of the calls, where the model did, and however old the reply is."""
    shows_results: bool = True
    needs_answer: bool = False
    """A user's message may not follow a result."""

    def sample(self, call_count: int = 1, **fields: str) -> list[Message]:
        """Make a reply with calls, and their results, as this template takes them."""
        ids = CallIds(self.id_style)
        calls = []
        results = []
        for place, letter in enumerate(ascii_lowercase[:call_count]):
            name = f"zqfunction{letter}"
            arguments = {"city": f"zqargument{letter}"}
            function = {"name": name, "arguments": json.dumps(arguments) if self.takes_text else arguments}
            call: dict[str, Any] = {"type": "function", "function": function}
            call["id"] = ids.next(call, place)
            calls.append(call)
            results.append({"role": "tool", "content": f"zqresult{letter}", "tool_call_id": call["id"], "name": "f"})
        return [{"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


def opening_of(call_format: CallFormat) -> str:
    """Return all that precedes the name of a turn's first call."""
    return call_format.opening + call_format.heads[0]


def speaks(probe: Probe, call_format: CallFormat) -> bool:
    """Tell whether a template writes or describes calls in the format in which replies are going to be read."""
    samples = [CallHabits(IdStyle.SHORT, takes_text).sample() for takes_text in (False, True)]
    written = probe.text(QUESTION) + "".join(probe.text(QUESTION, *sample[:1]) for sample in samples)
    if isinstance(call_format.arguments, PythonArguments):
        return f"{opening_of(call_format)}{_FIRST_FUNCTION}(" in written  # Any template has a bracket.
    return (call_format.trigger or opening_of(call_format)) in written


def learn_call_habits(probe: Probe, call_format: CallFormat) -> CallHabits:
    habits = CallHabits(_id_style(probe, call_format))
    habits = replace(habits, takes_text=_takes_text(probe, habits))
    reply, result = habits.sample()
    text = probe.text(QUESTION, reply)
    shows_content = _shows_content(probe, habits)
    can_splice_content = opening_of(call_format) + _FIRST_FUNCTION in text
    shows_calls = speaks(probe, call_format) and _shows_calls(text, reply) and (shows_content or can_splice_content)
    shows_calls = shows_calls and not _garbles_values(probe, habits, call_format)

    if shows_calls:
        shows_results = probe.shows(QUESTION, reply, result)
    else:
        reply = ANSWER
        shows_results = _knows_results(probe, result)
    reply_with_two = habits.sample(call_count=2)[0]
    return replace(
        habits,
        shows_calls=shows_calls,
        shows_several=not shows_calls or _shows_calls(probe.text(QUESTION, reply_with_two), reply_with_two),
        shows_content=shows_content,
        shows_results=shows_results,
        needs_answer=shows_results and not has_words(probe.text(QUESTION, reply, result, FOLLOW_UP), FOLLOW_UP),
    )


def _shows_calls(text: str, reply: Message) -> bool:
    return has_words(text, [call["function"] for call in reply["tool_calls"]])


def _garbles_values(probe: Probe, habits: CallHabits, call_format: CallFormat) -> bool:
    """Llama 4's pythonic template puts each value in quotes, unescaped. The model would learn that from it."""
    if not isinstance(call_format.arguments, PythonArguments):
        return False
    arguments = {"count": 7, "words": 'a "b"', "flags": [True]}
    reply = habits.sample()[0]
    reply["tool_calls"][0]["function"]["arguments"] = arguments
    return call_format.arguments.write(arguments) not in probe.text(QUESTION, reply)


def _id_style(probe: Probe, call_format: CallFormat) -> IdStyle:
    if INDEX in call_format.call:
        reply = CallHabits().sample()[0]
        reply["tool_calls"][0]["id"] = NONSENSE
        copies_id = NONSENSE in probe.text(QUESTION, reply)
        return IdStyle.NUMBERED if copies_id else IdStyle.NUMBERED_IN_TURN
    takes_any = probe.text(QUESTION, *CallHabits(IdStyle.ANY).sample())
    takes_short = probe.text(QUESTION, *CallHabits(IdStyle.SHORT).sample())
    needs_short = ID in call_format.call or (takes_short and not takes_any)
    return IdStyle.SHORT if needs_short else IdStyle.ANY


def _takes_text(probe: Probe, habits: CallHabits) -> bool:
    """Text must come out as an object would, unless the template cannot write an object as JSON."""
    with_object = replace(habits, takes_text=False).sample()[0]
    with_text = replace(habits, takes_text=True).sample()[0]
    arguments = with_object["tool_calls"][0]["function"]["arguments"]
    from_object = probe.text(QUESTION, with_object)
    from_text = probe.text(QUESTION, with_text)
    fails_on_object = not from_object or repr(arguments) in from_object
    return json.dumps(arguments) in from_text and (fails_on_object or from_text == from_object)


def _shows_content(probe: Probe, habits: CallHabits) -> bool:
    sample = habits.sample(content=_REMARK, reasoning_content="A thought")
    prompts = [probe.text(QUESTION, *sample[:1]), probe.text(QUESTION, *sample, ANSWER, FOLLOW_UP)]
    return all(_FIRST_ARGUMENT in prompt.partition(_REMARK)[2] for prompt in prompts)


def _knows_results(probe: Probe, result: Message) -> bool:
    """A template that writes any role as it comes would show the model one that it has never seen."""
    as_result = probe.text(QUESTION, ANSWER, result)
    as_nonsense = probe.text(QUESTION, ANSWER, result | {"role": NONSENSE})
    return result["content"] in as_result and is_understood("tool", as_result, as_nonsense)
