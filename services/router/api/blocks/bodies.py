"""The parts from which the bodies of both APIs are made."""

from functools import partial
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BeforeValidator, FailFast, Field, GetCoreSchemaHandler, model_validator
from pydantic_core import CoreSchema, core_schema

from transom.services.router.api.bodies import Json, Strict
from transom.services.router.api.limits import MAX_TOOL_NAME_CHARACTERS, TOOL_NAME_PATTERN
from transom.services.router.api.sampling import SampledBody

ToolName = Annotated[str, Field(max_length=MAX_TOOL_NAME_CHARACTERS, pattern=TOOL_NAME_PATTERN)]

_MOST_QUOTED_CHARACTERS = 100


class Part(Strict):
    """The base of the objects inside a body. It refuses an unknown key by its name and its place."""

    without_effect: ClassVar[tuple[str, ...]] = ()
    """Keys that are accepted and ignored, whatever their value."""
    neutral_values: ClassVar[dict[str, tuple[object, ...]]] = {}
    """Keys that are not supported, with the values that are accepted because they change nothing."""

    # This comes before the fields are checked, so that a misspelt key is named rather than missed.
    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known_keys = {field.alias or name for name, field in cls.model_fields.items()}
        for key, value in data.items():
            is_harmless = value is None or key in cls.without_effect or value in cls.neutral_values.get(key, ())
            if key not in known_keys and not is_harmless:
                raise ValueError(f"{key[:_MOST_QUOTED_CHARACTERS]} is not supported")
        return data


def only_types(*types: str, default: str | None = None, advice: str = "") -> BeforeValidator:
    """Annotate an object or a union of them, so that it refuses any other `type` by name."""
    return BeforeValidator(partial(_check_type, types, default, advice))


def _check_type(types: tuple[str, ...], default: str | None, advice: str, data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    given = data.get("type")
    if given is None and default is not None:
        return data | {"type": default}
    if given not in types:
        fault = "type is missing" if given is None else f"type {str(given)[:_MOST_QUOTED_CHARACTERS]} is not supported"
        raise ValueError(f"{fault}; it may be {' or '.join(types)}{advice}")
    return data


class _MayBeText:
    """Lets a string stand for a list of parts, which then has one part of the type `text`."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        parts = handler(source)
        accepted = core_schema.union_schema([core_schema.str_schema(), parts])
        return core_schema.no_info_before_validator_function(self._expand, parts, json_schema_input_schema=accepted)

    @staticmethod
    def _expand(content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


_SomePart = TypeVar("_SomePart")
TextOrList = Annotated[list[_SomePart], FailFast(), _MayBeText()]


class TurnBody(SampledBody):
    """The fields that both APIs have, with vLLM's extra ones."""

    chat_template_kwargs: Json = Field({})
