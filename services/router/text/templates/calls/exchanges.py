"""Pairs each past call with its results, whatever order and grouping a client sent them in."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from transom.services.router.text.templates.chat import Message, join_messages


@dataclass(frozen=True)
class Exchange:
    """A reply with calls, and for each of those the results, of which there is usually one."""

    reply: Message
    results: list[list[Message]]


def find_exchanges(messages: list[Message]) -> Iterator[Message | Exchange]:
    """Yield the conversation with each reply that has calls as an `Exchange`, followed by what else came in its turn.

    A `tool` message that is yielded by itself answers no call of the reply before it.
    """
    reply = None
    for is_assistant, group in groupby(messages, key=lambda message: message["role"] == "assistant"):
        run = list(group)
        if is_assistant and any("tool_calls" in message for message in run):
            reply = join_messages(run)
        elif reply is None:
            yield from run
        else:
            yield from _answer(reply, run)
            reply = None
    if reply is not None:
        yield from _answer(reply, [])


def _answer(reply: Message, following: list[Message]) -> Iterator[Message | Exchange]:
    """Give each call its results. Those without an id go to the calls without a result, in order."""
    calls = reply["tool_calls"]
    results: list[list[Message]] = [[] for _ in calls]
    # Some clients give all calls the same id.
    places: dict[str | None, deque[int]] = {}
    for place, call in enumerate(calls):
        places.setdefault(call.get("id"), deque()).append(place)

    others = []
    for message in following:
        candidates = places.get(message.get("tool_call_id")) if message["role"] == "tool" else None
        if candidates:
            place = candidates.popleft() if len(candidates) > 1 else candidates[0]
            results[place].append(message)
        else:
            others.append(message)

    unanswered = deque(place for place, found in enumerate(results) if not found)
    rest = []
    for message in others:
        if message["role"] == "tool" and unanswered and _may_answer(message, calls[unanswered[0]]):
            results[unanswered.popleft()].append(message)
        else:
            rest.append(message)
    yield Exchange(reply, results)
    yield from rest


def _may_answer(result: Message, call: Message) -> bool:
    return not result.get("tool_call_id") or not call.get("id")
