"""Prints each command's flags and arguments. Hidden ones pass only between processes of one tree, and are left out."""

import json

import click
from internals import cli


def commands(command, name):
    yield name, command
    for word, subcommand in getattr(command, "commands", {}).items():
        if not subcommand.hidden:
            yield from commands(subcommand, f"{name} {word}")


def describe_command(command):
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    options = [each for each in command.params if isinstance(each, click.Option) and not each.hidden]
    named = {f"argument {position}": each for position, each in enumerate(arguments, 1)}
    named |= {flag: each for each in options for flag in [*each.opts, *each.secondary_opts]}
    required = [name for name, each in named.items() if each.required]
    return {"required": required} | {name: describe_parameter(each) for name, each in named.items()}


def describe_parameter(parameter):
    facts = parameter.to_info_dict()
    description = {"is_switch": facts.get("is_flag", False), "default": json.dumps(facts["default"])}
    if facts["envvar"]:
        description["variables"] = [facts["envvar"]] if isinstance(facts["envvar"], str) else facts["envvar"]
    if facts["multiple"]:
        description["repeats"] = True
    if "choices" in facts["type"]:
        description["choices"] = facts["type"]["choices"]
    return description


print(json.dumps({name: describe_command(command) for name, command in commands(cli, "transom")}))
