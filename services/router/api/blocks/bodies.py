"""The parts from which the bodies of both APIs are made."""

from typing import Annotated

from pydantic import Field

from transom.services.router.api.bodies import Json
from transom.services.router.api.limits import MAX_TOOL_NAME_CHARACTERS, TOOL_NAME_PATTERN
from transom.services.router.api.sampling import SampledBody

ToolName = Annotated[str, Field(max_length=MAX_TOOL_NAME_CHARACTERS, pattern=TOOL_NAME_PATTERN)]


class TurnBody(SampledBody):
    """The fields that both APIs have, with vLLM's extra ones."""

    chat_template_kwargs: Json = Field({})
