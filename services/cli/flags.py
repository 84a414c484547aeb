"""Turns Options classes into flags and back. A flag beats the environment, which beats the config file."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin
from urllib.parse import urlsplit

import click
from click.core import ParameterSource
from pydantic import FilePath, ValidationError
from pydantic.fields import FieldInfo

from transom.services.cli.config_file import ConfigFile
from transom.services.server.options import Options

SomeOptions = TypeVar("SomeOptions", bound=Options)
Command = TypeVar("Command", bound=Callable[..., None])

ENVIRONMENT_PREFIX = "TRANSOM_"
SECTIONS = ("serve", "router", "context", "generation")
_METAVARS: dict[object, str] = {int: "N", float: "NUMBER", FilePath: "FILE", Path: "PATH"}
# These reach children through the environment, which other users cannot read.
_SECRETS = ("api_key", "cluster_token")


class Url(click.ParamType[str]):
    name = "url"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            parts = urlsplit(value)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return value.rstrip("/")
        except ValueError:
            pass
        self.fail(f"{value!r} is not a URL such as http://127.0.0.1:8001", param, ctx)

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return rv.replace(",", " ").split()


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def variable_name(field: str) -> str:
    return ENVIRONMENT_PREFIX + field.upper()


def option(field: str, **settings: Any) -> Callable[[Command], Command]:
    return click.option(flag_name(field), envvar=variable_name(field), **settings)


def flags_for(*kinds: type[Options]) -> Callable[[Command], Command]:
    """Adds `--config` too."""

    def decorate(command: Command) -> Command:
        for name, field in reversed([item for kind in kinds for item in kind.model_fields.items()]):
            command = option(name, help=field.description, **_click_settings(name, field))(command)
        about = "A YAML file of options. Each option is also a variable, such as TRANSOM_PORT."
        eager = {"is_eager": True, "expose_value": False, "callback": _load_config}
        add_config: Callable[[Command], Command] = option("config", type=Path, metavar="FILE", help=about, **eager)
        return add_config(command)

    return decorate


def _click_settings(name: str, field: FieldInfo) -> dict[str, Any]:
    if field.annotation is bool:
        return {"is_flag": True}
    if get_origin(field.annotation) is tuple:
        return {"multiple": True, "metavar": "TEXT"}
    settings = {"default": field.default, "show_default": True}
    if get_origin(field.annotation) is Literal:
        return {**settings, "type": click.Choice(get_args(field.annotation))}
    kind, *_ = get_args(field.annotation) or [field.annotation]
    return {**settings, "type": str, "metavar": "SIZE" if name.endswith("cache_size") else _METAVARS.get(kind, "TEXT")}


def _load_config(ctx: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path is not None:
        group: Any = ctx.find_root().command
        params = {
            name: [p for p in group.commands[name].params if p.envvar and p.name != "config"] for name in SECTIONS
        }
        known = {section: [param.name for param in some] for section, some in params.items()}
        repeating = {param.name for some in params.values() for param in some if param.multiple}
        ctx.meta["config"] = config = ConfigFile(path, known, repeating)
        # `plan` and `doctor` speak of a generation worker.
        section = ctx.command.name if ctx.command.name in SECTIONS else "generation"
        ctx.default_map = {name: setting.value for name, setting in config.settings(str(section)).items()}
        ctx.meta["section"] = section


def parse_flags(kind: type[SomeOptions], flags: Mapping[str, Any], role: str | None = None) -> SomeOptions:
    """With `role`, that section of the file counts too, and beats the rest of the file."""
    ctx, values, origins = click.get_current_context(), {name: flags[name] for name in kind.model_fields}, {}
    config: ConfigFile | None = ctx.meta.get("config")
    settings = config.settings(ctx.meta["section"]) if config else {}
    settings |= config.own_settings(role) if config and role else {}
    if config and role and "model" in config.own_settings(role):
        raise click.UsageError(f"{config.path}: for serve, model must stand at the top, not under {role}")
    for name in values:
        if (source := ctx.get_parameter_source(name)) is ParameterSource.ENVIRONMENT:
            origins[name] = f" (from {variable_name(name)})"
        elif config and name in settings and source is not ParameterSource.COMMANDLINE:
            values[name], origins[name] = settings[name].value, f" (from {config.path}, line {settings[name].line})"
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        if fault["loc"]:
            name = str(fault["loc"][0])
            given = ",".join(values[name]) if isinstance(values[name], tuple | list) else values[name]
            reason = f"{flag_name(name)}{'' if name in _SECRETS else f' {given}'}: {reason}{origins.get(name, '')}"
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
        variable_name(name): " ".join(
            each.get_secret_value() for each in (given if isinstance(given, tuple) else [given])
        )
        for name, given in options.model_dump(exclude_defaults=True, include=set(_SECRETS)).items()
    }
