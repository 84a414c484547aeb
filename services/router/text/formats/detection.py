"""Finds the format of a model's replies by having its chat template write some."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any

from transom import TransomError
from transom.services.router.text.formats import harmony
from transom.services.router.text.formats.calls import Call, CallFormat
from transom.services.router.text.formats.families import CALL_FORMATS, HERMES, THOUGHT_FORMATS
from transom.services.router.text.formats.thoughts import Stage, ThoughtFormat

Render = Callable[..., str]
"""Runs a template as it is, given the messages, the tools or None, and its other variables by name."""

_QUESTION = {"role": "user", "content": "Question"}
_THOUGHT = "Pondering"
_ANSWER = "Solution"
_CALL = Call("probe", {"key": "value"}, "a1b2c3d4e")
# Some of Kimi's templates write a call's id and not its name, which they expect the id to have.
_NUMBERED_ID = f"functions.{_CALL.name}:0"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": _CALL.name, "description": "Probes", "parameters": _PARAMETERS}}


@dataclass(frozen=True)
class ReplyFormat:
    """How a model writes its replies."""

    thought: ThoughtFormat | None
    calls: CallFormat
    splits_thought: bool = True
    """If not, a thought is content like any other, markers and all."""

    @property
    def is_harmony(self) -> bool:
        return self.calls == harmony.CALLS

    def stage_after(self, prompt: str, continued: str | None) -> Stage:
        """Tell where a prompt leaves the model. `continued` is the text of the message that it goes on with."""
        if self.is_harmony:
            return harmony.stage_after(prompt, continued)
        if self.thought is None or not self.splits_thought:
            return Stage.ANSWERING
        return self.thought.stage_after(prompt, continued)

    def preamble(self, content: str) -> str:
        """Write content as the model does when calls follow it."""
        if not content:
            return ""
        if self.is_harmony:
            return f"{harmony.COMMENTARY_HEADER}{content}{harmony.END}{harmony.ASSISTANT}"
        return content + self.calls.lead


def detect_format(render: Render, reasoning_parser: str = "auto", tool_call_parser: str = "auto") -> ReplyFormat:
    """Return the format that the two flags name, and go by the template where they do not.

    A template that shows calls in no known format gets Hermes's, which models learn most easily from instructions.
    """
    thought = THOUGHT_FORMATS.get(reasoning_parser) or _find_thought_format(render)
    if tool_call_parser != "auto":
        named = CALL_FORMATS[tool_call_parser]
        calls = _find_call_format(render, named) or named[0]
    elif thought == harmony.THOUGHT:
        calls = harmony.CALLS
    else:
        calls = _find_call_format(render, chain.from_iterable(CALL_FORMATS.values())) or HERMES

    if calls == harmony.CALLS and reasoning_parser not in THOUGHT_FORMATS:
        thought = harmony.THOUGHT
    if (calls == harmony.CALLS) != (thought == harmony.THOUGHT):
        flags = f"--reasoning-parser {reasoning_parser} and --tool-call-parser {tool_call_parser}"
        raise TransomError(f"{flags} do not go together here: harmony is the format of both or of neither")
    return ReplyFormat(thought, calls, splits_thought=reasoning_parser != "none")


def _find_thought_format(render: Render) -> ThoughtFormat | None:
    """A template knows a format if it writes its markers, or takes a thought in them out of the history."""
    prompts = [
        _attempt(render, [_QUESTION], add_generation_prompt=True, enable_thinking=thinks, thinking=thinks)
        for thinks in (True, False)
    ]
    if prompts[0].endswith(harmony.ASSISTANT):
        return harmony.THOUGHT

    parts = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _ANSWER}]
    turns: list[dict[str, Any]] = [
        {"content": _ANSWER, "reasoning_content": _THOUGHT},
        {"content": parts},
        {"content": "", "reasoning_content": _THOUGHT, "tool_calls": [_tool_call(_CALL.arguments)]},
    ]
    written = "".join(prompts + [_attempt(render, [_QUESTION, {"role": "assistant"} | turn]) for turn in turns])
    for candidate in dict.fromkeys(THOUGHT_FORMATS.values()):
        if candidate.opening in written or candidate.closing in written or _drops_thought(render, candidate):
            return candidate
    return None


def _drops_thought(render: Render, candidate: ThoughtFormat) -> bool:
    reply = {"role": "assistant", "content": candidate.write(_THOUGHT) + _ANSWER}
    written = _attempt(render, [_QUESTION, reply, _QUESTION])
    return _ANSWER in written and _THOUGHT not in written


def _find_call_format(render: Render, candidates: Iterable[CallFormat]) -> CallFormat | None:
    """Return the format in which the template writes a call, but for white space."""
    # Some templates show calls only if the content is null, and some want the arguments as text.
    spellings: list[Any] = [_CALL.arguments, json.dumps(_CALL.arguments)]
    calls = [_tool_call(given) | {"id": call_id} for given, call_id in product(spellings, [_CALL.id, _NUMBERED_ID])]
    turns = [
        {"role": "assistant", "content": content, "tool_calls": [call]} for content in ("", None) for call in calls
    ]
    written = _without_space("".join(_attempt(render, [_QUESTION, turn], [_TOOL]) for turn in turns))
    for candidate in candidates:
        # DeepSeek R1's template leaves a single call's section open.
        expected = replace(candidate, closing="").write([_CALL])
        if _without_space(expected) in written:
            return candidate
    return None


def _tool_call(arguments: dict[str, Any] | str) -> dict[str, Any]:
    return {"id": _CALL.id, "type": "function", "function": {"name": _CALL.name, "arguments": arguments}}


def _attempt(render: Render, messages: list[Any], tools: list[Any] | None = None, **variables: bool) -> str:
    try:
        return render(messages, tools, **{"add_generation_prompt": False} | variables)
    except Exception:  # a template is a program, and fails in any way on data that it did not expect
        return ""


def _without_space(text: str) -> str:
    return "".join(text.split())
