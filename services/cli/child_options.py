"""How `transom serve` hands options to its children: secrets as variables, and all others as flags."""

from typing import Any, NamedTuple

from transom.services.cli.flags import SECRET_FIELDS, flag_name, variable_name
from transom.services.engine.options import WorkerOptions
from transom.services.server.options import Options, ServerOptions


class WorkerSettings(NamedTuple):
    """All that one worker is started with."""

    role: str
    server: ServerOptions
    options: WorkerOptions


def as_flags(options: Options) -> list[str]:
    """Return the flags for the options that are neither secret nor at their default."""
    flags = []
    for name, given in options.model_dump(exclude_defaults=True, exclude=set(SECRET_FIELDS)).items():
        if given is True:
            flags.append(flag_name(name))
        else:
            flags.extend(f"{flag_name(name)}={value}" for value in _as_tuple(given))
    return flags


def as_environment(options: Options) -> dict[str, str]:
    """Return the variables for the secrets. Other users can read a command line, but not an environment."""
    environment = {}
    for name, given in options.model_dump(exclude_defaults=True, include=set(SECRET_FIELDS)).items():
        secrets = [secret.get_secret_value() for secret in _as_tuple(given)]
        environment[variable_name(name)] = " ".join(secrets)
    return environment


def _as_tuple(given: Any) -> tuple[Any, ...]:
    return given if isinstance(given, tuple) else (given,)
