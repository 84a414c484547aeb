"""Writes the grammars, in llguidance's Lark dialect, that hold a reply to a constraint or to tool calls."""

from transom.services.router.pipeline.grammars.constraints import (
    Choice,
    Constraint,
    JsonSchema,
    Lark,
    Regex,
    constraint_grammar,
)

__all__ = ["Choice", "Constraint", "JsonSchema", "Lark", "Regex", "constraint_grammar"]
