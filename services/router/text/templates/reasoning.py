"""Hands a template the past thoughts, the reasoning effort and the verbosity, in the terms that it has."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, get_args

from transom.services.router.text.formats import ThoughtFormat
from transom.services.router.text.formats.thoughts import Stage
from transom.services.router.text.templates.chat import Chat, Message, ReasoningEffort, Verbosity
from transom.services.router.text.templates.probe import (
    ANSWER,
    FOLLOW_UP,
    NONSENSE,
    QUESTION,
    Probe,
    is_understood,
)
from transom.services.router.text.templates.splices import Splices

ThoughtPlacer = Callable[[Message, str], Message]
"""Returns a reply with a thought in one of the places where templates look for it."""

_THOUGHT = "zqthought"
_BLANK_THOUGHT = "\n"
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought")
_SWITCHES = ("enable_thinking", "thinking")
_OFF_WORD = " /no_think"
_EFFORTS: tuple[str, ...] = get_args(ReasoningEffort)
_VERBOSITIES: tuple[str, ...] = get_args(Verbosity)
_USUAL_LEVELS = ("low", "medium", "high")


@dataclass(frozen=True)
class ReasoningHabits:
    """What a template knows of thinking. The defaults describe one that knows nothing."""

    switches: tuple[str, ...] = ()
    """The variables that turn thinking on and off."""
    efforts: tuple[str, ...] = ()
    verbosities: tuple[str, ...] = ()
    place_thought: ThoughtPlacer | None = None
    needs_blank_thought: bool = False
    """With thinking off its prompt has an empty thought, which it writes again only for a reply that has a thought."""
    needs_off_word: bool = False
    """It has no switch of its own, but thinks unless a message has `/no_think`."""

    @classmethod
    def learn(cls, probe: Probe, thought_format: ThoughtFormat | None, exchange: list[Message]) -> Self:
        """`exchange` is a reply with a call and its result, since some templates show thoughts only there."""
        switches = tuple(name for name in _SWITCHES if _is_switch(probe, name))
        place_thought = _find_placer(probe, thought_format, exchange, dict.fromkeys(switches, True))
        needs_off_word = not switches and _heeds_off_word(probe, thought_format)
        return cls(
            switches=_SWITCHES if needs_off_word else switches,
            needs_off_word=needs_off_word,
            efforts=_find_levels(probe, "reasoning_effort", _EFFORTS),
            verbosities=_find_levels(probe, "verbosity", _VERBOSITIES),
            place_thought=place_thought,
            needs_blank_thought=place_thought is not None and _needs_blank(probe, place_thought, exchange, switches),
        )

    def variables(self, chat: Chat) -> dict[str, Any]:
        """Return the template's variables. Those that the client has set itself count for more."""
        variables: dict[str, Any] = {}
        effort = chat.reasoning_effort
        thinks = _wish_to_think(chat)
        if thinks is not None and chat.template_kwargs.keys().isdisjoint(self.switches):
            variables = dict.fromkeys(self.switches, thinks)
        if effort and self.efforts:
            # To think a little is nearer to thinking much than to not thinking.
            thinking_efforts = [each for each in self.efforts if each != "none"]
            candidates = self.efforts if effort == "none" else tuple(thinking_efforts)
            variables["reasoning_effort"] = _nearest(effort, candidates or self.efforts, _EFFORTS)
        if chat.verbosity and self.verbosities:
            variables["verbosity"] = _nearest(chat.verbosity, self.verbosities, _VERBOSITIES)
        return variables | chat.template_kwargs

    def adapt(self, messages: list[Message], variables: dict[str, Any]) -> list[Message]:
        """Move each reply's thought to where the template reads it, and turn thinking off in words if need be."""
        is_off = any(variables.get(switch) is False for switch in self.switches)
        if is_off and self.needs_off_word:
            messages = _with_off_word(messages)
        if self.place_thought is None:
            return messages
        blank = _BLANK_THOUGHT if is_off and self.needs_blank_thought else None
        adapted = []
        for message in messages:
            thought = message.get("reasoning_content") or (blank if "tool_calls" in message else None)
            has_thought = thought is not None and message["role"] == "assistant"
            adapted.append(self.place_thought(message, str(thought)) if has_thought else message)
        return adapted


def _wish_to_think(chat: Chat) -> bool | None:
    """Clients often set a switch that the template lacks, such as `enable_thinking` for Kimi's `thinking`."""
    for name in _SWITCHES:
        if isinstance(value := chat.template_kwargs.get(name), bool):
            return value
    return chat.reasoning_effort != "none" if chat.reasoning_effort else None


def with_whole_content(message: Message, thought_format: ThoughtFormat, splices: Splices) -> Message:
    """Hide a closing marker in the content of a reply whose thought is apart. Templates drop all that precedes it."""
    before, marker, after = message["content"].rpartition(thought_format.closing)
    if not marker or not message.get("reasoning_content"):
        return message
    return message | {"content": splices.hold(before + marker) + after}


