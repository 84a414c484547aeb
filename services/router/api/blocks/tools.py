"""A function tool in the terms of neither API."""

from dataclasses import dataclass

from transom.services.router.api.bodies import Json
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

    def for_grammar(self) -> Function:
        return Function(self.name, self.parameters, self.is_strict)
