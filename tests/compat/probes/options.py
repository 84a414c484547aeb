"""Prints the option values that each command takes from each config file. The argument is a folder of such files."""

import json
import sys
from pathlib import Path

import click
import internals
from pydantic import SecretStr

ROLES = {
    "serve": ["router", "context", "generation"],
    "router": ["router"],
    "context": ["context"],
    "generation": ["generation"],
    "plan": ["generation"],
}
COMMANDS_OWN = ["model", "context", "generation", "context_url", "generation_url"]


def parse(file, command, role):
    with internals.cli.commands[command].make_context(
        command, [f"--config={file}"], parent=click.Context(internals.cli)
    ) as context:
        own = {name: context.params[name] for name in COMMANDS_OWN if name in context.params}
        return own | internals.options(context, role)


def as_text(value):
    return value.get_secret_value() if isinstance(value, SecretStr) else str(value)


values = {
    file.name: {f"{command}, as {role}": parse(file, command, role) for command in ROLES for role in ROLES[command]}
    for file in sorted(Path(sys.argv[1]).glob("*.yaml"))
}
print(json.dumps(values, default=as_text))
