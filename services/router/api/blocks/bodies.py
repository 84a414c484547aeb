"""The parts from which the bodies of both APIs are made."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from transom.services.router.api.bodies import Json, Selective
from transom.services.router.api.limits import MAX_TOOL_NAME_CHARACTERS, TOOL_NAME_PATTERN
from transom.services.router.api.sampling import SampledBody

ToolName = Annotated[str, Field(max_length=MAX_TOOL_NAME_CHARACTERS, pattern=TOOL_NAME_PATTERN)]

_MOST_QUOTED_CHARACTERS = 100


class Part(Selective):
    """The base of the objects inside a body. It refuses an unknown key by its name and its place."""

    # This comes before the fields are checked, so that a misspelt key is named rather than missed.
    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known_keys = {field.alias or name for name, field in cls.model_fields.items()}
        for key, value in data.items():
            if key not in known_keys and not cls.is_harmless(key, value):
                raise ValueError(f"{key[:_MOST_QUOTED_CHARACTERS]} is not supported")
        return data


class TurnBody(SampledBody):
    """The fields that both APIs have, with vLLM's extra ones."""

    chat_template_kwargs: Json = Field({})
