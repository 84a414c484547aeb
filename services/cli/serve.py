"""`transom serve`: starts a router and its workers, and says how to use them."""

import json
import logging
import shlex
import socket
import ssl
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

import click

from transom.services.cli.flags import as_environment, as_flags
from transom.services.cli.processes import Children
from transom.services.engine.options import WorkerOptions
from transom.services.models.config import read_spec
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.models.spec import ModelSpec
from transom.services.router.options import RouterOptions
from transom.services.server.http import listen, url_of
from transom.services.server.options import ServerOptions

log = logging.getLogger(__name__)

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def serve_all(
    model: str,
    workers: list[tuple[str, ServerOptions, WorkerOptions]],
    server: ServerOptions,
    routing: RouterOptions,
    listener: socket.socket,
) -> None:
    # What would fail in every child is checked here, once, and before the weights are downloaded.
    log.info("fetching %s", model)
    checkpoint = find_checkpoint(model, server.revision)
    spec = read_spec(checkpoint.folder)
    spec.length_limit(server.max_model_len)
    sizes = [options.tensor_parallel_size for _, _, options in workers]
    for size in sizes:
        spec.check_ranks(size)
    checkpoint.weight_files()

    url, worker_urls = url_of(listener, routing.ssl_certfile is not None), []

    def common(options: ServerOptions) -> list[str]:
        return [model, *as_flags(options.model_copy(update={"revision": checkpoint.commit}))]

    devices = ",".join(options.rank_devices() for _, _, options in workers)
    with Children() as children:
        for index, (role, its_server, options) in enumerate(workers):
            # Only the router is reachable from other hosts, whatever --host says.
            worker_listener = listen("127.0.0.1", 0)
            worker_urls.append(f"--{role}-url={url_of(worker_listener)}")
            share = ["--share", str(sum(sizes[:index])), devices]
            children.start(
                role, [*common(its_server), *as_flags(options), *share], worker_listener, as_environment(its_server)
            )
        secrets = as_environment(server) | as_environment(routing)
        router = children.start("router", [*common(server), *as_flags(routing), *worker_urls], listener, secrets)
        while not _all_ready(url, routing):
            children.check_startup()
        click.echo(_welcome(url, server.served_model_name or model, spec, bool(routing.api_key)))
        children.supervise(router)


def _all_ready(url: str, routing: RouterOptions) -> bool:
    connection = HTTPConnection(address := urlsplit(url).netloc, timeout=1)
    if routing.ssl_certfile:
        # We opened this socket ourselves, and the certificate is for a name that only clients know.
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        connection = HTTPSConnection(address, timeout=1, context=trusting)
    headers = {"Authorization": f"Bearer {routing.api_key[0].get_secret_value()}"} if routing.api_key else {}
    try:
        connection.request("GET", "/cluster_info", headers=headers)
        cluster: Any = json.load(connection.getresponse())
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
    return all(worker["ready"] for worker in cluster["workers"])


def _welcome(url: str, name: str, spec: ModelSpec, has_key: bool) -> str:
    key_header = ' -H "Authorization: Bearer $KEY"' if has_key else ""
    body = shlex.quote(json.dumps({"model": name, "prompt": "The capital of France is", "max_tokens": 16}))
    return f"""
Transom serves {name} at {url}/v1
Windows: {spec.describe_windows()}

  curl {url}/v1/completions -H 'Content-Type: application/json'{key_header} -d {body}

To switch to a chat model: make serve MODEL={CHAT_MODEL} (or: transom serve MODEL)
Ctrl-C stops all processes.
"""
