"""A request's function tools, alone or in namespaces, and its choice among them."""

from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field

from transom.services.router.api.blocks.bodies import ToolName
from transom.services.router.api.bodies import Json, Part
from transom.services.router.api.chat.tools import OfferedTool, not_in_tools
from transom.services.router.api.limits import MAX_TOOL_NAME_CHARACTERS, MAX_TOOLS
from transom.services.router.api.unions import ChosenBy, StringOrObject
from transom.services.router.errors import ApiError, LimitError

# Templates know no namespaces. A dot would be plainer, but gpt-oss and Kimi use it in their own formats.
_SEPARATOR = "__"


class QualifiedName(NamedTuple):
    """A function as the client knows it."""

    namespace: str | None
    name: str

    def for_model(self) -> str:
        return f"{self.namespace}{_SEPARATOR}{self.name}" if self.namespace else self.name


class FunctionTool(Part):
    """A function that the model may call. `parameters` is the JSON schema of its arguments."""

    # The client's function has to keep to `output_schema`, and the model only reads what it returns.
    without_effect = ("output_schema",)
    neutral_values: ClassVar = {"defer_loading": (False,), "allowed_callers": (["direct"],)}

    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class NamespaceTool(Part):
    """A group of functions. The model knows each as NAMESPACE__NAME."""

    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Annotated[FunctionTool, ChosenBy("type")]] = Field(max_length=MAX_TOOLS, fail_fast=True)


_HOSTED_TOOLS_ADVICE = '. To keep Codex from offering web_search, set web_search = "disabled"'
AnyTool = Annotated[FunctionTool | NamespaceTool, ChosenBy("type", advice=_HOSTED_TOOLS_ADVICE)]


class ChosenFunction(Part):
    """Names one of the functions. As a `tool_choice`, it forces one call to that."""

    type: Literal["function"]
    name: str
    namespace: str | None = Field(None, exclude_if=lambda namespace: namespace is None)


class ChosenNamespace(Part):
    type: Literal["namespace"]
    name: str


_Chosen = Annotated[ChosenFunction | ChosenNamespace, ChosenBy("type")]


class AllowedFunctions(Part):
    """Lets the model call only some of the tools. The prompt still lists all, so its KV can be reused."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Chosen] = Field(max_length=MAX_TOOLS, fail_fast=True)


_Mode = Literal["none", "auto", "required"]
ToolChoice = StringOrObject[_Mode, Annotated[ChosenFunction | AllowedFunctions, ChosenBy("type")]]


def mode_of(choice: ToolChoice) -> _Mode:
    if isinstance(choice, ChosenFunction):
        return "required"
    return choice.mode if isinstance(choice, AllowedFunctions) else choice


class Toolbox:
    """A request's functions in one flat list, as templates take them."""

    def __init__(self, tools: list[FunctionTool | NamespaceTool]) -> None:
        self.offered: list[OfferedTool] = []
        self.client_names: dict[str, QualifiedName] = {}
        """By the names that the model knows."""
        for tool in tools:
            if isinstance(tool, FunctionTool):
                self._add(QualifiedName(None, tool.name), tool, tool.description)
            else:
                self._add_namespace(tool)

    def chosen_names(self, choice: ToolChoice) -> set[str] | None:
        """Return the model's names for the functions that `choice` lists, or None if it is only a mode."""
        if isinstance(choice, str):
            return None
        chosen = choice.tools if isinstance(choice, AllowedFunctions) else [choice]
        return {name for each in chosen for name in self._names_meant_by(each)}

    def _add_namespace(self, namespace: NamespaceTool) -> None:
        for number, function in enumerate(namespace.tools):
            description = function.description
            if number == 0 and namespace.description:
                about_all = f"About all {namespace.name}{_SEPARATOR}* tools: {namespace.description}"
                description = f"{description}\n\n{about_all}" if description else about_all
            self._add(QualifiedName(namespace.name, function.name), function, description)

    def _add(self, client_name: QualifiedName, function: FunctionTool, description: str | None) -> None:
        name = client_name.for_model()
        if len(self.offered) == MAX_TOOLS:
            raise LimitError(f"tools: with those in namespaces, there are more than the limit of {MAX_TOOLS}", "tools")
        if len(name) > MAX_TOOL_NAME_CHARACTERS:
            raise LimitError(
                f"tools: {name} is longer than the limit of {MAX_TOOL_NAME_CHARACTERS} characters", "tools"
            )
        if name in self.client_names:
            raise ApiError(400, f"tools: the model would know two functions as {name}", "tools")
        self.client_names[name] = client_name
        self.offered.append(OfferedTool(name, description, function.parameters, is_strict=bool(function.strict)))

    def _names_meant_by(self, chosen: ChosenFunction | ChosenNamespace) -> list[str]:
        known = self.client_names.items()
        if isinstance(chosen, ChosenNamespace):
            names = [name for name, client_name in known if client_name.namespace == chosen.name]
        else:
            names = [name for name, client_name in known if client_name == (chosen.namespace, chosen.name)]
            # OpenAI's SDK has no way to give the namespace here.
            if not names and chosen.namespace is None:
                names = [name for name, client_name in known if client_name.name == chosen.name]
        if not names:
            raise not_in_tools(f"the {chosen.type} {chosen.name[:200]!r}")
        return names
