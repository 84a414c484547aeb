"""The commands. Each imports what it needs when it runs, so that help and usage errors are instant."""

import os
import resource
import signal
import socket
import sys
from collections.abc import Mapping
from itertools import chain
from typing import Any

import click
from pydantic import SecretStr

from transom import TransomError, __version__
from transom.proto.workers import RoleName
from transom.services.cli.bench.commands import bench
from transom.services.cli.flags import (
    Assignment,
    Url,
    flags_for,
    option,
    parse_flags,
    parse_worker_flags,
    variable_name,
)
from transom.services.cli.imports import import_transformers_without_torch, without_collections
from transom.services.cli.roles import WorkerSettings, run_router, run_worker
from transom.services.cli.sigterm import exit_on_sigterm
from transom.services.engine.options import Share, WorkerOptions
from transom.services.kvstore.settings import DEFAULT_TIMEOUT, StoreSettings
from transom.services.router.options import RouterOptions
from transom.services.server.cluster_token import with_token_from_file
from transom.services.server.logs import set_up_logging
from transom.services.server.options import ServerOptions
from transom.services.server.sockets import listen

DEFAULT_MODEL = "EleutherAI/gpt-neo-125m"

model_argument = click.argument("model", envvar=variable_name("model"))


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="transom")
def transom() -> None:
    """Disaggregated LLM serving. MODEL is a Hugging Face name or a folder."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # torch then asks for huge pages, which are quicker to read.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # After each of its operations, torch's threads would spin for milliseconds on cores that the kernels need.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@transom.command()
@click.argument("model", default=DEFAULT_MODEL, envvar=variable_name("model"))
@option("context", type=click.IntRange(0), default=1, show_default=True, help="Number of context (prefill) workers.")
@option(
    "generation", type=click.IntRange(1), default=1, show_default=True, help="Number of generation (decode) workers."
)
@flags_for(ServerOptions, WorkerOptions, RouterOptions)
def serve(model: str, context: int, generation: int, **flags: Any) -> None:
    """Start a router and its workers as separate processes."""
    exit_on_sigterm()
    counts: dict[RoleName, int] = {"context": context, "generation": generation}
    roles = [role for role, count in counts.items() for _ in range(count)]
    workers = [WorkerSettings(role, _server_options(flags, role), parse_worker_flags(flags, role)) for role in roles]
    if any(worker.options.nnodes > 1 for worker in workers):
        raise click.UsageError("serve runs on one machine; give --nnodes to `transom context` or `transom generation`")
    router_options = parse_flags(RouterOptions, flags, "router")
    server = _server_options(flags, "router")
    listener = _open_listener(server)
    set_up_logging("serve", server.log_format, server.log_level)
    import_transformers_without_torch()
    with without_collections():
        from transom.services.cli.serve import serve_all

    serve_all(model, workers, server, router_options, listener)


def _worker_command(role: RoleName, summary: str) -> click.Command:
    """Make `transom context` or `transom generation`, which differ only in the worker that they load."""

    @click.command(role, help=summary)
    @model_argument
    @flags_for(ServerOptions, WorkerOptions)
    def command(model: str, **flags: Any) -> None:
        exit_on_sigterm()
        options = parse_worker_flags(flags, role)
        server = _server_options(flags)
        _allow_many_connections()
        listener = listen(server.host, server.port) if options.node_rank == 0 else None
        run_worker(model, WorkerSettings(role, server, options), Share(), listener)

    return command


transom.add_command(_worker_command("context", "Start a context worker, which prefills prompts."))
transom.add_command(_worker_command("generation", "Start a generation worker, which decodes."))


@transom.command()
@model_argument
@option(
    "context_url",
    type=Url(),
    multiple=True,
    help="A context worker's URL. A DNS name may stand for several workers. Can be repeated.",
)
@option("generation_url", type=Url(), multiple=True, help="The same for generation workers.")
@flags_for(ServerOptions, RouterOptions)
def router(model: str, context_url: tuple[str, ...], generation_url: tuple[str, ...], **flags: Any) -> None:
    """Start the router, which serves the OpenAI API."""
    exit_on_sigterm()
    options = parse_flags(RouterOptions, flags)
    server = _server_options(flags)
    if not generation_url and server.cluster_token is None:
        raise click.UsageError("Missing option '--generation-url'. To add workers later, give a --cluster-token.")
    worker_urls: dict[RoleName, list[str]] = {"context": list(context_url), "generation": list(generation_url)}
    run_router(model, worker_urls, server, options, _open_listener(server))


@transom.command()
@model_argument
@click.option(
    "--length", type=click.IntRange(1), multiple=True, help="A request length to show, in tokens. Can be repeated."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@click.option(
    "--for-context",
    type=Assignment(),
    multiple=True,
    help="An option in which the context worker differs, such as pipeline-parallel-size=4. Can be repeated.",
)
@flags_for(ServerOptions, WorkerOptions)
def plan(
    model: str, length: tuple[int, ...], as_json: bool, for_context: tuple[tuple[str, str], ...], **flags: Any
) -> None:
    """Show what each rank would hold and a transfer would move, from the model's config alone."""
    server = parse_flags(ServerOptions, flags)
    options = parse_worker_flags(flags, "generation")
    try:
        context_options = parse_worker_flags(flags, "context", dict(for_context))
    except click.UsageError as error:
        raise click.UsageError(f"for the context worker, {error.message}") from None
    import_transformers_without_torch()
    from transom.services.cli.plan import print_plan

    print_plan(model, server, options, length, as_json, context_options)