def _in_field(field: str, reply: Message, thought: str) -> Message:
    return reply | {field: thought}


def _in_part(reply: Message, thought: str) -> Message:
    parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": reply["content"]}]
    return reply | {"content": parts}


def _in_content(thought_format: ThoughtFormat, reply: Message, thought: str) -> Message:
    blank_line = thought_format.padding * 2
    return reply | {"content": thought_format.write(thought) + blank_line + reply["content"]}


def _find_placer(
    probe: Probe, thought_format: ThoughtFormat | None, exchange: list[Message], variables: dict[str, bool]
) -> ThoughtPlacer | None:
    placers: list[ThoughtPlacer] = [partial(_in_field, field) for field in _THOUGHT_FIELDS]
    for place in [*placers, _in_part]:
        for reply, *results in (exchange, [ANSWER]):
            text = probe.text(QUESTION, place(reply, _THOUGHT), *results, add_generation_prompt=False, **variables)
            # A template that expects text may print a list of parts as Python does.
            if _THOUGHT in text and repr(_THOUGHT) not in text:
                return place
    if thought_format is None:
        return None
    inline = partial(_in_content, thought_format)
    reply, *results = exchange
    text = probe.text(QUESTION, inline(reply, _THOUGHT), *results, add_generation_prompt=False, **variables)
    # DeepSeek V3.1's template has already written an empty thought, and ours would be a second.
    is_kept_with_call = _THOUGHT in text and text.partition(QUESTION["content"])[2].count(thought_format.closing) == 1
    # One that always cuts thoughts out of the content means the model not to see them.
    is_kept = is_kept_with_call or probe.shows(QUESTION, inline(ANSWER, _THOUGHT), FOLLOW_UP, **variables)
    return inline if is_kept else None


def _needs_blank(probe: Probe, place: ThoughtPlacer, exchange: list[Message], switches: tuple[str, ...]) -> bool:
    off = dict.fromkeys(switches, False)
    reply, *results = exchange
    prompt = probe.text(QUESTION, **off)
    without_thought = probe.text(QUESTION, reply, *results, **off)
    with_blank = probe.text(QUESTION, place(reply, _BLANK_THOUGHT), *results, **off)
    return with_blank.startswith(prompt) and not without_thought.startswith(prompt)


def _heeds_off_word(probe: Probe, thought_format: ThoughtFormat | None) -> bool:
    if thought_format is None:
        return False
    prompts = [probe.text(QUESTION), probe.text(*_with_off_word([QUESTION]))]
    return [thought_format.stage_after(prompt, None) for prompt in prompts] == [Stage.THINKING, Stage.ANSWERING]


def _with_off_word(messages: list[Message]) -> list[Message]:
    """Put it in the last message that a template looks at, where it overrules any earlier word."""
    places = [place for place, message in enumerate(messages) if message["role"] in ("system", "user")]
    return [
        message | {"content": message["content"] + _OFF_WORD} if place in places[-1:] else message
        for place, message in enumerate(messages)
    ]


def _is_switch(probe: Probe, name: str) -> bool:
    on, off = (probe.text(QUESTION, **{name: value}) for value in (True, False))
    return bool(on and off) and on != off


def _find_levels(probe: Probe, variable: str, scale: tuple[str, ...]) -> tuple[str, ...]:
    """List the values of a variable that a template has. One that copies any word is taken to have the usual three."""
    prompts = {level: probe.text(QUESTION, **{variable: level}) for level in scale}
    if len(set(prompts.values())) == 1:
        return ()
    with_nonsense = probe.text(QUESTION, **{variable: NONSENSE})
    accepted = [level for level in scale if prompts[level]]
    # GLM-5.2's template takes any word but `high` for `max`, and says so. It must not be given `low`.
    fallbacks = [level for level in accepted if prompts[level] == with_nonsense]
    named = [level for level in fallbacks if _is_named_only_in(with_nonsense, level, prompts.values())]
    if named:
        return tuple(level for level in accepted if level in named or level not in fallbacks)
    return tuple(
        level for level in accepted if level in _USUAL_LEVELS or is_understood(level, prompts[level], with_nonsense)
    )


def _is_named_only_in(prompt: str, level: str, prompts: Iterable[str]) -> bool:
    word = re.compile(rf"\b{level}\b", re.IGNORECASE)
    return {each for each in prompts if word.search(each)} == {prompt}


def _nearest(wanted: str, levels: tuple[str, ...], scale: tuple[str, ...]) -> str:
    """Of two that are equally near, take the higher."""
    return min(reversed(levels), key=lambda level: abs(scale.index(level) - scale.index(wanted)))
