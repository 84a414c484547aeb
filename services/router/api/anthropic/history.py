"""Reads a request's messages: what was said, and which tools they have loaded."""

from collections.abc import Iterator

from transom.services.router.api.anthropic.messages import (
    AssistantMessage,
    ImageBlock,
    TextBlock,
    ThinkingBlock,
    ToolChangeBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    UserMessage,
)
from transom.services.router.api.anthropic.requests import ClientTool, CountTokensBody
from transom.services.router.api.blocks.transcript import Transcript, join_texts
from transom.services.router.errors import ApiError
from transom.services.router.text.templates import ImageUrl, join_parts

# Claude Code sends this header as its first system block. It varies, so no KV after it could be reused.
_BILLING_HEADER = "x-anthropic-billing-header:"


def read_history(body: CountTokensBody) -> Transcript:
    transcript = Transcript("messages")
    system_texts = [_without_billing_header(block.text) for block in body.system]
    instructions = [text for text in system_texts if text]
    if instructions:
        transcript.add_content("system", join_texts(instructions))

    user_indexes = [index for index, message in enumerate(body.messages) if isinstance(message, UserMessage)]
    last_user_index = max(user_indexes, default=0)
    for index, message in enumerate(body.messages):
        if isinstance(message, UserMessage):
            _add_user_message(transcript, message)
        elif isinstance(message, AssistantMessage):
            _add_reply(transcript, message)
        else:
            is_cleared = message.clear_at == "next_user_message" and index < last_user_index
            if message.content and not is_cleared:
                transcript.add_content("system", join_texts([block.text for block in message.content]))
    return transcript


def _without_billing_header(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text


def _add_user_message(transcript: Transcript, message: UserMessage) -> None:
    """Templates take each result as a message of its own. They follow the calls directly, so the text comes last."""
    results = [block for block in message.content if isinstance(block, ToolResultBlock)]
    parts = [_as_part(block) for block in message.content if not isinstance(block, ToolResultBlock)]
    for result in results:
        content = join_parts([_as_part(block) for block in result.content])
        if result.is_error:
            # No template has a mark for a call that failed.
            content = f"Error: {content}" if isinstance(content, str) else ["Error: ", *content]
        transcript.add_result(result.tool_use_id, content)
    if parts or not results:
        transcript.add_content("user", join_parts(parts))


def _as_part(block: TextBlock | ImageBlock | ToolReferenceBlock) -> str | ImageUrl:
    return ImageUrl(block.source.url) if isinstance(block, ImageBlock) else block.text


def _add_reply(transcript: Transcript, message: AssistantMessage) -> None:
    for block in message.content:
        if isinstance(block, TextBlock):
            transcript.add_content("assistant", block.text)
        elif isinstance(block, ThinkingBlock):
            transcript.add_thought(block.thinking)
        else:
            transcript.add_call(block.id, block.name, block.input)
    # This API continues any message of the assistant's, unless another role has answered it.
    transcript.leave_unfinished()


def loaded_tools(body: CountTokensBody) -> list[ClientTool]:
    """Return the tools that the model is offered now. One with `defer_loading` waits until something names it."""
    is_loaded = {tool.name: not tool.defer_loading for tool in body.tools}
    if len(is_loaded) < len(body.tools):
        raise ApiError(400, "tools: two have the same name", "tools")
    for name, is_wanted in dict(_tool_changes(body)).items():
        if is_wanted and name not in is_loaded:
            raise ApiError(400, f"messages: a block loads the tool {name}, which is not in tools", "messages")
        is_loaded[name] = is_wanted
    return [tool for tool in body.tools if is_loaded[tool.name] or tool.name == body.tool_choice.name]


def _tool_changes(body: CountTokensBody) -> Iterator[tuple[str, bool]]:
    """Yield, in order, the name of each tool that the messages load or withdraw, and whether they load it."""
    blocks = (block for message in body.messages for block in message.content)
    for block in blocks:
        if isinstance(block, ToolChangeBlock):
            yield block.tool.name, block.is_addition
        elif isinstance(block, ToolResultBlock):
            yield from ((found.tool_name, True) for found in block.content if isinstance(found, ToolReferenceBlock))
