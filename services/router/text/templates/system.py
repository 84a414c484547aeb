"""Finds a place for each system and developer message. Most templates expect one at most, and that at the start."""

from dataclasses import dataclass
from itertools import takewhile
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
_LATE = {"role": "system", "content": "zqlater"}


@dataclass(frozen=True)
class SystemHabits:
    """What a template does with system messages. The defaults describe one that needs no help."""

    knows_developer: bool = False
    shows_first: bool = True
    forgets_first: bool = False
    """It writes that into the last user message, but only if the chat ends there."""
    shows_second: bool = True
    shows_late: bool = True
    shows_late_alone: bool = True
    """It shows a late one at least if there is no other."""
    shows_late_as_reply: bool = True
    """It shows a late one at least where it expects a reply, in a chat whose turns alternate."""

    @classmethod
    def learn(cls, probe: Probe, has_tools: bool) -> Self:
        knows_developer = _knows_role(probe, [], SYSTEM | {"role": "developer"}, [QUESTION])
        others = [_LATE, _LATE | {"role": "developer"}] if knows_developer else [_LATE]
        shows_first = probe.shows(SYSTEM, QUESTION)
        return cls(
            knows_developer=knows_developer,
            shows_first=shows_first,
            forgets_first=shows_first and not probe.shows(SYSTEM, QUESTION, ANSWER),
            shows_second=all(probe.shows(SYSTEM, other, QUESTION) for other in others),
            shows_late=all(_shows_late(probe, other, must_stay=has_tools) for other in others),
            shows_late_alone=all(probe.shows(QUESTION, ANSWER, other, FOLLOW_UP) for other in others),
            shows_late_as_reply=not has_tools and _knows_role(probe, [SYSTEM, QUESTION], _LATE, [FOLLOW_UP]),
        )

    def split(self, messages: list[Message]) -> tuple[list[Message], list[Message]]:
        """Return the system messages that open the chat, and the turns after them, as the template takes them."""
        if not self.knows_developer:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        opening = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
        turns = messages[len(opening) :]
        if not self._shows_all_late(turns, has_opening=bool(opening)):
            # They stay in their places. At the start, each would undo all reuse of KV.
            turns = [_quoted_by_user(turn) if turn["role"] in SYSTEM_ROLES else turn for turn in turns]
        if len(opening) > 1 and not self.shows_second:
            opening = [join_messages(opening)]
        if opening and opening[0]["role"] == "system" and not self.shows_first:
            return [], _said_by_user(opening, turns, place=0)
        return opening, turns

    def join(self, opening: list[Message], turns: list[Message]) -> list[Message]:
        """Put the chat together again."""
        if opening and self.forgets_first and turns and turns[-1]["role"] != "user":
            questions = [place for place, turn in enumerate(turns) if turn["role"] == "user"]
            return _said_by_user(opening, turns, place=max(questions, default=0))
        return opening + turns

    def _shows_all_late(self, turns: list[Message], has_opening: bool) -> bool:
        if self.shows_late:
            return True
        count = has_opening + sum(turn["role"] in SYSTEM_ROLES for turn in turns)
        return (self.shows_late_alone and count == 1) or (self.shows_late_as_reply and _alternate_plainly(turns))


def _knows_role(probe: Probe, before: list[Message], message: Message, after: list[Message]) -> bool:
    with_role = probe.text(*before, message, *after)
    with_nonsense = probe.text(*before, message | {"role": NONSENSE}, *after)
    return has_words(with_role, [before, message]) and is_understood(message["role"], with_role, with_nonsense)


def _shows_late(probe: Probe, message: Message, must_stay: bool) -> bool:
    """Some templates move a late system message to the start, which costs an agent's long conversation all its KV."""
    chat = [SYSTEM, QUESTION, ANSWER, message, FOLLOW_UP]
    stays = message["content"] in probe.text(*chat).partition(ANSWER["content"])[2]
    return probe.shows(*chat) and (stays or not must_stay)


def _alternate_plainly(turns: list[Message]) -> bool:
    """Tell whether every other turn is the user's, and all are just text."""
    is_text = all(turn["content"] and "tool_calls" not in turn for turn in turns)
    has_questions = all(turn["role"] == "user" for turn in turns[::2])
    has_replies = all(turn["role"] in ("assistant", "system") for turn in turns[1::2])
    return is_text and has_questions and has_replies


def _quoted_by_user(message: Message) -> Message:
    return {"role": "user", "content": f"<system>\n{message['content']}\n</system>"}


def _said_by_user(opening: list[Message], turns: list[Message], place: int) -> list[Message]:
    """Put the system messages at the start of the turn at `place`, or before it if that is not the user's."""
    joined = [turn for turn in turns[place : place + 1] if turn["role"] == "user"]
    message = join_messages([*opening, *joined]) | {"role": "user"}
    return [*turns[:place], message, *turns[place + len(joined) :]]
