"""Gathers a conversation's blocks into the messages that chat templates take."""

from dataclasses import dataclass, field

from transom.services.router.api.bodies import Json
from transom.services.router.api.chat.history import check_past_calls
from transom.services.router.api.limits import MAX_MESSAGES
from transom.services.router.errors import ApiError, LimitError


@dataclass
class _Reply:
    """The blocks of one turn of the assistant's."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def message(self) -> Json:
        message: Json = {"role": "assistant", "content": join_texts(self.texts)}
        if any(self.thoughts):
            message["reasoning_content"] = join_texts(self.thoughts)
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class Transcript:
    """Blocks of the assistant's that follow each other become one message, as the model wrote them in one turn.

    `field_name` is the part of the body that errors blame.
    """

    def __init__(self, field_name: str) -> None:
        self._field_name = field_name
        self._turns: list[Json | _Reply] = []
        self._argument_texts: list[str] = []

    def add_text(self, role: str, text: str) -> None:
        if role == "assistant":
            self._reply().texts.append(text)
        else:
            self._turns.append({"role": role, "content": text})

    def add_thought(self, text: str) -> None:
        self._reply().thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        function = {"name": name, "arguments": arguments}
        self._reply().calls.append({"id": call_id, "type": "function", "function": function})
        self._argument_texts.append(arguments if isinstance(arguments, str) else "")

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def leave_open(self) -> bool:
        """Have the model go on from the assistant's last text. Return whether there is any to go on from."""
        reply = self._reply()
        if reply.calls:
            message = f"{self._field_name}: the conversation ends in a tool call, which needs its result"
            raise ApiError(400, message, self._field_name)
        if any(reply.texts):
            return True
        if any(reply.thoughts):
            message = f"{self._field_name}: the conversation ends in a thought, and only a text can be continued"
            raise ApiError(400, message, self._field_name)
        self._turns.pop()
        return False

    def messages(self) -> list[Json]:
        """Return the messages, unless they are over the limits of a chat."""
        count = len(self._turns)
        if count == 0:
            raise ApiError(400, f"{self._field_name}: the conversation is empty", self._field_name)
        if count > MAX_MESSAGES:
            message = f"{self._field_name}: there are {count} messages and tool results; the limit is {MAX_MESSAGES}"
            raise LimitError(message, self._field_name)
        check_past_calls(self._argument_texts, self._field_name)
        return [turn.message() if isinstance(turn, _Reply) else turn for turn in self._turns]

    def _reply(self) -> _Reply:
        last = self._turns[-1] if self._turns else None
        if not isinstance(last, _Reply):
            last = _Reply()
            self._turns.append(last)
        return last


def join_texts(texts: list[str]) -> str:
    """Join as chat completions joins content parts, so that a conversation has one prompt in every API."""
    return "\n".join(texts)
