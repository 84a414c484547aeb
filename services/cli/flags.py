"""Makes click flags of the fields of Options classes, and Options of what the user gave.

The field `kv_cache_size` is the flag `--kv-cache-size`, the variable `TRANSOM_KV_CACHE_SIZE` and the config key
`kv-cache-size`. A flag beats the environment, which beats the config file. Click only collects text; pydantic
converts and checks it.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import click
from click.core import ParameterSource
from pydantic import FilePath, ValidationError
from pydantic.fields import FieldInfo

from transom.proto.workers import RoleName
from transom.services.cli.config_file import ConfigFile, Setting
from transom.services.engine.options import WorkerOptions
from transom.services.server.options import Options
from transom.services.server.sockets import is_http_url

SomeOptions = TypeVar("SomeOptions", bound=Options)
Command = TypeVar("Command", bound=Callable[..., None])

# The values of these fields never appear in an error message.
SECRET_FIELDS = ("api_key", "cluster_token", "kv_store")

# The commands that have a section in the config file.
_SECTIONS = ("serve", "router", "context", "generation")
_METAVARS: dict[object, str] = {int: "N", float: "NUMBER", FilePath: "FILE", Path: "PATH"}


class Url(click.ParamType[str]):
    """The base URL of a server. A variable may hold several, with commas or spaces in between."""

    name = "url"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not is_http_url(value):
            self.fail(f"{value!r} is not a URL such as http://127.0.0.1:8001", param, ctx)
        return value.rstrip("/")

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return rv.replace(",", " ").split()


class Assignment(click.ParamType[tuple[str, str]]):
    """One of a worker's options with its value, such as `pipeline-parallel-size=4`. A switch needs none."""

    name = "option=value"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str, str]:
        key, equals, text = value.partition("=")
        field = key.strip().removeprefix("--").replace("-", "_")
        known = WorkerOptions.model_fields.get(field)
        if known and known.annotation is bool and not equals:
            return field, "true"
        if not (known and equals):
            self.fail(f"{value!r} is not a worker's option and its value, such as pipeline-parallel-size=4", param, ctx)
        return field, text.strip()


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def variable_name(field: str) -> str:
    return f"TRANSOM_{field.upper()}"


def option(field: str, **settings: Any) -> Callable[[Command], Command]:
    """Declare a click option that can also be given as a variable, and so in the config file."""
    return click.option(flag_name(field), envvar=variable_name(field), **settings)


def flags_for(*option_classes: type[Options]) -> Callable[[Command], Command]:
    """Give a command `--config`, and a flag for each field of these classes."""
    fields = [item for option_class in option_classes for item in option_class.model_fields.items()]

    def decorate(command: Command) -> Command:
        # The help lists last what is added first.
        for name, field in reversed(fields):
            command = option(name, help=field.description, **_click_settings(name, field))(command)
        return _add_config_option(command)

    return decorate


def _add_config_option(command: Command) -> Command:
    summary = "A YAML file of options. Each option is also an environment variable, such as TRANSOM_PORT."
    add_option: Callable[[Command], Command] = option(
        "config", type=Path, metavar="FILE", help=summary, is_eager=True, expose_value=False, callback=_load_config
    )
    return add_option(command)


def _click_settings(name: str, field: FieldInfo) -> dict[str, Any]:
    if field.annotation is bool:
        return {"is_flag": True}
    if get_origin(field.annotation) is tuple:
        return {"multiple": True, "metavar": "TEXT"}
    settings = {"default": field.default, "show_default": True}
    if get_origin(field.annotation) is Literal:
        return settings | {"type": click.Choice(get_args(field.annotation))}
    return settings | {"type": str, "metavar": _metavar(name, field)}


def _metavar(name: str, field: FieldInfo) -> str:
    """Choose the word that stands for a flag's value in the help. Of a union, the first type decides."""
    if name.endswith("cache_size"):
        return "SIZE"
    if name == "speculative_config":
        return "JSON"
    if name == "kv_store":
        return "URL"
    union_members = get_args(field.annotation)
    value_type = union_members[0] if union_members else field.annotation
    return _METAVARS.get(value_type, "TEXT")


