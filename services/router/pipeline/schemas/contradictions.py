"""Loosens a schema that no value fits, or that llguidance would give up on. Only one that is not strict gets this."""

import math

from transom.services.router.pipeline.schemas.keywords import listed_values, type_of, types_of
from transom.services.router.pipeline.schemas.references import Schema

_RANGES = [("minLength", "maxLength"), ("minItems", "maxItems"), ("minProperties", "maxProperties")]
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")


def loosen(schema: Schema) -> None:
    """Drop the keywords of one rewritten subschema that contradict its others."""
    contradicting = [keyword for keyword in ("type", "anyOf") if schema.get(keyword) == []]
    values = listed_values(schema)
    if values is not None and set(types_of(schema)).isdisjoint(map(type_of, values)):
        contradicting += ["enum", "const"]
    for fewest, most in _RANGES:
        if schema.get(fewest, 0) > schema.get(most, math.inf):
            contradicting += [fewest, most]
    if _has_no_number(schema):
        contradicting += _BOUNDS
    # llguidance cannot tell whether patterns overlap without a search, and refuses them if they do.
    if len(schema.get("patternProperties", {})) > 1:
        contradicting += ["patternProperties", "additionalProperties"]
    # It copies the target of a reference that has keywords beside it, and cannot if that is recursive.
    if schema.keys() == {"$ref", "type"}:
        contradicting.append("type")
    for keyword in contradicting:
        schema.pop(keyword, None)

    for name in schema.get("required", []):
        if schema.get("properties", {}).get(name, schema.get("additionalProperties")) is False:
            schema.setdefault("properties", {})[name] = {}


def _has_no_number(schema: Schema) -> bool:
    above: float = schema.get("exclusiveMinimum", -math.inf)
    below: float = schema.get("exclusiveMaximum", math.inf)
    lowest: float = max(schema.get("minimum", -math.inf), above)
    highest: float = min(schema.get("maximum", math.inf), below)
    return lowest > highest or lowest >= below or highest <= above
