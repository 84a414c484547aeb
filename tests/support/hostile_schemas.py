"""JSON schemas that are costly to compile or to follow, and the fields of a request that carries one.

`label` makes schemas differ that are otherwise the same, so that a worker cannot share their work.
"""

STRING = {"type": "string"}

LINKS = {
    "$ref": lambda following: following,
    "properties": lambda following: {"type": "object", "properties": {"a": following}},
    "patternProperties": lambda following: {"type": "object", "patternProperties": {"^a$": following}},
    "additionalProperties": lambda following: {"type": "object", "additionalProperties": following},
    "items": lambda following: {"type": "array", "items": following},
    "prefixItems": lambda following: {"type": "array", "prefixItems": [following]},
    "allOf": lambda following: {"allOf": [following]},
    "anyOf": lambda following: {"anyOf": [following]},
    "oneOf": lambda following: {"oneOf": [following]},
}
"""By keyword, the ways in which one definition can hold a reference to the next."""


def chained_definitions(count=3000, keyword="$ref"):
    """Each definition refers to the next. A few thousand overflow the compiler's stack."""
    link = LINKS[keyword]
    definitions = {f"d{index}": link({"$ref": f"#/$defs/d{index + 1}"}) for index in range(count)}
    return {"$defs": definitions | {f"d{count}": STRING}, "$ref": "#/$defs/d0"}


def optional_properties(count=10_000, label="p"):
    """The time to compile grows with the square of `count`."""
    properties = {f"{label}{index}": STRING for index in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def exclusive_enums(count=8, values=10_000, label="p"):
    """The compiler compares each value with all those of the other enums. That takes long, but little memory."""
    return {"oneOf": [{"enum": [f"{label}{enum}_{value}" for value in range(values)]} for enum in range(count)]}


def long_description(characters=15_000_000):
    """Large to carry, though it compiles to nearly nothing."""
    return {"type": "object", "properties": {"a": STRING}, "description": "x" * characters}


def doubling_definitions(count=30, label="p"):
    """Each definition holds two copies of the next, so that 4 kB need gigabytes to compile."""
    definitions = {f"d{count}": {"type": "object"}}
    for index in range(count):
        # A reference with a keyword beside it is copied, and not shared.
        following = {"$ref": f"#/$defs/d{index + 1}", "type": "object"}
        definitions[f"d{index}"] = {"type": "object", "properties": {f"{label}0": following, f"{label}1": following}}
    return {"$defs": definitions, "$ref": "#/$defs/d0"}


def slow_masks(words=30_000, label="p"):
    """It compiles at once. After the first value, every mask goes through all that is left of a long constant."""
    properties = {label: {"type": "boolean"}, "rest": {"const": "ab " * words}}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def exploding_pattern(distance=100):
    """The lexer needs a state for each choice of places that the last characters may have in the pattern."""
    return {"type": "string", "pattern": f"[a-m].{{{distance}}}x"}


def as_response_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def as_forced_tool(schema):
    return {"tools": [{"type": "function", "function": {"name": "x", "parameters": schema}}], "tool_choice": "required"}
