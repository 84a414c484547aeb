"""Gets the whole definition of each tool into the prompt, also where a template writes a summary of its own."""

import json
from dataclasses import dataclass, replace
from typing import Any, Self

from transom.services.router.text.templates.chat import Tool
from transom.services.router.text.templates.probe import QUESTION, Probe, has_words, sample_tool

Schema = dict[str, Any]

_SCALARS = ("string", "number", "integer", "boolean")
# A summary that lists the parameters says all that these do.
_FRAME_KEYWORDS = ("type", "properties", "required", "title", "$schema")
# A template may mistake a parameter with one of these names for the keyword.
_RISKY_NAMES = ("description", "type", "properties", "required", "nullable", "items", "name", "title")
_KEYWORD_SAMPLES: dict[str, tuple[str, Any, Any]] = {
    "description": ("string", "a", "b"),
    "default": ("string", "a", "b"),
    "enum": ("string", ["a"], ["b"]),
    "items": ("array", {"type": "string"}, {"type": "boolean"}),
}
_INTRICATE_PARAMETERS = {
    "either": {"anyOf": [{"const": "zqchoice"}, {"$ref": "#/$defs/Part"}]},
    "nested": {"type": "object", "properties": {"inner": {"type": "string", "pattern": "zqpattern"}}},
}


@dataclass(frozen=True)
class ToolHabits:
    """What a template does with the definitions of tools. The defaults describe one that needs no help."""

    takes_bare_tools: bool = True
    """A tool may lack its description and its parameters."""
    shows_whole_schemas: bool = True
    shown_keywords: frozenset[str] = frozenset()
    """Otherwise, those of a parameter's keywords that it does show."""
    hidden_names: frozenset[str] = frozenset()

    @classmethod
    def learn(cls, probe: Probe) -> Self:
        takes_bare_tools = shows_tool(probe, {"type": "function", "function": {"name": "zqtool"}})
        intricate = sample_tool(_INTRICATE_PARAMETERS, **{"$defs": {"Part": {"description": "zqpart"}}})
        if shows_tool(probe, intricate):
            return cls(takes_bare_tools)
        parameter = {"type": "string", "description": "zqmeaning"}
        hidden_names = [name for name in _RISKY_NAMES if not shows_tool(probe, sample_tool({name: parameter}))]
        shown_keywords = [keyword for keyword in _KEYWORD_SAMPLES if _shows_keyword(probe, keyword)]
        return cls(takes_bare_tools, False, frozenset(shown_keywords), frozenset(hidden_names))

    def adapt(self, tool: Tool) -> Tool:
        function = dict(tool["function"])
        if not self.takes_bare_tools:
            function.setdefault("description", "")
            function.setdefault("parameters", {"type": "object", "properties": {}})
        if not self.shows_whole_schemas and function.get("parameters"):
            function["parameters"], omitted = self._split(function["parameters"])
            if omitted:
                details = f"Details of the parameters, as JSON Schema: {json.dumps(omitted, ensure_ascii=False)}"
                function["description"] = f"{function.get('description', '')} {details}".lstrip()
        return tool | {"function": function}

    def _split(self, schema: Schema) -> tuple[Schema, Schema]:
        """Return the schema for the template, and the part of it that the template's summary would not do justice."""
        omitted = {keyword: value for keyword, value in schema.items() if keyword not in _FRAME_KEYWORDS}
        if omitted.get("additionalProperties") is False:
            del omitted["additionalProperties"]
        properties = schema.get("properties")
        if not isinstance(properties, dict):
            return schema, omitted

        given = dict(properties)
        for name, parameter in properties.items():
            if not isinstance(parameter, dict) or self._is_shown(name, parameter):
                continue
            # gpt-oss's template fails on the default of an enum or a union, unless that is a string.
            given[name] = _without(parameter, "default")
            has_shown_description = "description" in self.shown_keywords and name not in self.hidden_names
            details = _without(parameter, "description") if has_shown_description else parameter
            omitted.setdefault("properties", {})[name] = details
        return schema | {"properties": given}, omitted

    def _is_shown(self, name: str, parameter: Schema) -> bool:
        if name in self.hidden_names or not parameter.keys() - {"type", "title"} <= self.shown_keywords:
            return False
        if "enum" in parameter:
            return parameter.get("type") == "string" and isinstance(parameter.get("default", ""), str)
        if "items" in parameter:
            return any(parameter["items"] == {"type": scalar} for scalar in _SCALARS)
        return True


def shows_tool(probe: Probe, tool: Tool) -> bool:
    return has_words(_prompt_with(probe, tool), tool)


def _shows_keyword(probe: Probe, keyword: str) -> bool:
    kind, *values = _KEYWORD_SAMPLES[keyword]
    first, second = (_prompt_with(probe, sample_tool({"city": {"type": kind, keyword: value}})) for value in values)
    return first != second


def _prompt_with(probe: Probe, tool: Tool) -> str:
    return replace(probe, tools=[tool]).text(QUESTION)


def _without(schema: Schema, keyword: str) -> Schema:
    return {key: value for key, value in schema.items() if key != keyword}
