"""How every request body is parsed: strictly, in bounded time, and with errors that name the field."""

from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from transom.proto.codec import first_fault
from transom.services.router.api.limits import MAX_COMMAS, MAX_OPENING_BRACKETS
from transom.services.router.errors import ApiError

Json = dict[str, Any]


class Strict(BaseModel):
    """The base of all objects in a body. No value is converted to another type, and a null means the default.

    The name and the docstring of a subclass appear in `/openapi.json`.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, data: Any) -> Any:
        if type(data) is not dict:
            return data
        return {name: value for name, value in data.items() if value is not None}


class Closed(Strict):
    """The base of whole bodies. It refuses an unknown field by name, since that might have changed the output."""

    model_config = ConfigDict(extra="allow")

    without_effect: ClassVar[tuple[str, ...]] = ()
    """Fields that are accepted and ignored, whatever their value."""
    neutral_values: ClassVar[dict[str, tuple[object, ...]]] = {}
    """Fields that are not supported, with the values that are accepted because they change nothing."""

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        unknown_fields = self.model_extra or {}
        for name, value in unknown_fields.items():
            if name in self.without_effect or value in self.neutral_values.get(name, ()):
                continue
            shown_name = name[:100]
            raise ApiError(400, f"{shown_name} is not supported", shown_name)
        return self


SomeBody = TypeVar("SomeBody", bound=Strict)


def parse_body(body_type: type[SomeBody], data: bytes) -> SomeBody:
    """Parse and validate a JSON body. The parser itself refuses nesting deeper than 200, and lone surrogates."""
    # Parsing holds the GIL for a time that grows with the number of values, and these counts bound that.
    opening_brackets = data.count(b"[") + data.count(b"{")
    if opening_brackets > MAX_OPENING_BRACKETS or data.count(b",") > MAX_COMMAS:
        raise ApiError(413, f"the body has over {MAX_OPENING_BRACKETS} opening brackets or {MAX_COMMAS} commas")
    try:
        return body_type.model_validate_json(data)
    except ValidationError as error:
        location = error.errors(include_input=False)[0]["loc"]
        field = str(location[0]) if location else None
        raise ApiError(400, first_fault(error), field) from None
