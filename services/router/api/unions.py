"""Annotations for the places in a body that take one of several shapes. Their errors speak the client's terms."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, Discriminator, FailFast, GetCoreSchemaHandler, Tag, ValidationError, WrapValidator
from pydantic_core import CoreSchema, InitErrorDetails, PydanticCustomError, core_schema

_MOST_QUOTED_CHARACTERS = 100

_Choices = TypeVar("_Choices")
_SomeObject = TypeVar("_SomeObject")


def _hide_tag(data: Any, validate: Callable[[Any], Any]) -> Any:
    """pydantic puts the tag of a union's member into an error's place, where it reads like a key of the client's."""
    try:
        return validate(data)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        reason = PydanticCustomError(fault["type"], fault["msg"])
        untagged = InitErrorDetails(type=reason, loc=fault["loc"][1:], input=None)
        raise ValidationError.from_exception_data(error.title, [untagged]) from None


StringOrObject = Annotated[
    Annotated[_Choices, Tag("string")] | Annotated[_SomeObject, Tag("object")],
    Discriminator(lambda value: "object" if isinstance(value, dict | BaseModel) else "string"),
    WrapValidator(_hide_tag),
]
"""An error is about the kind that the client meant, rather than the first."""


@dataclass(frozen=True)
class ChosenBy:
    """Annotates a class or a union of them, whose `key` is a Literal. Any other value of it is refused by name."""

    key: str
    default: str | None = None
    advice: str = ""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        classes = get_args(source) or (source,)
        tags = [tag for each in classes for tag in get_args(each.model_fields[self.key].annotation)]
        if len(classes) > 1:
            source = Annotated[source, Discriminator(self.key), WrapValidator(_hide_tag)]
        check_tag = partial(self._check_tag, tags)
        return core_schema.no_info_before_validator_function(check_tag, handler.generate_schema(source))

    def _check_tag(self, tags: list[str], data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = data.get(self.key)
        if given is None and self.default is not None:
            return data | {self.key: self.default}
        if given not in tags:
            fault = "is missing" if given is None else f"{str(given)[:_MOST_QUOTED_CHARACTERS]} is not supported"
            raise ValueError(f"{self.key} {fault}; it may be {' or '.join(tags)}{self.advice}")
        return data


class _MayBeText:
    """Lets a string stand for a list of parts, which then has one part of the type `text`."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        parts = handler(source)
        accepted = core_schema.union_schema([core_schema.str_schema(), parts])
        return core_schema.no_info_before_validator_function(self._expand, parts, json_schema_input_schema=accepted)

    @staticmethod
    def _expand(content: Any) -> Any:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        if not isinstance(content, list):
            raise ValueError("Input should be a string or a list")
        return content


TextOrList = Annotated[list[_SomeObject], FailFast(), _MayBeText()]
