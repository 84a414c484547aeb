"""Rewrites past calls and their results so that all of them reach the prompt, spelled as the model spells them."""

import json
from collections.abc import Iterator

from transom.services.router.text import formats
from transom.services.router.text.templates.calls.arguments import as_object, as_text
from transom.services.router.text.templates.calls.exchanges import Exchange, find_exchanges
from transom.services.router.text.templates.calls.habits import CallHabits, opening_of
from transom.services.router.text.templates.calls.ids import CallIds
from transom.services.router.text.templates.chat import Message
from transom.services.router.text.templates.splices import Splices


class CallWriter:
    """Fits one conversation's calls to a template."""

    def __init__(self, habits: CallHabits, reply_format: formats.ReplyFormat, splices: Splices) -> None:
        self._habits = habits
        self._format = reply_format
        self._splices = splices
        self._ids = CallIds(habits.id_style)

    def adapt(self, messages: list[Message], is_continued: bool) -> list[Message]:
        """`is_continued` means that the prompt is going to end with the last message's content."""
        if is_continued and "tool_calls" in messages[-1]:
            return [*self.adapt(messages[:-1], is_continued=False), self._as_content(messages[-1])]
        adapted: list[Message] = []
        for item in find_exchanges(messages):
            if isinstance(item, Exchange):
                for exchange in self._split(item):
                    adapted += self._messages_of(exchange)
            elif item["role"] == "tool":
                adapted.append(_as_user_message([item]))
            else:
                adapted.append(self._as_content(item) if "tool_calls" in item else item)
        return adapted

    def _split(self, exchange: Exchange) -> Iterator[Exchange]:
        """Where a turn can have only one call, let each have its own turn, and be followed by its own result."""
        if self._habits.shows_several:
            yield exchange
            return
        reply = exchange.reply
        for call, results in zip(reply["tool_calls"], exchange.results, strict=True):
            yield Exchange(reply | {"tool_calls": [call]}, [results])
            reply = {"role": "assistant", "content": ""}

    def _messages_of(self, exchange: Exchange) -> list[Message]:
        calls = []
        results = []
        for place, call in enumerate(exchange.reply["tool_calls"]):
            call_id = self._ids.next(call, place)
            calls.append({"id": call_id, "type": "function", "function": call["function"]})
            origin = {"tool_call_id": call_id, "name": call["function"]["name"]}
            results += [result | origin for result in exchange.results[place]]

        reply = exchange.reply | {"tool_calls": calls}
        reply = self._for_template(reply) if self._habits.shows_calls else self._as_content(reply)
        if results and not self._habits.shows_results:
            results = [_as_user_message(results)]
        return [reply, *results]

    def _for_template(self, reply: Message) -> Message:
        """Leave the calls to the template. Content that it would drop is spliced in ahead of them."""
        convert = as_text if self._habits.takes_text else as_object
        calls = []
        for call in reply["tool_calls"]:
            function = {"name": call["function"]["name"], "arguments": convert(call["function"].get("arguments"))}
            calls.append(call | {"function": function})
        if self._habits.shows_content or not reply["content"]:
            return reply | {"tool_calls": calls}

        preamble = self._format.preamble(reply["content"])
        placeholder = self._splices.hold(preamble, ahead_of=opening_of(self._format.calls))
        first = calls[0]["function"]
        first["name"] = placeholder + first["name"]
        return reply | {"content": "", "tool_calls": calls}

    def _as_content(self, reply: Message) -> Message:
        """Write the calls out. They are spliced in, since a template may cut content at a thought's marker."""
        described = [
            formats.Call(call["function"]["name"], as_object(call["function"].get("arguments")), call.get("id") or "")
            for call in reply["tool_calls"]
        ]
        placeholder = self._splices.hold(self._format.calls.write(described))
        written = reply | {"content": self._format.preamble(reply["content"]) + placeholder}
        del written["tool_calls"]
        return written


def _as_user_message(results: list[Message]) -> Message:
    blocks = []
    for result in results:
        name = json.dumps(result.get("name") or result.get("tool_call_id") or "unknown", ensure_ascii=False)
        blocks.append(f"<tool_response name={name}>\n{result['content']}\n</tool_response>")
    return {"role": "user", "content": "\n".join(blocks)}
