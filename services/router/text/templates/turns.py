"""Fits roles, and the order of turns, to what a template takes."""

from dataclasses import dataclass
from itertools import cycle, groupby, takewhile
from typing import Self

from transom.services.router.text.templates.chat import Message, join_messages
from transom.services.router.text.templates.probe import (
    ANSWER,
    FOLLOW_UP,
    NONSENSE,
    QUESTION,
    SYSTEM,
    Probe,
    has_words,
    is_understood,
)

SYSTEM_ROLES = ("system", "developer")
# An empty reply would teach the model to end its turn after a result, and some templates raise on one.
_ACKNOWLEDGEMENT = {"role": "assistant", "content": "Noted."}
_SILENT_USER = {"role": "user", "content": ""}


@dataclass(frozen=True)
class TurnHabits:
    """What a template does with roles. The defaults describe one that needs no help."""

    knows_developer: bool = False
    shows_system: bool = True
    forgets_system: bool = False
    """It writes the system message into the last user message, but only if the chat ends there."""
    shows_second_system: bool = True
    shows_late_system: bool = True
    shows_only_system_late: bool = True
    """It shows a late system message at least if there is no other."""
    shows_system_as_reply: bool = True
    """It shows one at least where it expects a reply, in a chat whose turns alternate."""
    needs_user: bool = False
    """Without a user's message it raises, or has no place for the system message or the tools."""
    opens_with_user: bool = False
    takes_empty_reply: bool = True
    alternating_roles: frozenset[str] = frozenset()
    """The roles that cannot have two turns in a row."""
    named_roles: frozenset[str] = frozenset()
    """The roles whose `name` it shows."""

    @classmethod
    def learn(cls, probe: Probe, has_tools: bool) -> Self:
        as_developer = probe.text(SYSTEM | {"role": "developer"}, QUESTION)
        as_nonsense = probe.text(SYSTEM | {"role": NONSENSE}, QUESTION)
        knows_developer = SYSTEM["content"] in as_developer and is_understood("developer", as_developer, as_nonsense)
        later = [{"role": role, "content": "zqlater"} for role in (SYSTEM_ROLES if knows_developer else ["system"])]
        shows_system = probe.shows(SYSTEM, QUESTION)
        # Llama's template takes whatever comes first for the user's message, if it has tools to put there.
        mistakes_reply = probe.text(ANSWER, QUESTION) == probe.text(ANSWER | {"role": "user"}, QUESTION)
        repeats = {
            "user": [QUESTION, FOLLOW_UP],
            "assistant": [QUESTION, ANSWER, ANSWER | {"content": "zqagain"}, FOLLOW_UP],
        }
        return cls(
            knows_developer=knows_developer,
            shows_system=shows_system,
            forgets_system=shows_system and not probe.shows(SYSTEM, QUESTION, ANSWER),
            shows_second_system=all(probe.shows(SYSTEM, each, QUESTION) for each in later),
            shows_late_system=all(_shows_late(probe, each, must_stay=has_tools) for each in later),
            shows_only_system_late=all(probe.shows(QUESTION, ANSWER, each, FOLLOW_UP) for each in later),
            shows_system_as_reply=not has_tools and _knows_system_as_reply(probe),
            needs_user=shows_system and not has_words(probe.text(SYSTEM), [SYSTEM, probe.tools]),
            opens_with_user=not probe.shows(ANSWER, QUESTION) or (has_tools and mistakes_reply),
            takes_empty_reply=probe.shows(QUESTION, ANSWER | {"content": ""}, FOLLOW_UP),
            alternating_roles=frozenset(role for role, chat in repeats.items() if not probe.shows(*chat)),
            named_roles=frozenset(role for role in ("system", "user", "assistant") if _shows_name(probe, role)),
        )

    def normalize(self, message: Message) -> Message:
        """Return a message with a role that the template knows, text for content, and no field that is empty."""
        normal = {key: value for key, value in message.items() if value is not None and value != []}
        normal.setdefault("content", "")
        role = normal["role"]
        if role == "developer" and not self.knows_developer:
            role = normal["role"] = "system"
        # A result's name is that of its function, which the call shows.
        is_name_hidden = role != "tool" and (role not in self.named_roles or role in self.alternating_roles)
        if is_name_hidden and normal.get("name"):
            normal["content"] = f"{normal.pop('name')}: {normal['content']}"
        return normal

    def adapt(self, messages: list[Message], needs_answer: bool, is_continued: bool) -> list[Message]:
        """Rearrange a conversation. Wherever possible, more messages then only add to the end of its prompt."""
        opening = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
        turns = self._without_late_system(messages[len(opening) :], has_opening=bool(opening))
        if len(opening) > 1 and not self.shows_second_system:
            opening = [join_messages(opening)]
        if opening and opening[0]["role"] == "system" and not self.shows_system:
            turns = _said_by_user(opening, turns, place=0)
            opening = []

        if not self.takes_empty_reply:
            kept = turns[-1] if is_continued and turns else None
            turns = [turn for turn in turns if turn is kept or not _is_empty_reply(turn)]
        if needs_answer:
            turns = _with_results_acknowledged(turns)
        if self.alternating_roles:
            turns = self._without_repeats(turns)
        if self._lacks_user(turns) or not (opening or turns):
            turns = [_SILENT_USER, *turns]

        if opening and self.forgets_system and turns and turns[-1]["role"] != "user":
            questions = [place for place, turn in enumerate(turns) if turn["role"] == "user"]
            return _said_by_user(opening, turns, place=max(questions, default=0))
        return opening + turns

    def _without_late_system(self, turns: list[Message], has_opening: bool) -> list[Message]:
        """A late system message stays in its place, as the user's. At the start it would undo all reuse of KV."""
        if self.shows_late_system:
            return turns
        count = has_opening + sum(turn["role"] in SYSTEM_ROLES for turn in turns)
        if count == 1 and self.shows_only_system_late:
            return turns
        if self.shows_system_as_reply and all(map(_is_plain_turn, turns, cycle([("user",), ("assistant", "system")]))):
            return turns
        return [_quoted_by_user(turn) if turn["role"] in SYSTEM_ROLES else turn for turn in turns]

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


