"""Gathers a conversation's blocks into the messages that chat templates take."""

from dataclasses import dataclass, field

from transom.services.router.api.bodies import Json
from transom.services.router.api.chat.history import check_past_calls
from transom.services.router.api.limits import MAX_MESSAGES
from transom.services.router.errors import ApiError, LimitError
from transom.services.router.text.templates import Chat, Content

# As between the content parts of a chat completion, so that a conversation has one prompt in every API.
_SEPARATOR = "\n"


@dataclass
class _Reply:
    """The blocks of one turn of the assistant's."""

    thoughts: list[str] = field(default_factory=list)
    text_pieces: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    is_unfinished: bool = False
    """Whatever text comes next goes on from the last one, maybe in the middle of a word."""

    def add_text(self, text: str) -> None:
        if text:
            needs_separator = self.text_pieces and not self.is_unfinished
            self.text_pieces += [_SEPARATOR, text] if needs_separator else [text]
        self.is_unfinished = False

    def message(self) -> Json:
        message: Json = {"role": "assistant", "content": "".join(self.text_pieces)}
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

    def add_content(self, role: str, content: Content) -> None:
        if role != "assistant":
            self._turns.append({"role": role, "content": content})
        elif isinstance(content, str):
            self._reply().add_text(content)
        else:
            message = f"{self._field_name}: an image in a message of the assistant's is not supported"
            raise ApiError(400, message, self._field_name)

    def add_thought(self, text: str) -> None:
        reply = self._reply()
        reply.thoughts.append(text)
        reply.is_unfinished = False

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        function = {"name": name, "arguments": arguments}
        reply = self._reply()
        reply.calls.append({"id": call_id, "type": "function", "function": function})
        reply.is_unfinished = False
        self._argument_texts.append(arguments if isinstance(arguments, str) else "")

    def add_result(self, call_id: str, content: Content) -> None:
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def leave_unfinished(self) -> None:
        """Let the assistant's next text go on from its last. If nothing follows, the model is to write that text."""
        self._reply().is_unfinished = True

    def to_chat(self) -> Chat:
        is_continued = self._prepare_to_continue()
        return Chat(messages=self._messages(), continue_final_message=is_continued)

    def _prepare_to_continue(self) -> bool:
        """Tell whether the model is to go on from a text. An unfinished reply that has not begun is taken away."""
        reply = self._turns[-1] if self._turns else None
        if not isinstance(reply, _Reply) or not reply.is_unfinished:
            return False
        if reply.calls:
            message = f"{self._field_name}: the conversation ends in a tool call, which needs its result"
            raise ApiError(400, message, self._field_name)
        if reply.text_pieces:
            return True
        if any(reply.thoughts):
            message = f"{self._field_name}: the conversation ends in a thought, and only a text can be continued"
            raise ApiError(400, message, self._field_name)
        self._turns.pop()
        return False

    def _messages(self) -> list[Json]:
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
    return _SEPARATOR.join(texts)
