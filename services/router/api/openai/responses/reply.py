"""The response object, and the events that build it up in a stream."""

import itertools
import time
import uuid

from transom.services.router.api.blocks.packed_thoughts import pack_thought
from transom.services.router.api.blocks.reply import Block, BlockReply
from transom.services.router.api.bodies import Json
from transom.services.router.api.encoding import encode_json
from transom.services.router.api.openai.responses.tools import QualifiedName
from transom.services.router.api.openai.responses.translate import PreprocessedResponse
from transom.services.router.errors import ApiError
from transom.services.router.pipeline.served_model import ServedModel

_ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
# The events for a block's text are named this, and then "delta" or "done".
_TEXT_EVENTS = {
    "thought": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_STATELESS = {"store": False, "background": False, "previous_response_id": None, "truncation": "disabled"}


class ResponsesReply(BlockReply):
    """Each block is an item of `output`. Those of a thought and of a text have one content part."""

    def __init__(self, request: PreprocessedResponse, model: ServedModel, keep_alive_seconds: float) -> None:
        super().__init__(request, keep_alive_seconds)
        self._request = request
        self._header = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
        }
        self._sequence_numbers = itertools.count()

    def _new_call_id(self) -> str:
        return f"call_{uuid.uuid4().hex[:24]}"

    def _body(self) -> str:
        if self.finish == "length":
            return self._response("incomplete", incomplete_details={"reason": "max_output_tokens"})
        return self._response("completed", completed_at=int(time.time()))

    def _response(self, status: str, **details: object) -> str:
        """Encode the response object as it stands."""
        response = {
            **self._header,
            **_STATELESS,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [self._item(block) for block in self.blocks],
            "usage": None if status == "in_progress" else self._usage(),
            **details,
        }
        return f"{encode_json(response)[:-1]},{self._request.settings[1:]}"

    def _usage(self) -> Json:
        return {
            "input_tokens": self.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.usage.reasoning_tokens},
            "total_tokens": self.usage.total_tokens,
        }

    def _empty_item(self, block: Block) -> Json:
        item: Json = {"id": _item_id(block), "status": "in_progress"}
        if block.kind == "thought":
            return item | {"type": "reasoning", "summary": [], "content": []}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": []}
        # Without a grammar, the model can call a function that it was not offered.
        function = self._request.client_names.get(block.function_name, QualifiedName(None, block.function_name))
        item |= {"type": "function_call", "call_id": block.call_id, "name": function.name, "arguments": ""}
        if function.namespace:
            item["namespace"] = function.namespace
        return item

    def _item(self, block: Block) -> Json:
        item = self._empty_item(block)
        item["status"] = "incomplete" if block.is_cut_short else "completed"
        if block.kind == "call":
            item["arguments"] = block.text
        else:
            item["content"] = [_content_part(block)]
        if block.kind == "thought" and self._request.packs_thoughts:
            item["encrypted_content"] = pack_thought(block.text)
        return item

    def _send_event(self, event_type: str, **fields: object) -> None:
        self._send({"type": event_type, "sequence_number": next(self._sequence_numbers), **fields})

    def _send_response(self, event_type: str, response: str) -> None:
        number = next(self._sequence_numbers)
        self._send_encoded(event_type, f'{{"type":"{event_type}","sequence_number":{number},"response":{response}}}')

    def _send_text(self, block: Block, stage: str, **fields: object) -> None:
        if block.kind == "text":
            fields["logprobs"] = []
        self._send_event(f"{_TEXT_EVENTS[block.kind]}.{stage}", **_place(block), **fields)

    def _on_start(self) -> None:
        response = self._response("in_progress")
        self._send_response("response.created", response)
        self._send_response("response.in_progress", response)

    def _on_block_start(self, block: Block) -> None:
        self._send_event("response.output_item.added", output_index=block.index, item=self._empty_item(block))
        if block.kind != "call":
            self._send_event("response.content_part.added", **_place(block), part=_content_part(block))

    def _on_piece(self, block: Block, piece: str) -> None:
        self._send_text(block, "delta", delta=piece)

    def _on_block_end(self, block: Block) -> None:
        item = self._item(block)
        if block.kind == "call":
            self._send_text(block, "done", name=item["name"], arguments=block.text)
        else:
            self._send_text(block, "done", text=block.text)
            self._send_event("response.content_part.done", **_place(block), part=_content_part(block))
        self._send_event("response.output_item.done", output_index=block.index, item=item)

    def _on_finish(self) -> None:
        self._send_response("response.incomplete" if self.finish == "length" else "response.completed", self._body())

    def _on_failure(self, error: ApiError) -> None:
        if self.usage.completion_tokens == 0:
            self._on_start()
        if self.blocks:
            self.blocks[-1].is_cut_short = True
        # OpenAI's SDK raises only for an event that has `error`, and Codex reads only the failed response.
        self._send_event("error", code=error.code, message=str(error), param=error.param, **error.body())
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._send_response("response.failed", self._response("failed", error={"code": code, "message": str(error)}))


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _place(block: Block) -> Json:
    """Say where in the response a block's text is."""
    place = {"item_id": _item_id(block), "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _content_part(block: Block) -> Json:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
