"""The tools that a body offers, and its choice among them."""

from typing import Literal, Self

from pydantic import Field, model_validator

from transom.services.router.api.bodies import Json, Open, Strict
from transom.services.router.api.chat.tools import OfferedTool
from transom.services.router.api.limits import MAX_TOOL_NAME_CHARACTERS, MAX_TOOLS, TOOL_NAME_PATTERN
from transom.services.router.api.unions import StringOrObject


class Function(Open):
    """A function that the model may call. `parameters` is the JSON schema of its arguments."""

    name: str = Field(max_length=MAX_TOOL_NAME_CHARACTERS, pattern=TOOL_NAME_PATTERN)
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(Open):
    type: Literal["function"] = "function"
    function: Function

    @model_validator(mode="after")
    def _has_its_schema_in_place(self) -> Self:
        """An unknown key is only a label, unless it holds the schema that the function lacks."""
        if self.function.parameters is not None:
            return self
        for key, value in (self.unknown | self.function.unknown).items():
            if isinstance(value, dict) and (key == "properties" or "properties" in value):
                raise ValueError(f"{key[:100]} is not read; the schema of the arguments goes in function.parameters")
        return self

    def offered(self) -> OfferedTool:
        function = self.function
        return OfferedTool(function.name, function.description, function.parameters, function.strict)


class FunctionName(Strict):
    name: str


class NamedTool(Strict):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Strict):
    """Lets the model call only some of the tools. The prompt still lists all, so its KV can be reused."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class ChosenTools(Strict):
    """A `tool_choice` that forces one call to a `function`, or that has a list of `allowed_tools`."""

    type: Literal["function", "allowed_tools"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _has_what_its_type_says(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"{self.type} is missing")
        return self

    def as_allowed_tools(self) -> AllowedTools:
        """A named function is a list of one, to which a call is required."""
        if self.type == "allowed_tools" and self.allowed_tools:
            return self.allowed_tools
        assert self.function is not None
        return AllowedTools(mode="required", tools=[NamedTool(function=self.function)])


ToolChoice = StringOrObject[Literal["none", "auto", "required"], ChosenTools]
