"""`transom serve`: starts a router and its workers, and says how to use them.

The children are forks of this process, so each library is imported once for all of them, and a worker that dies is
replaced without any import. The router is forked first, before torch is imported, which it does not need.
"""

import json
import logging
import shlex
import socket
import ssl
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

import click

from transom import TransomError
from transom.proto.identity import difference
from transom.proto.workers import RoleName
from transom.services.cli.roles import WorkerSettings, import_worker, run_router, run_worker
from transom.services.cli.supervisor import Supervisor
from transom.services.engine.options import Share
from transom.services.engine.startup.parallelism import check_parallelism
from transom.services.engine.startup.sizing import dtype_name
from transom.services.kernels.cpu.cores import create_board
from transom.services.kvstore.opening import find_connector
from transom.services.models.adapters.reader import read_adapter
from transom.services.models.config import read_spec
from transom.services.models.loading.checkpoint import Checkpoint, find_checkpoint
from transom.services.models.spec import ModelSpec
from transom.services.router.options import RouterOptions
from transom.services.server.lora_modules import check_adapter_names
from transom.services.server.options import ServerOptions
from transom.services.server.sockets import listen, url_of

log = logging.getLogger(__name__)

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def serve_all(
    model: str,
    workers: list[WorkerSettings],
    server: ServerOptions,
    router_options: RouterOptions,
    listener: socket.socket,
) -> None:
    """Run the workers, and a router on `listener`, until the router ends or a signal comes."""
    for worker in workers:
        if store := worker.options.kv_store_settings:
            find_connector(store.url.scheme)  # A scheme without a plug-in is refused before the model is downloaded.
    spec, folder = _fetch_and_check_model(model, server, workers)
    name = server.served_model_name or model
    url = url_of(listener, has_tls=router_options.ssl_certfile is not None)
    with Supervisor() as supervisor:
        worker_urls: dict[RoleName, list[str]] = {"context": [], "generation": []}
        for worker, share in zip(workers, _shares(workers), strict=True):
            # Only the router is reachable from other hosts, whatever --host says.
            worker_listener = listen("127.0.0.1", 0)
            worker_urls[worker.role].append(url_of(worker_listener))
            settings = _without_routers_adapters(worker._replace(server=_for_folder(worker.server, name)), server)
            supervisor.add(worker.role, partial(run_worker, folder, settings, share), worker_listener)
        run = partial(run_router, folder, worker_urls, _for_folder(server, name), router_options)
        router = supervisor.add("router", run, listener)

        router.start()
        import_worker()
        supervisor.start_the_rest()
        supervisor.drain_on_sigterm(router)
        if supervisor.wait_for_startup(lambda: _are_workers_ready(url, router_options)):
            click.echo(_welcome(url, name, spec, has_key=bool(router_options.api_key)))
        supervisor.supervise(router)


def _fetch_and_check_model(model: str, server: ServerOptions, workers: list[WorkerSettings]) -> tuple[ModelSpec, str]:
    """Download the model, and return its spec and its folder.

    What would fail in every child is checked here, once, and before the weights are downloaded.
    """
    log.info("fetching %s", model)
    checkpoint = find_checkpoint(model, server.revision)
    spec = read_spec(checkpoint.folder)
    spec.length_limit(server.max_model_len)
    for worker in workers:
        try:
            check_parallelism(spec, worker.options, worker.role)
        except TransomError as error:
            raise TransomError(f"for the {worker.role} workers, {error}") from None
    _check_pairing(spec, server, workers)
    check_adapter_names(server.lora_modules, server.served_model_name or model)
    _check_adapters(checkpoint, spec, workers)
    checkpoint.weight_files()
    return spec, str(checkpoint.folder)


def _check_adapters(checkpoint: Checkpoint, spec: ModelSpec, workers: list[WorkerSettings]) -> None:
    wanted = [(module, worker.options.max_lora_rank) for worker in workers for module in worker.server.lora_modules]
    for module, max_rank in dict.fromkeys(wanted):
        with module.named_in_errors():
            read_adapter(module.path, checkpoint, spec, max_rank)


