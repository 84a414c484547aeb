"""What a client can hold an answer to. Each kind has the `field` of the body that its errors blame."""

from dataclasses import dataclass

from transom.services.router.pipeline.grammars.writer import json_rule
from transom.services.router.pipeline.schemas.constraints import choice_rule, lark_rule, regex_rule
from transom.services.router.pipeline.schemas.enforceable import enforceable
from transom.services.router.pipeline.schemas.limits import check_grammar
from transom.services.router.pipeline.schemas.references import Schema


@dataclass(frozen=True)
class JsonSchema:
    schema: Schema
    field: str = "response_format"

    def rule(self) -> str:
        return json_rule(enforceable(self.schema, self.field))


@dataclass(frozen=True)
class Regex:
    pattern: str
    field: str

    def rule(self) -> str:
        # In a grammar of its own it matches characters, even if the one around it matches bytes.
        return f"%lark {{\nstart: {regex_rule(self.pattern, self.field)}\n}}"


@dataclass(frozen=True)
class Choice:
    options: tuple[str, ...]
    field: str

    def rule(self) -> str:
        return choice_rule(self.options, self.field)


@dataclass(frozen=True)
class Lark:
    grammar: str
    field: str

    def rule(self) -> str:
        return lark_rule(self.grammar, self.field)


Constraint = JsonSchema | Regex | Choice | Lark


def constraint_grammar(constraint: Constraint) -> str:
    """Write the grammar of a text that is nothing but the answer."""
    grammar = f"start: {constraint.rule()}"
    check_grammar(grammar, constraint.field)
    return grammar
