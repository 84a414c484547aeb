"""What Kimi's tokenizer class does to tools before its template sees them: it sorts them, and K2.5's declares them.

    // Tells the weather
    type weather = (_: {
      city: string,
      // maximum: 9
      days?: number
    }) => any;

Its comments have only a few of a schema's keywords. Ours also have those that the model would otherwise never see.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from transom.services.router.text.formats.arguments import to_json
from transom.services.router.text.templates.chat import Tool

TOOLS_HEADER = "<|im_system|>tool_declare"
TYPESCRIPT_VARIABLE = "tools_ts_str"

Schema = dict[str, Any]

_INDENT = "  "
# Each level indents all the lines within it.
_DEEPEST_INDENT = 32 * _INDENT
_TYPE_NAMES = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "null": "null",
    "object": "{}",
    "array": "Array<any>",
}
_NOT_CONSTRAINTS = {"type", "description", "default", "title", "$schema"}
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}


class _UndeclarableError(Exception):
    """A schema has no spelling in this TypeScript."""


class _Type(NamedTuple):
    text: str
    comments: list[str]
    """The lines that go before the place where it is used."""


def with_sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: with_sorted_keys(value[key]) for key in sorted(value)}
    return list(map(with_sorted_keys, value)) if isinstance(value, list) else value


def with_required_first(value: Any) -> Any:
    """Put the properties of all objects in a schema in the order that TypeScript declares them in."""
    if not isinstance(value, dict):
        return list(map(with_required_first, value)) if isinstance(value, list) else value
    schema = {key: with_required_first(value[key]) for key in sorted(value)}
    properties, required = schema.get("properties"), schema.get("required")
    if isinstance(properties, dict) and isinstance(required, list):
        schema["properties"] = {name: properties[name] for name in _in_order(properties, set(map(str, required)))}
    return schema


def _in_order(names: Iterable[str], required: set[str]) -> list[str]:
    return sorted(names, key=lambda name: (name not in required, name))


def as_typescript(tools: list[Tool]) -> str | None:
    """Declare the tools. None, if one cannot be declared, has the template write the JSON of them all."""
    try:
        functions = [_Function(tool["function"]).declare() for tool in tools]
    except _UndeclarableError:
        return None
    return "\n".join(["# Tools", "", "## functions", "namespace functions {", *functions, "}", ""])


class _Function:
    def __init__(self, function: dict[str, Any]) -> None:
        self._function = function
        self._parameters = dict(_expect(function.get("parameters") or {}, dict))
        self._definitions = _expect(self._parameters.pop("$defs", {}), dict)
        self._refers_to_itself = False

    def declare(self) -> str:
        parameters = self._object(self._parameters, "")
        lines = []
        for name, schema in self._definitions.items():
            definition = self._type(schema, "")
            lines += [*_commented(definition.comments, ""), f"interface {name} {definition.text}"]

        argument = parameters.text
        if self._refers_to_itself:
            lines.insert(0, f"interface parameters {parameters.text}")
            argument = "parameters"
        lines += _commented([*_description(self._function), *parameters.comments], "")
        lines.append(f"type {self._function['name']} = (_: {argument}) => any;")
        return "\n".join(lines)

    def _type(self, schema: Any, indent: str) -> _Type:
        if schema is True or schema == {}:
            return _Type("any", [])
        if schema is False:
            return _Type("null", [])
        if not isinstance(schema, dict) or len(indent) > len(_DEEPEST_INDENT):
            raise _UndeclarableError
        if "$ref" in schema:
            return _Type(self._referred_name(schema["$ref"]), _comments(schema, {"$ref"}))
        if "anyOf" in schema:
            alternatives = [self._type(each, indent) for each in _expect(schema["anyOf"], list)]
            comments = _comments(schema, {"anyOf"}) + [line for each in alternatives for line in each.comments]
            return _Type(" | ".join(each.text for each in alternatives), comments)
        if "enum" in schema:
            options = [f'"{each}"' if isinstance(each, str) else str(each) for each in _expect(schema["enum"], list)]
            return _Type(" | ".join(options), _comments(schema, {"enum"}))
        if schema.get("type") == "object":
            return self._object(schema, indent)
        if schema.get("type") == "array":
            return self._array(schema, indent)
        named = schema.get("type")
        kinds = list(map(str, named if isinstance(named, list) else [named]))
        if not _TYPE_NAMES.keys() >= set(kinds):
            raise _UndeclarableError
        return _Type(" | ".join(_TYPE_NAMES[kind] for kind in kinds), _comments(schema, set()))

    def _referred_name(self, reference: Any) -> str:
        if reference == "#":
            self._refers_to_itself = True
            return "parameters"
        name = str(reference).removeprefix("#/$defs/")
        if name not in self._definitions:
            raise _UndeclarableError
        return name

    def _object(self, schema: Schema, indent: str) -> _Type:
        properties = _expect(schema.get("properties", {}), dict)
        required = set(map(str, _expect(schema.get("required", []), list)))
        inner = indent + _INDENT
        members = [
            self._member(name if name in required else f"{name}?", properties[name], inner)
            for name in _in_order(properties, required)
        ]
        others = schema.get("additionalProperties")
        if others is False:
            members.append(f"{inner}[k: string]: never")
        elif others is not None:
            members.append(self._member("[k: string]", others, inner))
        text = "{\n" + ",\n".join(members) + f"\n{indent}}}" if members else "{}"
        return _Type(text, _comments(schema, _OBJECT_KEYWORDS))

    def _member(self, label: str, schema: Any, indent: str) -> str:
        member = self._type(schema, indent)
        comments = member.comments
        default = schema.get("default") if isinstance(schema, dict) else None
        if default is not None:
            comments = [*comments, f"Default: {default if isinstance(default, bool) else to_json(default)}"]
        return "\n".join([*_commented(comments, indent), f"{indent}{label}: {member.text}"])

    def _array(self, schema: Schema, indent: str) -> _Type:
        items = schema.get("items") or {}
        inner = indent + _INDENT
        # An item that has comments gets lines of its own.
        item = self._type(items, inner)
        if item.comments:
            text = "\n".join(["Array<", *_commented(item.comments, inner), inner + item.text, f"{indent}>"])
        else:
            outdented = item.text.replace("\n" + inner, "\n" + indent)
            text = f"Array<{outdented}>"
        return _Type(text, _comments(schema, {"items"}))


def _comments(schema: Schema, declared: set[str]) -> list[str]:
    """Write a schema's description, and a line for those of its keywords that are not `declared` by its type."""
    keywords = sorted(schema.keys() - declared - _NOT_CONSTRAINTS)
    values = [schema[keyword] for keyword in keywords]
    texts = [value if isinstance(value, str) else to_json(value) for value in values]
    constraints = ", ".join(f"{keyword}: {text}" for keyword, text in zip(keywords, texts, strict=True))
    return _description(schema) + (constraints.split("\n") if constraints else [])


def _description(described: dict[str, Any]) -> list[str]:
    description = _expect(described.get("description") or "", str)
    return list(description.split("\n")) if description else []


def _commented(lines: list[str], indent: str) -> list[str]:
    return [f"{indent}// {line}" if line else "" for line in lines]


def _expect(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise _UndeclarableError
    return value
