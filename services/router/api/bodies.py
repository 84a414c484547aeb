"""How every request body is parsed: strictly, in bounded time, and with errors that name the field."""

from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from transom.proto.codec import first_fault
from transom.services.router.api.limits import MAX_COMMAS, MAX_FIELDS, MAX_OPENING_BRACKETS
from transom.services.router.errors import ApiError, LimitError

Json = dict[str, Any]

_MOST_QUOTED_CHARACTERS = 100

# pydantic's names for too many items or characters, and the numbers whose upper bound is a limit of ours.
_TOO_LONG = ("too_long", "string_too_long")
_LIMITED_NUMBERS = ("n", "logprobs", "top_logprobs", "prompt_logprobs")
# pydantic words these in Python's terms, with the names of our classes.
_NOT_AN_OBJECT = ("model_type", "model_attributes_type", "dict_type")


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
        if len(data) > MAX_FIELDS:
            raise LimitError(f"an object in the body has {len(data)} fields; the limit is {MAX_FIELDS}")
        return {name: value for name, value in data.items() if value is not None}

    def given(self, name: str) -> Any:
        """Return a field's value if the client sent one, and None in place of its default."""
        return getattr(self, name) if name in self.model_fields_set else None


class Open(Strict):
    """The base of objects that keep the fields that they do not know, to look at them."""

    model_config = ConfigDict(extra="allow")

    @property
    def unknown(self) -> Json:
        return self.model_extra or {}


class Selective(Strict):
    """The base of objects that refuse an unknown field by name, since that might have changed the output."""

    without_effect: ClassVar[tuple[str, ...]] = ()
    """Fields that are accepted and ignored, whatever their value."""
    neutral_values: ClassVar[dict[str, tuple[object, ...]]] = {}
    """Fields that are not supported, with the values that are accepted because they change nothing."""

    @classmethod
    def is_harmless(cls, name: str, value: object) -> bool:
        return value is None or name in cls.without_effect or value in cls.neutral_values.get(name, ())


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


class Closed(Open, Selective):
    """The base of whole bodies. The unknown field is the error's `param`."""

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in self.unknown.items():
            if not self.is_harmless(name, value):
                shown_name = name[:_MOST_QUOTED_CHARACTERS]
                raise ApiError(400, f"{shown_name} is not supported", shown_name)
        return self


SomeBody = TypeVar("SomeBody", bound=Strict)


def parse_body(body_type: type[SomeBody], data: bytes) -> SomeBody:
    """Parse and validate a JSON body. The parser itself refuses nesting deeper than 200, and lone surrogates."""
    check_value_count(data, "the body has", status=413)
    # Validating the JSON itself would build a second tree of it, and take over twice the memory.
    try:
        parsed = from_json(data)
    except ValueError as error:
        raise ApiError(400, f"Invalid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ApiError(400, "Input should be an object")
    try:
        return body_type.model_validate(parsed)
    except ValidationError as error:
        raise _refusal(error) from None


def check_value_count(json_text: bytes, subject: str, field: str | None = None, status: int = 400) -> None:
    """Bound the time and memory that parsing will take.

    JSON inside a string needs its own check, since escapes can hide its brackets and commas from the body's.
    """
    if count_opening_brackets(json_text) > MAX_OPENING_BRACKETS or json_text.count(b",") > MAX_COMMAS:
        message = f"{subject} over {MAX_OPENING_BRACKETS} opening brackets or {MAX_COMMAS} commas"
        raise LimitError(message, field, status)


def count_opening_brackets(data: bytes) -> int:
    return data.count(b"[") + data.count(b"{")


def _refusal(error: ValidationError) -> ApiError:
    fault = error.errors(include_input=False)[0]
    field = str(fault["loc"][0]) if fault["loc"] else None
    if fault["type"] in _TOO_LONG or (fault["type"] == "less_than_equal" and field in _LIMITED_NUMBERS):
        return LimitError(first_fault(error), field)
    if fault["type"] in _NOT_AN_OBJECT:
        return ApiError(400, f"{'.'.join(map(str, fault['loc']))}: Input should be an object", field)
    return ApiError(400, first_fault(error), field)
