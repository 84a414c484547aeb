"""Writes the rule that holds a call's arguments to their schema, in whichever way the format writes them."""

import json
import re
from typing import Any

from transom.services.router.pipeline.grammars import values
from transom.services.router.pipeline.grammars.parameters import Parameters
from transom.services.router.pipeline.grammars.shapes import Shape
from transom.services.router.pipeline.grammars.writer import GrammarWriter, either, json_rule, quoted
from transom.services.router.pipeline.schemas.references import Schema
from transom.services.router.text.formats.arguments import ArgumentFormat, QuotedArguments, TaggedArguments, to_json
from transom.services.router.text.parsers.patterns import LONGEST_KEY

_TAGGED_KEY = re.compile(f"[^<>]{{0,{LONGEST_KEY}}}")
_BARE_KEY = re.compile(r'[^][{}:,"<\s]+')
_JSON_KEY = r"/\x22(?u:[^\x22\x5C\x00-\x1F])+\x22/"
_PLAIN_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs"}


def can_hold(written: ArgumentFormat, parameters: Parameters) -> bool:
    """Tell whether arguments in a format can be held to their schema. Tags leave no way to fall back on JSON."""
    if not isinstance(written, TaggedArguments):
        return True
    objects = parameters.objects()
    return objects is not None and all(_TAGGED_KEY.fullmatch(key) for shape in objects for key in shape.members)


def arguments_rule(grammar: GrammarWriter, written: ArgumentFormat, parameters: Parameters) -> str:
    if isinstance(written, TaggedArguments):
        return _TaggedRules(grammar, written, parameters).arguments()
    if isinstance(written, QuotedArguments):
        return _QuotedRules(grammar, written.quote, parameters).arguments()
    if not parameters.is_strict and _order_can_lose_arguments(parameters.schema):
        return _json_in_any_order(grammar, parameters)
    return grammar.rule("json", json_rule(parameters.schema))


def _order_can_lose_arguments(schema: Schema) -> bool:
    """`%json` keeps to the schema's order, so a model that passes over an optional argument cannot go back to it."""
    passable = set(list(schema.get("properties", {}))[:-1]).difference(schema.get("required", []))
    return bool(passable) and schema.keys() <= _PLAIN_OBJECT_KEYWORDS


def _json_in_any_order(grammar: GrammarWriter, parameters: Parameters) -> str:
    def entry(key: str, schema: Any) -> str:
        return f'{key} ": " {_json_value(grammar, parameters, schema)}'

    shape = Shape("object", parameters.schema)
    listed = {key: quoted(to_json(key)) for key in shape.members}
    entries = {key: entry(listed[key], schema) for key, schema in parameters.members(shape).items()}
    other_members = parameters.schema.get("additionalProperties", {})
    other = None
    if other_members is not False:
        other = entry(grammar.rule("KEY", f"{_JSON_KEY} & ~{either(listed.values())}"), other_members)
    members = values.members(grammar, entries, shape.required, other, separator='", "')
    return f'"{{" {members} "}}"'


def _json_value(grammar: GrammarWriter, parameters: Parameters, subschema: Any) -> str:
    return grammar.rule("json", json_rule(parameters.whole(subschema)))


def _union(shapes: list[Shape]) -> Schema:
    return {"anyOf": [shape.schema | {"type": shape.type} for shape in shapes]}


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
        tagged_key = f"{text(self._tags.before_key)} {key} {text(self._tags.before_value)}"
        return self._grammar.rule("entry", f'{tagged_key} {self._value(schema)} "\\n"?')

    def _value(self, schema: Any) -> str:
        """Match a value with its padding and its closing tag."""
        grammar = self._grammar
        padding, closing = self._tags.padding, self._tags.after_value
        ending = f"{quoted(padding)} {grammar.closing(closing)}"
        shapes = self._parameters.shapes(schema)
        if not shapes:
            return f"{quoted(padding)} {_json_value(grammar, self._parameters, schema)} {ending}"
        if any(map(values.is_any_string, shapes)):
            return grammar.free_text_up_to(closing)

        alternatives = []
        terminals = [values.bare_string(shape) for shape in shapes if shape.type == "string"] + values.constants(shapes)
        if terminals:
            alternatives.append(values.ended_value(grammar, terminals, padding, closing))
        in_json = [shape for shape in shapes if shape.type not in ("string", "boolean", "null")]
        if in_json:
            alternatives.append(f"{_json_value(grammar, self._parameters, _union(in_json))} {ending}")
        return f"{quoted(padding)} {either(alternatives)}"


class _QuotedRules:
    """Rules of our own at every depth. A value for which they do not suffice is JSON, which the parser reads too."""

    def __init__(self, grammar: GrammarWriter, quote: str, parameters: Parameters) -> None:
        self._grammar = grammar
        self._quote = quote
        self._parameters = parameters
        self._names: dict[str, str] = {}
        self._undefined: list[tuple[str, Any]] = []

    def arguments(self) -> str:
        # Without recursion, since a schema can refer to itself, and can be deeper than Python's stack.
        root = self._value(self._parameters.schema)
        while self._undefined:
            name, schema = self._undefined.pop()
            self._grammar.define(name, self._alternatives(schema))
        return root

    def _value(self, schema: Any) -> str:
        """Return the name of a schema's rule, which may be yet to define."""
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = self._grammar.new_name("value")
            self._undefined.append((self._names[key], schema))
        return self._names[key]

    def _alternatives(self, schema: Any) -> str:
        shapes = self._parameters.shapes(schema)
        if not shapes or any(shape.type != "string" and shape.keywords_beyond_rules for shape in shapes):
            return _json_value(self._grammar, self._parameters, schema)
        alternatives = values.constants(shapes)
        alternatives += [self._object(shape) for shape in shapes if shape.type == "object"]
        alternatives += [self._array(shape) for shape in shapes if shape.type == "array"]
        strings = [shape for shape in shapes if shape.type == "string"]
        if strings:
            alternatives.append(self._string(strings))
        numbers = [shape for shape in shapes if shape.type in ("integer", "number")]
        if numbers:
            alternatives.append(_json_value(self._grammar, self._parameters, _union(numbers)))
        return " | ".join(alternatives)

    def _string(self, shapes: list[Shape]) -> str:
        if any(map(values.is_any_string, shapes)):
            rest = self._grammar.free_text_up_to(self._quote)
        else:
            rest = values.ended_value(self._grammar, list(map(values.bare_string, shapes)), "", self._quote)
        return f"{self._grammar.text(self._quote)} {rest}"

    def _array(self, shape: Shape) -> str:
        items = shape.schema.get("items", {})
        fewest = int(shape.schema.get("minItems", 0))
        most = shape.schema.get("maxItems")
        if items is False or most == 0:
            return '"[" "]"'
        item = self._value(items)
        fewest_more = max(0, fewest - 1)
        most_more = "" if most is None else int(most) - 1
        more = f'("," {item}){{{fewest_more},{most_more}}}' if most_more != 0 else ""
        return f'"[" {item} {more} "]"' if fewest else f'"[" ({item} {more})? "]"'

    def _object(self, shape: Shape) -> str:
        entries = {}
        for key, schema in self._parameters.members(shape).items():
            spelling = key if _BARE_KEY.fullmatch(key) else to_json(key)
            entries[key] = f'{quoted(spelling)} ":" {self._value(schema)}'
        other = None
        if shape.other_members is not False:
            other_key = values.other_key(self._grammar, shape.members)
            other = f'{other_key} ":" {self._value(shape.other_members)}'
        listed = values.members(self._grammar, entries, shape.required, other, separator='","')
        return f'"{{" {listed} "}}"'
