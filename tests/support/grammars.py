"""The grammars that the router writes, for tests that have no request."""

from types import SimpleNamespace

from transom.services.router.pipeline.grammars import JsonSchema, constraint_grammar
from transom.services.router.pipeline.output import OutputWishes, plan_output
from transom.services.router.text.formats import ReplyFormat
from transom.services.router.text.formats.families import HERMES


def json_grammar(schema):
    return constraint_grammar(JsonSchema(schema))


def grammar_for(wishes):
    """For a model that does not think, and that spells the markers of Hermes's format with ordinary tokens."""
    tokenizer = SimpleNamespace(opaque_tokens={})
    return plan_output(wishes, ReplyFormat(None, HERMES), "", tokenizer, end_tokens=()).grammar


def calls_grammar(functions):
    return grammar_for(OutputWishes(functions, "required"))
