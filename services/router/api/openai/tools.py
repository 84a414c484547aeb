"""The tools that a body offers, and its choice among them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from transom.services.router.api.bodies import Json, Open, Strict
from transom.services.router.api.limits import MAX_TOOL_NAME_CHARACTERS, MAX_TOOLS, TOOL_NAME_PATTERN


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

    def for_template(self) -> Json:
        definition = self.function.model_dump(include={"name", "description", "parameters"}, exclude_none=True)
        return {"type": self.type, "function": definition}


class FunctionName(Strict):
    name: str


class NamedTool(Strict):
    """Names one of the tools. As a `tool_choice`, it forces one call to that."""

    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Strict):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedToolsChoice(Strict):
    """Lets the model call only some of the tools. The prompt still lists all, so its KV can be reused."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _kind_of_choice(choice: Any) -> str:
    if not isinstance(choice, dict):
        return "mode"
    return "allowed" if choice.get("type") == "allowed_tools" else "named"


# With a discriminator, an error is about the kind that the client meant, rather than the first.
ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("mode")]
    | Annotated[NamedTool, Tag("named")]
    | Annotated[AllowedToolsChoice, Tag("allowed")],
    Discriminator(_kind_of_choice),
]
