"""The commands. Each imports what it needs when it runs, so that help and usage errors are instant."""

import os
import resource
import signal
import socket
import sys
from collections.abc import Mapping
from typing import Any

import click
from pydantic import SecretStr

from transom import TransomError, __version__
from transom.services.cli.bench.commands import bench
from transom.services.cli.flags import Url, flags_for, option, parse_flags, variable_name
from transom.services.engine.options import Share, WorkerOptions
from transom.services.router.options import RouterOptions
from transom.services.server.cluster_token import with_token_from_file
from transom.services.server.lifetime import exiting_afterwards, turning_callers_away
from transom.services.server.logs import set_up_logging
from transom.services.server.options import ServerOptions

DEFAULT_MODEL = "EleutherAI/gpt-neo-125m"

model_argument = click.argument("model", envvar=variable_name("model"))
# `serve` opens its children's sockets itself, so that nothing can take their ports in between.
inherited_socket = click.option("--listen-fd", type=int, hidden=True)
machine_share = click.option("--share", type=(int, str), default=Share(), hidden=True)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="transom")
def transom() -> None:
    """Disaggregated LLM serving. MODEL is a Hugging Face name or a folder."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages, which are quicker to read


@transom.command()
@click.argument("model", default=DEFAULT_MODEL, envvar=variable_name("model"))
@option("context", type=click.IntRange(0), default=1, show_default=True, help="Context workers.")
@option("generation", type=click.IntRange(1), default=1, show_default=True, help="Generation workers.")
@flags_for(ServerOptions, WorkerOptions, RouterOptions)
def serve(model: str, context: int, generation: int, **flags: Any) -> None:
    """Start a router and its workers as separate processes."""
    roles = ["context"] * context + ["generation"] * generation
    workers = [(role, _server_options(flags, role), parse_flags(WorkerOptions, flags, role)) for role in roles]
    routing = parse_flags(RouterOptions, flags, "router")
    server, listener = _start(flags, None, "router")
    _do_without_torch()
    from transom.services.cli.serve import serve_all

    serve_all(model, workers, server, routing, listener)


@transom.command()
@model_argument
@flags_for(ServerOptions, WorkerOptions)
@inherited_socket
@machine_share
def context(model: str, listen_fd: int | None, share: tuple[int, str], **flags: Any) -> None:
    """Start a context worker, which prefills prompts."""
    options, (server, listener) = parse_flags(WorkerOptions, flags), _start(flags, listen_fd)
    with exiting_afterwards():
        with turning_callers_away(listener):
            from transom.services.context.worker import load_context_worker

            worker = load_context_worker(model, server, options, Share(*share), listener)
        worker.serve()


@transom.command()
@model_argument
@flags_for(ServerOptions, WorkerOptions)
@inherited_socket
@machine_share
def generation(model: str, listen_fd: int | None, share: tuple[int, str], **flags: Any) -> None:
    """Start a generation worker, which decodes."""
    options, (server, listener) = parse_flags(WorkerOptions, flags), _start(flags, listen_fd)
    with exiting_afterwards():
        with turning_callers_away(listener):
            from transom.services.generation.worker import load_generation_worker

            worker = load_generation_worker(model, server, options, Share(*share), listener)
        worker.serve()


@transom.command(hidden=True)
@click.argument("log_format")
@click.argument("pipes", type=int, nargs=2)
def rank(log_format: str, pipes: tuple[int, int]) -> None:
    """A worker starts this for each of its ranks after the first."""
    # The first rank decides when to stop, also where a signal goes to the whole group.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    set_up_logging("rank", log_format, "warning")
    from multiprocessing.connection import Connection

    from transom.services.engine.startup.follower import follow

    with exiting_afterwards():
        follow(*map(Connection, pipes))


@transom.command()
@model_argument
@option("context_url", type=Url(), multiple=True, help="A context worker, or a DNS name for several. Repeats.")
@option("generation_url", type=Url(), multiple=True, required=True, help="The same for generation workers.")
@flags_for(ServerOptions, RouterOptions)
@inherited_socket
def router(
    model: str, context_url: tuple[str, ...], generation_url: tuple[str, ...], listen_fd: int | None, **flags: Any
) -> None:
    """Start the router, which serves the OpenAI API."""
    options, (server, listener) = parse_flags(RouterOptions, flags), _start(flags, listen_fd)
    _do_without_torch()
    from transom.services.router.server import serve_router

    serve_router(model, list(context_url), list(generation_url), server, options, listener)


@transom.command()
@model_argument
@click.option("--length", type=click.IntRange(1), multiple=True, help="A request's tokens, for the table. Repeats.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@flags_for(ServerOptions, WorkerOptions)
def plan(model: str, length: tuple[int, ...], as_json: bool, **flags: Any) -> None:
    """Show what a worker's KV cache would hold and a transfer would move, from the model's config alone."""
    server, options = parse_flags(ServerOptions, flags), parse_flags(WorkerOptions, flags)
    _do_without_torch()
    from transom.services.cli.plan import print_plan

    print_plan(model, server, options, length, as_json)


@transom.command()
@click.argument("router_url", type=Url(), required=False)
@click.option("--context-url", type=Url(), multiple=True, help="A context worker to check. Repeats.")
@click.option("--generation-url", type=Url(), multiple=True, help="A generation worker to check. Repeats.")
@option("api_key", multiple=True, help="The router's key.")
@option("cluster_token", help="The workers' secret.")
@option("cluster_token_file", metavar="PATH", help="A file that holds it.")
@flags_for()
def doctor(
    router_url: str | None,
    context_url: tuple[str, ...],
    generation_url: tuple[str, ...],
    api_key: tuple[str, ...],
    **flags: Any,
) -> None:
    """Check this machine or, given URLs, a running fleet. The status is 1 if there is a problem."""
    from transom.services.cli.doctor import check_machine, report
    from transom.services.cli.fleet_doctor import check_fleet

    if not (router_url or context_url or generation_url):
        return report(check_machine())
    defaults = dict(ServerOptions.model_validate({}))
    token = with_token_from_file(parse_flags(ServerOptions, defaults | flags), may_create=False).cluster_token
    report(check_fleet(router_url, [*context_url, *generation_url], SecretStr(api_key[0]) if api_key else None, token))


transom.add_command(bench)


def _server_options(flags: Mapping[str, Any], role: str | None) -> ServerOptions:
    return with_token_from_file(parse_flags(ServerOptions, flags, role), may_create=True)


def _start(
    flags: Mapping[str, Any], inherited: int | None, role: str | None = None
) -> tuple[ServerOptions, socket.socket]:
    server = _server_options(flags, role)
    from transom.services.server.http import listen

    set_up_logging(str(click.get_current_context().command.name), server.log_format, server.log_level)
    # Each choice of each request is a connection, and the usual soft limit is 1,024.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return server, listen(server.host, server.port) if inherited is None else socket.socket(fileno=inherited)


def _do_without_torch() -> None:
    """transformers imports torch if it can, which costs seconds and hundreds of megabytes."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def main() -> None:
    # Without Python's handler, Ctrl-C ends a command quietly at any point, even inside a kernel or an import.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        transom(prog_name="transom")
    except TransomError as error:
        sys.exit(f"Error: {error}")
