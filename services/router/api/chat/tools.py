"""A function tool in the same terms for every API, and the choice among several."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from transom.services.router.api.bodies import Json
from transom.services.router.errors import ApiError
from transom.services.router.pipeline.output import Function


@dataclass(frozen=True)
class OfferedTool:
    name: str
    """The name by which the model knows it."""
    description: str | None
    parameters: Json | None
    is_strict: bool

    def for_template(self) -> Json:
        definition = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in definition.items() if value is not None}}


def callable_functions(tools: Sequence[OfferedTool], chosen_names: Collection[str] | None) -> tuple[Function, ...]:
    """Return the functions that `tool_choice` names, or all of them if it gives no names."""
    if chosen_names is not None:
        missing = set(chosen_names) - {tool.name for tool in tools}
        if missing:
            raise not_in_tools(f"the function {min(missing)[:200]!r}")
        tools = [tool for tool in tools if tool.name in chosen_names]
    return tuple(Function(tool.name, tool.parameters, tool.is_strict) for tool in tools)


def not_in_tools(chosen: str) -> ApiError:
    return ApiError(400, f"tool_choice asks for {chosen}, which is not in tools", "tool_choice")
