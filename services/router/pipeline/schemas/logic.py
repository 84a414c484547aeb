"""Rewrites the few uses of `not` that need no complement, and finds the keywords for which there is no grammar."""

from typing import Any

from transom.services.router.pipeline.schemas.document import Document
from transom.services.router.pipeline.schemas.keywords import IN_PLACE, TYPES, GiveUp, add_condition, as_list
from transom.services.router.pipeline.schemas.references import Schema

# zod-to-json-schema's name for "anything", when it writes for OpenAI, which does not take {}.
_ZODS_ANYTHING = "/OpenAiAnyType"
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}
_APPLICATORS = IN_PLACE | {"if", "contains", "dependentSchemas"}
_UNSUPPORTED = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "$dynamicRef", "$recursiveRef"),
    *_DEPENDENCIES,
    *_UNEVALUATED,
)


def allows_nothing(schema: Any, document: Document) -> bool:
    """Whether it is false, or zod's spelling of that, which is not anything."""
    if not isinstance(schema, dict) or "not" not in schema:
        return schema is False
    negated = schema["not"]
    if isinstance(negated, dict):
        keywords = document.restrictions(negated)
        return not keywords or keywords.get("$ref", "").endswith(_ZODS_ANYTHING)
    return negated is True


def rewrite_logic(schema: Schema, document: Document, give_up: GiveUp) -> None:
    """Its subschemas are not yet rewritten, so that those which this adds will be."""
    if schema.keys().isdisjoint(_UNSUPPORTED):
        return
    _drop_what_is_idle(schema)
    if not schema.keys() & _APPLICATORS:
        for unevaluated, additional in _UNEVALUATED.items():
            if unevaluated in schema:
                schema.setdefault(additional, schema.pop(unevaluated))
    if isinstance(schema.get("not"), dict):
        opposite = _opposite(document.restrictions(schema["not"]))
        if opposite is not None:
            del schema["not"]
            add_condition(schema, opposite)
    for keyword in _UNSUPPORTED:
        if keyword in schema:
            give_up(keyword, "there is no grammar for it")
            del schema[keyword]


def _drop_what_is_idle(schema: Schema) -> None:
    idle = [keyword for keyword in (*_DEPENDENCIES, *_UNEVALUATED, "then", "else") if schema.get(keyword) in ({}, True)]
    if schema.get("not") is False:
        idle.append("not")
    if "contains" not in schema:
        idle += ["minContains", "maxContains"]
    if "if" not in schema or all(keyword in idle or keyword not in schema for keyword in ("then", "else")):
        idle += ["if", "then", "else"]
    for keyword in idle:
        schema.pop(keyword, None)


def _opposite(negated: Schema) -> Schema | None:
    if negated.keys() == {"type"} and "integer" not in as_list(negated["type"]):
        return {"type": [name for name in TYPES if name not in as_list(negated["type"])]}
    if negated.keys() == {"required"} and len(negated["required"]) == 1:
        return {"type": "object", "properties": {negated["required"][0]: False}}
    return None
