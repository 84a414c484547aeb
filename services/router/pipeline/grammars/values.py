"""The parts that the rules for arguments share: bare strings, and members in any order."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from transom.services.router.pipeline.grammars.parameters import Parameters
from transom.services.router.pipeline.grammars.shapes import Shape
from transom.services.router.pipeline.grammars.writer import GrammarWriter, either, json_rule, quoted
from transom.services.router.pipeline.schemas.references import Schema
from transom.services.router.text.formats.arguments import PYTHON_LITERALS, to_json

JSON_KEY = r"/\x22(?u:[^\x22\x5C\x00-\x1F])+\x22/"
# A parametric rule of llguidance has this many bits, and each tells whether one member has been written.
_TRACKED_MEMBERS = 64
_STRING_KEYWORDS = ("enum", "const", "pattern", "minLength", "maxLength")
# With 0xFF too, so that llguidance sees at once that its complement is empty. Otherwise it tries each length that a
# string may still have, and fails the reply.
_ANYTHING = r"/[\x00-\xFF]*/"


def json_value(grammar: GrammarWriter, parameters: Parameters, subschema: Any) -> str:
    return grammar.rule("json", json_rule(parameters.whole(subschema)))


def union(shapes: list[Shape]) -> Schema:
    return {"anyOf": [shape.schema | {"type": shape.type} for shape in shapes]}


def is_any_string(shape: Shape) -> bool:
    ignored = shape.keywords_beyond_rules
    return shape.type == "string" and all(word not in shape.schema or word in ignored for word in _STRING_KEYWORDS)


def constants(shapes: Sequence[Shape]) -> list[str]:
    """Return a literal for each spelling of the null and the booleans among the shapes."""
    allowed = set()
    for shape in shapes:
        if shape.type == "null":
            allowed.add("null")
        elif shape.type == "boolean":
            allowed.update(map(to_json, shape.options or (True, False)))
    in_python = [python for python, in_json in PYTHON_LITERALS.items() if in_json in allowed]
    return [quoted(spelling) for spelling in [*sorted(allowed), *in_python]]


def bare_string(shape: Shape) -> str:
    """Write the terminal for a string that has neither quotes nor escapes."""
    conditions = []
    if shape.options is not None:
        conditions.append(either(map(quoted, shape.options)))
    if "minLength" in shape.schema or "maxLength" in shape.schema:
        shortest = int(shape.schema.get("minLength", 0))
        longest = int(shape.schema["maxLength"]) if "maxLength" in shape.schema else ""
        conditions.append(f"/(?su:.{{{shortest},{longest}}})/")
    if "pattern" not in shape.keywords_beyond_rules:
        conditions += map(_pattern, shape.patterns)
    return "(" + " & ".join(conditions) + ")"


def _pattern(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it has anchors."""
    body = pattern.removeprefix("^")
    before = "" if body != pattern else "(?s:.*)"
    escapes = len(body) - 1 - len(body[:-1].rstrip("\\"))
    is_anchored_at_end = body.endswith("$") and escapes % 2 == 0
    after = "" if is_anchored_at_end else "(?s:.*)"
    escaped = regex_to_lark(body[:-1] if is_anchored_at_end else body, "dw")
    return f"/(?u:{before}(?:{escaped}){after})/"


def ended_value(grammar: GrammarWriter, terminals: Sequence[str], padding: str, marker: str) -> str:
    """Match one of the terminals, and then the padding and the marker, which the value itself must not contain."""
    value = f"({either(terminals)} & ~({_ANYTHING} {quoted(marker)} {_ANYTHING}))"
    text, from_token = grammar.split_before_opaque(marker)
    # As one lexeme, or the value would take the beginning of the marker for its own.
    ended = grammar.rule("VALUE", f"{value} {quoted(padding + text)}")
    return f"{ended} {grammar.closing(from_token)}" if from_token else ended


def other_key(grammar: GrammarWriter, listed: Collection[str]) -> str:
    """Match a key that the schema does not list."""
    key = r"/(?u:[^<>{}\[\]:,\x22\s]([^<>{}\[\]:,\x22\n]{0,62}[^<>{}\[\]:,\x22\s])?)/"
    return grammar.rule("KEY", f"{key} & ~{either(map(quoted, listed))}" if listed else key)


def members(
    grammar: GrammarWriter, entries: Mapping[str, str], required: Sequence[str], other: str | None, separator: str
) -> str:
    """Match an object's entries in any order, since models keep to no order: each once, and the required ones all.

    `other` matches the entry of any key that is not listed. Such entries come last.
    """
    required_keys = entries.keys() & required
    ordered = [entries[key] for key in sorted(entries, key=lambda key: key not in required_keys)]
    required_count = len(required_keys)
    # Where the bits run out, required entries come first and in order, and optional ones count as others.
    fixed_count = max(0, required_count - _TRACKED_MEMBERS)
    tracked = ordered[fixed_count : fixed_count + _TRACKED_MEMBERS]
    others = ordered[fixed_count + _TRACKED_MEMBERS :] + ([other] if other else [])

    more_others = f"({separator} {either(others)})*" if others else ""
    alternatives = []
    if tracked:
        fixed = "".join(f"{entry} {separator} " for entry in ordered[:fixed_count])
        permutation = _permutation(grammar, tracked, required_count - fixed_count, separator)
        alternatives.append(f"{fixed}{permutation} {more_others}")
    if not required_count:
        alternatives += ['""', f"{either(others)} {more_others}"] if others else ['""']
    return grammar.rule("members", " | ".join(alternatives))


def _permutation(grammar: GrammarWriter, entries: Sequence[str], required_count: int, separator: str) -> str:
    """Match one or more of the entries, each once, and the first `required_count` among them."""
    one, more = grammar.new_name("member"), grammar.new_name("more_members")
    unused = [f"{entry} {more}::set_bit({bit}) %if bit_clear({bit})" for bit, entry in enumerate(entries)]
    grammar.define(f"{one}::_", " | ".join(unused))
    end = f'"" %if is_ones([0:{required_count}])' if required_count else '""'
    grammar.define(f"{more}::_", f"{end} | {separator} {one}::_ %if not(is_ones([0:{len(entries)}]))")
    return f"{one}::0x0"
