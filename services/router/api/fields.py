"""What all request bodies share: strict parsing, and the stated limits."""

from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from transom.proto.codec import first_fault
from transom.services.router.errors import ApiError

Json = dict[str, Any]

MAX_BODY_BYTES = 16 << 20
MAX_OPENING_BRACKETS = 250_000
MAX_COMMAS = 1_250_000
MAX_PROMPTS = 2048
MAX_N = 128
MAX_CHOICES = 8192
MAX_MESSAGES = 16384
MAX_TOOLS = 512
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if type(data) is dict else data


class Closed(Strict):
    """Refuses an unknown field by name, since it might change the output."""

    model_config = ConfigDict(extra="allow")

    without_effect: ClassVar[tuple[str, ...]] = ()
    neutral_values: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in self.without_effect and value not in self.neutral_values.get(name, ()):
                raise ApiError(400, f"{name[:100]} is not supported", name[:100])
        return self


SomeBody = TypeVar("SomeBody", bound=Strict)


def parse_body(kind: type[SomeBody], data: bytes) -> SomeBody:
    """The parser refuses nesting deeper than 200, and lone surrogates."""
    # Parsing holds the GIL for a time that grows with the number of values, and these counts bound that.
    if data.count(b"[") + data.count(b"{") > MAX_OPENING_BRACKETS or data.count(b",") > MAX_COMMAS:
        raise ApiError(413, f"the body has over {MAX_OPENING_BRACKETS} opening brackets or {MAX_COMMAS} commas")
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        location = error.errors(include_input=False)[0]["loc"]
        raise ApiError(400, first_fault(error), str(location[0]) if location else None) from None