@transom.command()
@click.argument("router_url", type=Url(), required=False)
@click.option("--context-url", type=Url(), multiple=True, help="A context worker to check. Can be repeated.")
@click.option("--generation-url", type=Url(), multiple=True, help="A generation worker to check. Can be repeated.")
@option("api_key", multiple=True, help="The router's API key.")
@option("cluster_token", help="The workers' cluster token.")
@option("cluster_token_file", metavar="PATH", help="Read the cluster token from this file.")
@option("kv_store", metavar="URL", help="A KV store to check too, from here.")
@option("kv_store_timeout", default=str(DEFAULT_TIMEOUT), metavar="NUMBER", help="Seconds that a call of it may take.")
@flags_for()
def doctor(
    router_url: str | None,
    context_url: tuple[str, ...],
    generation_url: tuple[str, ...],
    api_key: tuple[str, ...],
    kv_store: str | None,
    kv_store_timeout: str,
    **token_flags: Any,
) -> None:
    """Check this machine or, given URLs, a running fleet. The exit status is 1 if there is a problem."""
    from transom.services.cli.doctor.findings import report
    from transom.services.cli.doctor.fleet import check_fleet
    from transom.services.cli.doctor.machine import check_machine
    from transom.services.cli.doctor.store import check_store

    store = _store_settings({"kv_store": kv_store, "kv_store_timeout": kv_store_timeout})
    worker_urls = [*context_url, *generation_url]
    if router_url or worker_urls:
        first_key = SecretStr(api_key[0]) if api_key else None
        findings = check_fleet(router_url, worker_urls, first_key, _cluster_token(token_flags))
    else:
        findings = check_machine()
    sys.exit(report(chain(findings, check_store(store) if store else ())))


transom.add_command(bench)


def _server_options(flags: Mapping[str, Any], role: str | None = None) -> ServerOptions:
    server = parse_flags(ServerOptions, flags, role)
    return with_token_from_file(server, may_create=True)


def _cluster_token(token_flags: Mapping[str, Any]) -> SecretStr | None:
    """Find the token as a server would, for a command that has only those two of a server's flags."""
    defaults = dict(ServerOptions.model_validate({}))
    server = parse_flags(ServerOptions, {**defaults, **token_flags})
    return with_token_from_file(server, may_create=False).cluster_token


def _store_settings(store_flags: Mapping[str, Any]) -> StoreSettings | None:
    """Read the store's flags as a worker would, for a command that has no other flag of a worker."""
    defaults = dict(WorkerOptions.model_validate({}))
    return (
        parse_flags(WorkerOptions, {**defaults, **store_flags}).kv_store_settings if store_flags["kv_store"] else None
    )


def _open_listener(server: ServerOptions) -> socket.socket:
    """Return the socket that this process is to serve on, and let it have as many connections as it may."""
    _allow_many_connections()
    return listen(server.host, server.port)


def _allow_many_connections() -> None:
    """The usual soft limit is 1,024 open files."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def main() -> None:
    # Without Python's handler, Ctrl-C ends a command quietly at any point, even inside a kernel or an import.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        transom(prog_name="transom")
    except TransomError as error:
        sys.exit(f"Error: {error}")
