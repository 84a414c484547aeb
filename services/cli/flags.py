"""Turns Options classes into command-line flags, and back."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

import click
from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo

from transom.services.engine.options import Options

SomeOptions = TypeVar("SomeOptions", bound=Options)
Command = TypeVar("Command", bound=Callable[..., None])

_METAVARS: dict[object, str] = {int: "N", float: "NUMBER", ByteSize: "SIZE"}


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def flags_for(*kinds: type[Options]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for name, field in reversed([item for kind in kinds for item in kind.model_fields.items()]):
            command = click.option(flag_name(name), help=field.description, **_click_settings(field))(command)
        return command

    return decorate


def _click_settings(field: FieldInfo) -> dict[str, Any]:
    if field.annotation is bool:
        return {"is_flag": True}
    settings = {"default": field.default, "show_default": True}
    if get_origin(field.annotation) is Literal:
        return {**settings, "type": click.Choice(get_args(field.annotation))}
    kind, *_ = get_args(field.annotation) or [field.annotation]
    return {**settings, "type": str, "metavar": _METAVARS.get(kind, "TEXT")}


def parse_flags(kind: type[SomeOptions], flags: Mapping[str, Any]) -> SomeOptions:
    try:
        return kind.model_validate({name: flags[name] for name in kind.model_fields})
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        raise click.UsageError(f"{flag_name(str(fault['loc'][0]))} {fault['input']}: {reason}") from None


def as_flags(options: Options) -> list[str]:
    """The flags that give `options` to another process."""
    return [
        flag_name(name) if value is True else f"{flag_name(name)}={value}"
        for name, value in options.model_dump(exclude_defaults=True).items()
    ]