def _check_pairing(spec: ModelSpec, router: ServerOptions, workers: list[WorkerSettings]) -> None:
    """Refuse options, from the sections of a config file, with which the router would never take all the workers."""
    generation = next(worker for worker in workers if worker.role == "generation")
    for worker in workers:
        if worker.server.cluster_token not in (None, router.cluster_token):
            raise TransomError(f"the {worker.role} workers' cluster_token is not the router's; give all the same")
        fault = difference(_paired_options(spec, generation), _paired_options(spec, worker))
        if fault:
            raise TransomError(f"the context workers cannot pair with the generation workers: their {fault}")


def _paired_options(spec: ModelSpec, worker: WorkerSettings) -> dict[str, str]:
    has_token = worker.server.cluster_token is not None
    return {"dtype": dtype_name(spec, worker.options), "cluster_token": "set" if has_token else "unset"}


def _for_folder(server: ServerOptions, name: str) -> ServerOptions:
    """Children are given the model's folder. So they never ask the hub, and load one commit even if a branch moves."""
    return server.model_copy(update={"revision": None, "served_model_name": name})


def _without_routers_adapters(worker: WorkerSettings, router: ServerOptions) -> WorkerSettings:
    """The router hands those out. A worker that read them by itself could not restart once their files had gone."""
    if not router.lora_modules:
        return worker
    own = tuple(module for module in worker.server.lora_modules if module not in router.lora_modules)
    server = worker.server.model_copy(update={"lora_modules": own})
    return worker._replace(server=server, options=worker.options.model_copy(update={"enable_lora": True}))


def _shares(workers: list[WorkerSettings]) -> list[Share]:
    """From the devices of all ranks and its own place among them, each worker works out its share of the machine."""
    all_devices = ",".join(worker.options.rank_devices() for worker in workers)
    board = create_board(sum(worker.options.local_ranks for worker in workers))
    shares = []
    first_rank = 0
    for worker in workers:
        shares.append(Share(first_rank, all_devices, board))
        first_rank += worker.options.local_ranks
    return shares


def _are_workers_ready(url: str, router_options: RouterOptions) -> bool:
    """Ask the router whether it and all workers are ready. A router that does not answer yet counts as no.

    A worker that it refuses is an error, since it would be refused for ever.
    """
    headers = {}
    if router_options.api_key:
        headers["Authorization"] = f"Bearer {router_options.api_key[0].get_secret_value()}"
    connection = _connect_to_router(url, has_tls=router_options.ssl_certfile is not None)
    try:
        connection.request("GET", "/cluster_info", headers=headers)
        cluster: Any = json.load(connection.getresponse())
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
    for worker in cluster["workers"]:
        if (worker["problem"] or "").startswith("refused: "):
            raise TransomError(f"the {worker['role']} worker at {worker['url']} is {worker['problem']}")
    return cluster["status"] != "unavailable" and all(worker["ready"] for worker in cluster["workers"])


def _connect_to_router(url: str, has_tls: bool) -> HTTPConnection:
    address = urlsplit(url).netloc
    if not has_tls:
        return HTTPConnection(address, timeout=1)
    # We opened this socket ourselves, and the certificate is for a name that only clients know.
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname = False
    unverified.verify_mode = ssl.CERT_NONE
    return HTTPSConnection(address, timeout=1, context=unverified)


def _welcome(url: str, name: str, spec: ModelSpec, has_key: bool) -> str:
    key_header = ' -H "Authorization: Bearer $KEY"' if has_key else ""
    request = {"model": name, "prompt": "The capital of France is", "max_tokens": 16}
    body = shlex.quote(json.dumps(request))
    return f"""
Transom serves {name} at {url}/v1
Windows: {spec.describe_windows()}

  curl {url}/v1/completions -H 'Content-Type: application/json'{key_header} -d {body}

To switch to a chat model: make serve MODEL={CHAT_MODEL} (or: transom serve MODEL)
Ctrl-C stops all processes.
"""
