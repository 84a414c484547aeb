"""Writes the rule that holds a call's arguments to their schema, in whichever way the format writes them."""

import re
from typing import Any

from transom.services.router.pipeline.grammars import values
from transom.services.router.pipeline.grammars.literals import PythonRules, QuotedRules
from transom.services.router.pipeline.grammars.parameters import Parameters
from transom.services.router.pipeline.grammars.shapes import Shape
from transom.services.router.pipeline.grammars.writer import GrammarWriter, either, json_rule, quoted
from transom.services.router.pipeline.schemas.references import Schema
from transom.services.router.text.formats.arguments import (
    ArgumentFormat,
    PythonArguments,
    QuotedArguments,
    TaggedArguments,
    to_json,
)
from transom.services.router.text.parsers.patterns import LONGEST_KEY

_TAGGED_KEY = re.compile(f"[^<>]{{0,{LONGEST_KEY}}}")
_PLAIN_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs"}


def can_hold(written: ArgumentFormat, parameters: Parameters) -> bool:
    """Tell whether arguments in a format can be held to their schema. Tags and keywords cannot fall back on JSON."""
    if isinstance(written, PythonArguments):
        return parameters.objects() is not None
    if not isinstance(written, TaggedArguments):
        return True
    objects = parameters.objects()
    return objects is not None and all(_TAGGED_KEY.fullmatch(key) for shape in objects for key in shape.members)


def arguments_rule(grammar: GrammarWriter, written: ArgumentFormat, parameters: Parameters) -> str:
    if isinstance(written, TaggedArguments):
        return _TaggedRules(grammar, written, parameters).arguments()
    if isinstance(written, QuotedArguments):
        return QuotedRules(grammar, parameters, written.quote).arguments()
    if isinstance(written, PythonArguments):
        return PythonRules(grammar, parameters).arguments()
    if not parameters.is_strict and _order_can_lose_arguments(parameters.schema):
        return _json_in_any_order(grammar, parameters)
    return grammar.rule("json", json_rule(parameters.schema))


def _order_can_lose_arguments(schema: Schema) -> bool:
    """`%json` keeps to the schema's order, so a model that passes over an optional argument cannot go back to it."""
    passable = set(list(schema.get("properties", {}))[:-1]).difference(schema.get("required", []))
    return bool(passable) and schema.keys() <= _PLAIN_OBJECT_KEYWORDS


def _json_in_any_order(grammar: GrammarWriter, parameters: Parameters) -> str:
    def entry(key: str, schema: Any) -> str:
        return f'{key} ": " {values.json_value(grammar, parameters, schema)}'

    shape = Shape("object", parameters.schema)
    listed = {key: quoted(to_json(key)) for key in shape.members}
    entries = {key: entry(listed[key], schema) for key, schema in parameters.members(shape).items()}
    other_members = parameters.schema.get("additionalProperties", {})
    other = None
    if other_members is not False:
        other = entry(grammar.rule("KEY", f"{values.JSON_KEY} & ~{either(listed.values())}"), other_members)
    members = values.members(grammar, entries, shape.required, other, separator='", "')
    return f'"{{" {members} "}}"'


class _TaggedRules:
    """A string is bare, and any other value is JSON."""

    def __init__(self, grammar: GrammarWriter, tags: TaggedArguments, parameters: Parameters) -> None:
        self._grammar = grammar
        self._tags = tags
        self._parameters = parameters

    def arguments(self) -> str:
        objects = self._parameters.objects() or [Shape("object", {})]
        return either(map(self._object, objects))

    def _object(self, shape: Shape) -> str:
        listed = {key: schema for key, schema in self._parameters.members(shape).items() if _TAGGED_KEY.fullmatch(key)}
        entries = {key: self._entry(quoted(key), schema) for key, schema in listed.items()}
        other = None
        if shape.other_members is not False:
            other = self._entry(values.other_key(self._grammar, shape.members), shape.other_members)
        return values.members(self._grammar, entries, shape.required, other, separator="")

    def _entry(self, key: str, schema: Any) -> str:
        text = self._grammar.text
        tags = self._tags
        shapes = self._parameters.shapes(schema)
        if tags.before_json is None:
            value = f"{text(tags.before_value)} {self._value(schema, shapes)}"
        else:
            value = self._declared_value(schema, shapes, tags.before_json)
        return self._grammar.rule("entry", f'{text(tags.before_key)} {key} {value} "\\n"?')

    def _declared_value(self, schema: Any, shapes: list[Shape] | None, before_json: str) -> str:
        """Match the end of a tag that tells a string from JSON, and then a value of that kind."""
        text = self._grammar.text
        strings = [shape for shape in shapes or [] if shape.type == "string"]
        others = [shape for shape in shapes or [] if shape.type != "string"]
        alternatives = []
        if strings:
            alternatives.append(f"{text(self._tags.before_value)} {self._value(schema, strings)}")
        if others or not strings:
            alternatives.append(f"{text(before_json)} {self._value(schema, others)}")
        return either(alternatives)

    def _value(self, schema: Any, shapes: list[Shape] | None) -> str:
        """Match a value of one of the shapes, or without any the schema's JSON, with its padding and closing tag."""
        grammar = self._grammar
        padding, closing = self._tags.padding, self._tags.after_value
        ending = f"{quoted(padding)} {grammar.closing(closing)}"
        if not shapes:
            return f"{quoted(padding)} {values.json_value(grammar, self._parameters, schema)} {ending}"
        if any(map(values.is_any_string, shapes)):
            return grammar.free_text_up_to(closing)

        alternatives = []
        terminals = [values.bare_string(shape) for shape in shapes if shape.type == "string"] + values.constants(shapes)
        if terminals:
            alternatives.append(values.ended_value(grammar, terminals, padding, closing))
        in_json = [shape for shape in shapes if shape.type not in ("string", "boolean", "null")]
        if in_json:
            alternatives.append(f"{values.json_value(grammar, self._parameters, values.union(in_json))} {ending}")
        return f"{quoted(padding)} {either(alternatives)}"
