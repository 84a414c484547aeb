"""Turns what a client wants of a chat's reply into a grammar for the worker, and a parser for the router."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from transom.services.router.errors import ApiError
from transom.services.router.pipeline.grammars import Constraint
from transom.services.router.pipeline.grammars.arguments import can_hold
from transom.services.router.pipeline.grammars.parameters import Parameters
from transom.services.router.pipeline.grammars.replies import reply_grammar
from transom.services.router.pipeline.grammars.writer import GrammarWriter
from transom.services.router.pipeline.schemas.enforceable import enforceable
from transom.services.router.pipeline.schemas.limits import check_schemas
from transom.services.router.text.formats import ReplyFormat
from transom.services.router.text.formats.arguments import TaggedArguments
from transom.services.router.text.formats.families import HERMES
from transom.services.router.text.parsers.arguments import ArgumentTypes
from transom.services.router.text.parsers.expected import Content, ExpectedReply
from transom.services.router.text.parsers.harmony import HarmonyParser
from transom.services.router.text.parsers.reply import ReplyParser
from transom.services.router.text.tokenizer import Tokenizer

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


class Function(NamedTuple):
    """A function that the model may call, and the JSON schema of its arguments."""

    name: str
    parameters: dict[str, Any] | None = None
    is_strict: bool = False
    """Its schema is to be enforced in full, or refused."""


@dataclass(frozen=True)
class OutputWishes:
    """What a reply may or must have. A named tool, or a list of allowed ones, is just fewer `functions`."""

    functions: Sequence[Function] = ()
    mode: Literal["none", "auto", "required"] = "auto"
    allows_several: bool = True
    constraint: Constraint | None = None
    """What the content must follow, if the reply has no calls."""
    runs_on: bool = False
    """The reply may have to go on past the end of the model's turn, as with `ignore_eos` or `min_tokens`."""
    skip_special_tokens: bool = True
    tools_field: str = "tools"
    """What errors about the functions blame."""


class OutputPlan(NamedTuple):
    grammar: str | None = None
    is_grammar_optional: bool = False
    """The client was promised nothing that needs it."""
    new_parser: Callable[[], ReplyParser] | None = None
    """None if all of the text is content."""


def plan_output(
    wishes: OutputWishes,
    reply_format: ReplyFormat,
    prompt_text: str,
    tokenizer: Tokenizer,
    end_tokens: Collection[int],
    continued: str | None = None,
) -> OutputPlan:
    """Plan the reply to a prompt. `continued` is the text of the message that it goes on with, if any."""
    functions = _parameters_by_name(wishes)
    if not functions and wishes.constraint is None and reply_format.thought is None:
        return OutputPlan()

    reply_format = _format_that_holds(reply_format, functions, wishes)
    has_tags = isinstance(reply_format.calls.arguments, TaggedArguments)
    expected = ExpectedReply(
        format=reply_format,
        stage=reply_format.stage_after(prompt_text, continued),
        content=_content(wishes),
        functions={name: each.argument_types() if has_tags else ArgumentTypes() for name, each in functions.items()},
        allows_several=wishes.allows_several,
        is_continued=bool(continued and not continued.isspace()),
        runs_on=wishes.runs_on,
    )
    new_parser = partial(HarmonyParser if reply_format.is_harmony else ReplyParser, expected)
    if expected.content is Content.FREE and (not functions or wishes.runs_on):
        return OutputPlan(new_parser=new_parser)

    is_optional = expected.content is Content.FREE and not any(each.is_strict for each in functions.values())
    constraint = wishes.constraint if expected.content is Content.CONSTRAINED else None
    field = constraint.field if constraint and not functions else wishes.tools_field
    markers = expected.markers + "".join([*reply_format.calls.variants, *reply_format.calls.wrappers])
    writer = GrammarWriter(tokenizer, markers, end_tokens, field)
    try:
        grammar = reply_grammar(writer, expected, functions, constraint.rule() if constraint else None)
    except ApiError:
        if not is_optional:
            raise
        return OutputPlan(new_parser=new_parser)
    return OutputPlan(grammar, is_optional, new_parser)


def _content(wishes: OutputWishes) -> Content:
    if wishes.mode == "required":
        return Content.NONE
    return Content.FREE if wishes.constraint is None else Content.CONSTRAINED


def _parameters_by_name(wishes: OutputWishes) -> dict[str, Parameters]:
    """Prepare the schemas of the functions that may be called. A call that is required is always held in full."""
    if wishes.mode == "none":
        return {}
    functions = [each._replace(is_strict=each.is_strict or wishes.mode == "required") for each in wishes.functions]
    check_schemas([each.parameters for each in functions if each.is_strict and each.parameters], wishes.tools_field)
    by_name = {}
    for name, parameters, is_strict in functions:
        schema = (parameters or _NO_PARAMETERS) | {"type": "object"}
        try:
            by_name[name] = Parameters(enforceable(schema, wishes.tools_field, is_strict), is_strict)
        except ApiError as error:
            raise ApiError(error.status, f"{error} (in the function {name})", error.param, error.code) from None
    return by_name


def _format_that_holds(
    reply_format: ReplyFormat, functions: Mapping[str, Parameters], wishes: OutputWishes
) -> ReplyFormat:
    """Return the model's own format, unless a strict function's arguments cannot be held to their schema in it."""
    for name, parameters in functions.items():
        if not parameters.is_strict or can_hold(reply_format.calls.arguments, parameters):
            continue
        if wishes.mode == "required":
            return replace(reply_format, calls=HERMES)  # the grammar leads the model through any format
        keywords = ", ".join(sorted(parameters.schema.keys() - {"type", "required", "additionalProperties", "$defs"}))
        message = f"the top level of the strict function {name} ({keywords}) cannot be enforced in this model's format"
        raise ApiError(400, f"{wishes.tools_field}: {message}, which writes each argument apart", wishes.tools_field)
    return reply_format