def _load_config(ctx: click.Context, _: click.Parameter, path: Path | None) -> None:
    """Make the file's settings the command's defaults. Click calls this before it looks at any other option."""
    if path is None:
        return
    group: Any = ctx.find_root().command
    options_by_section = {}
    repeatable = set()
    for section in _SECTIONS:
        params = [param for param in group.commands[section].params if param.envvar and param.name != "config"]
        options_by_section[section] = [param.name for param in params]
        repeatable |= {param.name for param in params if param.multiple}

    config = ConfigFile(path, options_by_section, repeatable)
    ctx.meta["config"] = config
    settings = config.settings(_section_of(ctx))
    ctx.default_map = {name: setting.value for name, setting in settings.items()}


def _section_of(ctx: click.Context) -> str:
    name = str(ctx.command.name)
    # `plan` and `doctor` have no section, and speak of a generation worker.
    return name if name in _SECTIONS else "generation"


def parse_flags(
    option_class: type[SomeOptions],
    flags: Mapping[str, Any],
    role: str | None = None,
    changes: Mapping[str, str] | None = None,
) -> SomeOptions:
    """Build validated options from the values that click gave the running command, or raise a usage error.

    `serve` and `plan` build options for several processes, and name the `role` of each. That role's section of the
    config file then counts too, and beats the rest of the file. `changes` beat everything.
    """
    ctx = click.get_current_context()
    config: ConfigFile | None = ctx.meta.get("config")
    in_file = _file_settings(config, _section_of(ctx), role) if config else {}

    values = {name: flags[name] for name in option_class.model_fields}
    origins = {}
    for name in values:
        source = ctx.get_parameter_source(name)
        if source is ParameterSource.ENVIRONMENT:
            origins[name] = variable_name(name)
        elif config and name in in_file and source is not ParameterSource.COMMANDLINE:
            values[name] = in_file[name].value
            origins[name] = f"{config.path}, line {in_file[name].line}"
        elif source is ParameterSource.DEFAULT_MAP:  # It is from another role's section.
            values[name] = option_class.model_fields[name].default
    for name, text in (changes or {}).items():
        values[name] = text
        origins.pop(name, None)
    try:
        return option_class.model_validate(values)
    except ValidationError as error:
        raise click.UsageError(_describe_first_error(error, values, origins)) from None


def parse_worker_flags(
    flags: Mapping[str, Any], role: RoleName, changes: Mapping[str, str] | None = None
) -> WorkerOptions:
    """As `parse_flags`. A --context-parallel-size that is given to both roles is only the generation workers'."""
    ctx = click.get_current_context()
    config: ConfigFile | None = ctx.meta.get("config")
    name = "context_parallel_size"
    is_own_flag = ctx.command.name == role and ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE
    is_in_own_section = config is not None and name in config.own_settings(role)
    is_left_out = role == "context" and not (is_own_flag or is_in_own_section)
    left_out = {name: "1"} if is_left_out else {}
    return parse_flags(WorkerOptions, flags, role, {**left_out, **(changes or {})})


def _file_settings(config: ConfigFile, section: str, role: str | None) -> dict[str, Setting]:
    if role is None or section != "serve":
        return config.settings(role or section)
    for_role = config.own_settings(role)
    if "model" in for_role:
        raise click.UsageError(f"{config.path}: for serve, model must stand at the top, not under {role}")
    return config.settings(section) | for_role


def _describe_first_error(error: ValidationError, values: Mapping[str, Any], origins: Mapping[str, str]) -> str:
    """Word a validation error as `--flag VALUE: reason (from ORIGIN)`."""
    first = error.errors()[0]
    reason = first["msg"].removeprefix("Value error, ")
    if not first["loc"]:
        # A check across several fields names the flags by itself.
        return reason

    name = str(first["loc"][0])
    inner_fields = [part for part in first["loc"][1:] if isinstance(part, str)]
    if name.endswith("_config") and inner_fields:
        reason = f"{inner_fields[0]}: {reason}"
    given = values[name]
    if isinstance(given, tuple | list):
        given = ",".join(given)
    subject = flag_name(name) if name in SECRET_FIELDS else f"{flag_name(name)} {given}"
    origin = f" (from {origins[name]})" if name in origins else ""
    return f"{subject}: {reason}{origin}"