def _shows_late(probe: Probe, message: Message, must_stay: bool) -> bool:
    """Some templates move a late system message to the start, which costs an agent's long conversation all its KV."""
    chat = [SYSTEM, QUESTION, ANSWER, message, FOLLOW_UP]
    stays = message["content"] in probe.text(*chat).partition(ANSWER["content"])[2]
    return probe.shows(*chat) and (stays or not must_stay)


def _knows_system_as_reply(probe: Probe) -> bool:
    late = {"role": "system", "content": "zqlater"}
    as_system = probe.text(SYSTEM, QUESTION, late, FOLLOW_UP)
    as_nonsense = probe.text(SYSTEM, QUESTION, late | {"role": NONSENSE}, FOLLOW_UP)
    return has_words(as_system, [SYSTEM, late]) and is_understood("system", as_system, as_nonsense)


def _is_plain_turn(turn: Message, roles: tuple[str, ...]) -> bool:
    return turn["role"] in roles and bool(turn["content"]) and "tool_calls" not in turn


def _shows_name(probe: Probe, role: str) -> bool:
    chat = [SYSTEM, QUESTION, ANSWER, FOLLOW_UP] if role == "system" else [QUESTION, ANSWER, FOLLOW_UP]
    return probe.shows(*[message | {"name": "zqname"} if message["role"] == role else message for message in chat])


def _is_empty_reply(turn: Message) -> bool:
    return turn["role"] == "assistant" and not any(map(turn.get, ("content", "reasoning_content", "tool_calls")))


def _quoted_by_user(message: Message) -> Message:
    return {"role": "user", "content": f"<system>\n{message['content']}\n</system>"}


def _said_by_user(opening: list[Message], turns: list[Message], place: int) -> list[Message]:
    """Put the system messages at the start of the turn at `place`, or before it if that is not the user's."""
    joined = [turn for turn in turns[place : place + 1] if turn["role"] == "user"]
    message = join_messages([_SILENT_USER, *opening, *joined])
    return [*turns[:place], message, *turns[place + len(joined) :]]


def _with_results_acknowledged(turns: list[Message]) -> list[Message]:
    acknowledged: list[Message] = []
    for turn in turns:
        is_unanswered = acknowledged and (acknowledged[-1]["role"] == "tool" or "tool_calls" in acknowledged[-1])
        if turn["role"] == "user" and is_unanswered:
            acknowledged.append(_ACKNOWLEDGEMENT)
        acknowledged.append(turn)
    return acknowledged
