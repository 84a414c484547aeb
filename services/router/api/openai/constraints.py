"""The fields that hold an answer to a form: OpenAI's `response_format`, and vLLM's, under its newer and older names."""

import re
from typing import Any, ClassVar, Literal, Self

from llguidance.gbnf_to_lark import gbnf_to_lark
from pydantic import Field, model_validator
from pydantic_core import from_json

from transom.services.router.api.bodies import Closed, Json, Open, Strict, check_value_count
from transom.services.router.api.limits import MAX_GBNF_CHARACTERS, MAX_GBNF_RULES
from transom.services.router.errors import ApiError, LimitError
from transom.services.router.pipeline.grammars import Choice, Constraint, JsonSchema, Lark, Regex

_ANY_OBJECT = {"type": "object"}
_RIGHT_PLACE = 'write {"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}'
# The keywords that can stand at the top of a schema and restrict it.
_KEYWORDS = frozenset(
    {
        *("type", "enum", "const", "$ref", "$defs", "definitions", "allOf", "anyOf", "oneOf", "not", "if"),
        *("properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
        *("items", "prefixItems", "minItems", "maxItems", "pattern", "minLength", "maxLength", "minimum", "maximum"),
    }
)
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


def _refuse_parts_of_schemas(unknown: Json) -> None:
    for key, value in unknown.items():
        is_schema = isinstance(value, dict) and not _KEYWORDS.isdisjoint(value)
        if key in _KEYWORDS or is_schema:
            raise ValueError(f"{key[:100]} is in the wrong place; {_RIGHT_PLACE}")


class NamedSchema(Open):
    """The `schema` is enforced whatever `strict` says."""

    name: Any = None
    strict: Any = None
    definition: Json = Field(_ANY_OBJECT, alias="schema")

    def given_schema(self) -> Json | None:
        """Some clients write the schema's keywords directly into this object."""
        definition: Json | None = self.given("definition")
        if definition is None and not _KEYWORDS.isdisjoint(self.unknown):
            return self.unknown
        # Others repeat the format's own type here.
        _refuse_parts_of_schemas({key: value for key, value in self.unknown.items() if key != "type"})
        return definition


class ResponseFormat(Open):
    """Asks for free text, for any JSON object, or for JSON that follows a schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    definition: Json | None = Field(default=None, alias="schema")
    """Where llama.cpp's clients put the schema."""

    @model_validator(mode="after")
    def _find_schema(self) -> Self:
        _refuse_parts_of_schemas(self.unknown)
        if self.type == "json_schema" and self.json_schema is None and self.definition is None:
            raise ValueError(f"json_schema is missing; {_RIGHT_PLACE}")
        nested = self.json_schema.given_schema() if self.json_schema else None
        if self.definition is None:
            self.definition = nested
        elif nested is not None and nested != self.definition:
            raise ValueError(f"schema and json_schema give different schemas; {_RIGHT_PLACE}")
        if self.given("type") == "text" and self.definition:
            raise ValueError(f'the type "text" takes no schema; {_RIGHT_PLACE}')
        return self

    def constraints(self) -> list[Constraint]:
        if self.type == "text" and not self.definition:
            return []
        schema = _ANY_OBJECT if self.definition is None else self.definition
        return [JsonSchema(schema, "response_format")]


class StructuredOutputs(Closed):
    """One of these holds the answer to a form."""

    neutral_values: ClassVar = {
        "disable_fallback": (False, True),
        # JSON never has free white space here.
        "disable_any_whitespace": (False, True),
        "disable_additional_properties": (False,),
    }

    json_schema: Any = Field(None, alias="json")
    """A schema, or its text."""
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, fail_fast=True)
    grammar: str | None = None
    """In Lark or GBNF."""

    def constraints(self) -> list[Constraint]:
        found = _vllm_constraints("structured_outputs.", self.json_schema, self.regex, self.choice, self.grammar)
        if self.json_object:
            found.append(JsonSchema(_ANY_OBJECT, "structured_outputs.json_object"))
        return found


class Constrained(Strict):
    """The fields of a body that can hold its answer to a form."""

    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs | None = None
    guided_json: Any = None
    """A schema, or its text."""
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(None, fail_fast=True)
    guided_grammar: str | None = None

    def constraint(self) -> Constraint | None:
        """Return the one constraint that the body has, if any."""
        guided = (self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar)
        found = _vllm_constraints("guided_", *guided)
        if self.structured_outputs is not None:
            found += self.structured_outputs.constraints()
        found += self.response_format.constraints()
        if len(found) > 1:
            fields = " and ".join(constraint.field for constraint in found)
            raise ApiError(400, f"an answer can have only one constraint, but {fields} each give one", found[0].field)
        return found[0] if found else None


def _vllm_constraints(
    prefix: str, schema: Any, regex: str | None, choice: list[str] | None, grammar: str | None
) -> list[Constraint]:
    found: list[Constraint] = []
    if schema is not None:
        found.append(_json_constraint(schema, f"{prefix}json"))
    if regex is not None:
        found.append(Regex(regex, f"{prefix}regex"))
    if choice is not None:
        found.append(Choice(tuple(choice), f"{prefix}choice"))
    if grammar is not None:
        found.append(_grammar_constraint(grammar, f"{prefix}grammar"))
    return found


def _json_constraint(schema: Any, field: str) -> JsonSchema:
    if isinstance(schema, str):
        schema = _parse_schema(schema.encode(), field)
    if not isinstance(schema, dict):
        raise ApiError(400, f"{field}: must be a JSON schema, as an object or as the text of one", field)
    return JsonSchema(schema, field)


def _parse_schema(text: bytes, field: str) -> Any:
    check_value_count(text, f"the text of {field} has", field)
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"{field}: invalid JSON: {error}", field) from None


def _grammar_constraint(grammar: str, field: str) -> Lark:
    if not _GBNF_RULE.search(grammar):
        return Lark(grammar, field)
    # The converter can pass over the whole text once for each rule.
    if len(grammar) > MAX_GBNF_CHARACTERS or grammar.count("::=") > MAX_GBNF_RULES:
        limits = f"{MAX_GBNF_RULES} rules and {MAX_GBNF_CHARACTERS} characters"
        raise LimitError(f"{field}: the limits for GBNF are {limits}; write a larger grammar in Lark", field)
    try:
        return Lark(gbnf_to_lark(grammar), field)
    except Exception as error:  # the converter has no narrower type for most faults
        raise ApiError(400, f"{field}: invalid GBNF: {error}", field) from None
