"""Turns Options classes into command-line flags, and back."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import click
from pydantic import ByteSize, FilePath, ValidationError
from pydantic.fields import FieldInfo

from transom.services.engine.options import Options

SomeOptions = TypeVar("SomeOptions", bound=Options)
Command = TypeVar("Command", bound=Callable[..., None])

_METAVARS: dict[object, str] = {int: "N", float: "NUMBER", ByteSize: "SIZE", FilePath: "FILE", Path: "FOLDER"}
# These reach children through the environment, which other users cannot read.
_SECRETS = {"api_key": "TRANSOM_API_KEY", "cluster_token": "TRANSOM_CLUSTER_TOKEN"}


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def flags_for(*kinds: type[Options]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for name, field in reversed([item for kind in kinds for item in kind.model_fields.items()]):
            settings = _click_settings(field)
            if name in _SECRETS:
                settings |= {"envvar": _SECRETS[name], "show_envvar": True}
            command = click.option(flag_name(name), help=field.description, **settings)(command)
        return command

    return decorate


def _click_settings(field: FieldInfo) -> dict[str, Any]:
    if field.annotation is bool:
        return {"is_flag": True}
    if get_origin(field.annotation) is tuple:
        return {"multiple": True, "metavar": "TEXT"}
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
        if fault["loc"]:
            name = str(fault["loc"][0])
            value = ",".join(fault["input"]) if isinstance(fault["input"], tuple) else fault["input"]
            reason = f"{flag_name(name)}: {reason}" if name in _SECRETS else f"{flag_name(name)} {value}: {reason}"
        raise click.UsageError(reason) from None


def as_flags(options: Options) -> list[str]:
    """The flags that, with `as_environment`, give `options` to another process."""
    return [
        flag_name(name) if value is True else f"{flag_name(name)}={value}"
        for name, given in options.model_dump(exclude_defaults=True, exclude=set(_SECRETS)).items()
        for value in (given if isinstance(given, tuple) else [given])
    ]


def as_environment(options: Options) -> dict[str, str]:
    return {
        _SECRETS[name]: " ".join(
            secret.get_secret_value() for secret in (secrets if isinstance(secrets, tuple) else [secrets])
        )
        for name, secrets in options.model_dump(exclude_defaults=True, include=set(_SECRETS)).items()
    }
