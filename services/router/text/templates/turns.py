"""Fits the order of turns to what a template takes."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Self

from transom.services.router.text.templates.chat import Message, join_messages
from transom.services.router.text.templates.probe import ANSWER, FOLLOW_UP, QUESTION, SYSTEM, Probe, has_words
from transom.services.router.text.templates.system import SystemHabits

# An empty reply would teach the model to end its turn after a result, and some templates raise on one.
_ACKNOWLEDGEMENT = {"role": "assistant", "content": "Noted."}
_SILENT_USER = {"role": "user", "content": ""}


@dataclass(frozen=True)
class TurnHabits:
    """What a template does with roles. The defaults describe one that needs no help."""

    system: SystemHabits = field(default_factory=SystemHabits)
    needs_user: bool = False
    """Without a user's message it raises, or has no place for the system message or the tools."""
    opens_with_user: bool = False
    takes_empty_reply: bool = True
    alternating_roles: frozenset[str] = frozenset()
    """The roles that cannot have two turns in a row."""
    named_roles: frozenset[str] = frozenset()
    """The roles whose `name` can be left to it."""

    @classmethod
    def learn(cls, probe: Probe, has_tools: bool) -> Self:
        system = SystemHabits.learn(probe, has_tools)
        # Llama's template takes whatever comes first for the user's message, if it has tools to put there.
        mistakes_reply = probe.text(ANSWER, QUESTION) == probe.text(ANSWER | {"role": "user"}, QUESTION)
        repeats = {
            "user": [QUESTION, FOLLOW_UP],
            "assistant": [QUESTION, ANSWER, ANSWER | {"content": "zqagain"}, FOLLOW_UP],
        }
        alternating_roles = frozenset(role for role, chat in repeats.items() if not probe.shows(*chat))
        named_roles = frozenset(role for role in ("system", "user", "assistant") if _shows_name(probe, role))
        return cls(
            system=system,
            needs_user=system.shows_first and not has_words(probe.text(SYSTEM), [SYSTEM, probe.tools]),
            opens_with_user=not probe.shows(ANSWER, QUESTION) or (has_tools and mistakes_reply),
            takes_empty_reply=probe.shows(QUESTION, ANSWER | {"content": ""}, FOLLOW_UP),
            alternating_roles=alternating_roles,
            # Turns that are joined would keep only one name.
            named_roles=named_roles - alternating_roles,
        )

    def normalize(self, message: Message) -> Message:
        """Return a message with text for content, a name that will be seen, and no field that is empty."""
        normal = {key: value for key, value in message.items() if value is not None and value != []}
        normal.setdefault("content", "")
        # A result's name is that of its function, which the call shows.
        if normal.get("name") and normal["role"] != "tool" and normal["role"] not in self.named_roles:
            normal["content"] = f"{normal.pop('name')}: {normal['content']}"
        return normal

    def adapt(self, messages: list[Message], needs_answer: bool, is_continued: bool) -> list[Message]:
        """Rearrange a conversation. Wherever possible, more messages then only add to the end of its prompt."""
        opening, turns = self.system.split(messages)
        if not self.takes_empty_reply:
            kept = turns[-1] if is_continued and turns else None
            turns = [turn for turn in turns if turn is kept or not _is_empty_reply(turn)]
        if needs_answer:
            turns = _with_results_acknowledged(turns)
        if self.alternating_roles:
            turns = self._without_repeats(turns)
        if self._lacks_user(turns) or not (opening or turns):
            turns = [_SILENT_USER, *turns]
        return self.system.join(opening, turns)

    def _without_repeats(self, turns: list[Message]) -> list[Message]:
        joined = []
        for role, group in groupby(turns, key=lambda turn: turn["role"]):
            run = list(group)
            must_join = len(run) > 1 and role in self.alternating_roles and "tool_calls" not in run[0]
            joined += [join_messages(run)] if must_join else run
        return joined

    def _lacks_user(self, turns: list[Message]) -> bool:
        if self.opens_with_user and turns and turns[0]["role"] != "user":
            return True
        return self.needs_user and not any(turn["role"] == "user" for turn in turns)


def _shows_name(probe: Probe, role: str) -> bool:
    chat = [SYSTEM, QUESTION, ANSWER, FOLLOW_UP] if role == "system" else [QUESTION, ANSWER, FOLLOW_UP]
    return probe.shows(*[message | {"name": "zqname"} if message["role"] == role else message for message in chat])


def _is_empty_reply(turn: Message) -> bool:
    return turn["role"] == "assistant" and not any(map(turn.get, ("content", "reasoning_content", "tool_calls")))


def _with_results_acknowledged(turns: list[Message]) -> list[Message]:
    acknowledged: list[Message] = []
    for turn in turns:
        is_unanswered = acknowledged and (acknowledged[-1]["role"] == "tool" or "tool_calls" in acknowledged[-1])
        if turn["role"] == "user" and is_unanswered:
            acknowledged.append(_ACKNOWLEDGEMENT)
        acknowledged.append(turn)
    return acknowledged
