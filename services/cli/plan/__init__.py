"""`transom plan`: what each rank would hold, and what a transfer would move."""

import json

import click

from transom.services.cli.plan.figures import make_plan
from transom.services.cli.plan.tables import print_tables
from transom.services.engine.options import WorkerOptions
from transom.services.server.options import ServerOptions


def print_plan(
    model: str,
    server: ServerOptions,
    options: WorkerOptions,
    lengths: tuple[int, ...],
    as_json: bool,
    context_options: WorkerOptions | None = None,
) -> None:
    """`options` are the generation worker's, and also the context worker's unless it has its own."""
    context_options = context_options or options.model_copy(update={"context_parallel_size": 1})
    plan = make_plan(model, server, context_options, options, lengths)
    if as_json:
        click.echo(json.dumps(plan, indent=2))
    else:
        print_tables(plan, is_default_size=options.kv_cache_size is None)
