"""Turns `response_format`, `tools` and `tool_choice` into a grammar for the worker, and a parser for the reply."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from transom.services.router.api.openai.requests import Body, ChatBody, NamedTool
from transom.services.router.errors import ApiError
from transom.services.router.pipeline.grammars import FunctionSchema, calls_grammar, json_grammar
from transom.services.router.pipeline.schemas.limits import check_grammar, check_schemas
from transom.services.router.text.parsers.forced import ForcedCallParser
from transom.services.router.text.parsers.hermes import OPENING_TAG, HermesParser, uses_hermes
from transom.services.router.text.parsers.tool_calls import ToolCallParser
from transom.services.router.text.templates import uses_harmony


class OutputFormat(NamedTuple):
    """How a chat's reply is constrained, and how its tool calls are found."""

    grammar: str | None = None
    new_tool_parser: Callable[[], ToolCallParser] = ToolCallParser
    forces_calls: bool = False


def response_format_grammar(body: Body) -> str | None:
    schema = body.response_format.required_schema()
    if schema is None:
        return None
    check_schemas([schema], "response_format")
    grammar = json_grammar(schema)
    check_grammar(grammar, "response_format")
    return grammar


def chat_output_format(body: ChatBody, template: str) -> OutputFormat:
    """Decide the format of the reply to a chat that is rendered with `template`."""
    if body.allows_auto_calls:
        return _auto_calls(body, template)
    if body.tool_choice in ("none", "auto"):
        return OutputFormat(response_format_grammar(body))
    return _forced_calls(body)


def _auto_calls(body: ChatBody, template: str) -> OutputFormat:
    """Leave the model free to call or not, in the format that its template asks for. Nothing is enforced."""
    is_harmony = uses_harmony(template)
    if not is_harmony and not uses_hermes(template):
        message = (
            f'tool_choice "auto" is not supported: the chat template does not ask for JSON in {OPENING_TAG} tags; '
            'name a tool, use "required", or serve with --chat-template'
        )
        raise ApiError(400, message, "tool_choice")
    if body.response_format.type != "text":
        raise ApiError(400, 'response_format is not supported together with tool_choice "auto"', "response_format")
    if is_harmony:
        return OutputFormat()  # the harmony parser finds the calls, along with the reasoning
    return OutputFormat(new_tool_parser=partial(HermesParser, body.parallel_tool_calls))


def _forced_calls(body: ChatBody) -> OutputFormat:
    """Hold the reply to a call of the named tool or, for "required", to calls of any of the tools."""
    functions = [FunctionSchema(tool.function.name, tool.function.parameters) for tool in body.tools]
    if isinstance(body.tool_choice, NamedTool):
        wanted_name = body.tool_choice.function.name
        functions = [function for function in functions if function.name == wanted_name]
    if not functions:
        raise ApiError(400, "tool_choice asks for a function that is not in tools", "tool_choice")
    allows_several = body.tool_choice == "required" and body.parallel_tool_calls
    check_schemas([function.parameters for function in functions if function.parameters], "tools")
    grammar = calls_grammar(functions, allows_several)
    check_grammar(grammar, "tools")
    return OutputFormat(grammar, ForcedCallParser, forces_calls=True)
