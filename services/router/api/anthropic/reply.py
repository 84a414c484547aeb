"""The message object, and the events that build it up in a stream."""

import uuid

from pydantic_core import from_json, to_json

from transom.services.router.api.anthropic.errors import error_body
from transom.services.router.api.anthropic.translate import PreprocessedMessage
from transom.services.router.api.blocks.packed_thoughts import pack_thought
from transom.services.router.api.blocks.reply import Block, BlockReply
from transom.services.router.api.bodies import Json
from transom.services.router.errors import ApiError
from transom.services.router.pipeline.served_model import ServedModel

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# For each kind of block, the type of its deltas and the key of their text.
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    """Each block is one of the message's `content`."""

    def __init__(self, request: PreprocessedMessage, model: ServedModel, keep_alive_seconds: float) -> None:
        super().__init__(request, keep_alive_seconds)
        self._omits_thoughts = request.omits_thoughts
        self._header = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model.name}

    def _new_call_id(self) -> str:
        return f"toolu_{uuid.uuid4().hex[:24]}"

    def _body(self) -> str:
        # A number in a call's arguments can be too large for a float.
        return to_json(self._message(), inf_nan_mode="null").decode()

    def _message(self) -> Json:
        content = [self._content_block(block) for block in self.blocks]
        return {**self._header, "content": content, **self._ending(), "usage": self._usage()}

    def _ending(self) -> Json:
        if self.finish == "stop" and self.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_string}
        return {"stop_reason": self.finish and _STOP_REASONS[self.finish], "stop_sequence": None}

    def _usage(self) -> Json:
        """Unlike OpenAI's, these `input_tokens` leave out the cached ones."""
        return {
            "input_tokens": self.usage.prompt_tokens - self.usage.cached_tokens,
            "cache_read_input_tokens": self.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self.usage.reasoning_tokens},
        }

    def _content_block(self, block: Block) -> Json:
        if block.kind == "thought":
            shown = "" if self._omits_thoughts else block.text
            return {"type": "thinking", "thinking": shown, "signature": self._signature(block)}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        return {"type": "tool_use", "id": block.call_id, "name": block.function_name, "input": _input_of(block)}

    def _signature(self, thought: Block) -> str:
        """It holds what the block does not show. It is never empty, or clients would not send the block back."""
        return pack_thought(thought.text if self._omits_thoughts else "")

    def _send_delta(self, block: Block, delta: Json) -> None:
        self._send({"type": "content_block_delta", "index": block.index, "delta": delta})

    def _on_start(self) -> None:
        self._send({"type": "message_start", "message": self._message()})

    def _on_block_start(self, block: Block) -> None:
        content_block = self._content_block(block)
        if block.kind == "thought":
            content_block["signature"] = ""
        self._send({"type": "content_block_start", "index": block.index, "content_block": content_block})

    def _on_piece(self, block: Block, piece: str) -> None:
        if block.kind == "thought" and self._omits_thoughts:
            return
        delta_type, key = _DELTAS[block.kind]
        self._send_delta(block, {"type": delta_type, key: piece})

    def _on_block_end(self, block: Block) -> None:
        if block.kind == "thought":
            self._send_delta(block, {"type": "signature_delta", "signature": self._signature(block)})
        self._send({"type": "content_block_stop", "index": block.index})

    def _on_finish(self) -> None:
        self._send({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        self._send({"type": "message_stop"})

    def _on_failure(self, error: ApiError) -> None:
        self._send(error_body(error))


def _input_of(call: Block) -> Json:
    """Parse a call's arguments. Of those that were cut short, keep the whole values, as the SDK does in a stream."""
    try:
        arguments = from_json(call.text, allow_partial=True)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}
