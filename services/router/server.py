"""Puts the router together, and serves it."""

import logging
import socket
from pathlib import Path

import uvloop

from transom.proto.workers import RoleName
from transom.services.models.config import read_spec, read_stop_tokens
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.models.spec import ModelSpec
from transom.services.router.adapters.keeper import AdapterKeeper
from transom.services.router.admin.administrator import Administrator
from transom.services.router.admin.upkeep import keep_fleet
from transom.services.router.api_servers.coordinator import serve_with_api_servers
from transom.services.router.app import add_gauges, create_app, read_limits
from transom.services.router.fleet.health import HealthChecker
from transom.services.router.fleet.members import Fleet
from transom.services.router.images.processor import NoImages, load_image_processor, prefers_processor_template
from transom.services.router.metrics import RouterMetrics
from transom.services.router.options import RouterOptions
from transom.services.router.pipeline.generation_config import GenerationConfig, read_generation_config
from transom.services.router.pipeline.served_model import ServedModel
from transom.services.router.setup import RouterSetup
from transom.services.router.text.templates import ChatTemplates, read_processor_template, read_template
from transom.services.router.text.templates.built_in.deepseek import built_in_template
from transom.services.router.text.tokenizer import Tokenizer
from transom.services.server import sockets
from transom.services.server.lora_modules import check_adapter_names
from transom.services.server.options import ServerOptions
from transom.services.server.serving import Drain, errors_out_of_groups, serve

log = logging.getLogger(__name__)

STALLED_CLIENT_SECONDS = 120


def serve_router(
    model_name: str,
    worker_urls: dict[RoleName, list[str]],
    server: ServerOptions,
    options: RouterOptions,
    listener: socket.socket,
) -> None:
    """Run a router on `listener` until it is told to stop. Of the model it reads the configs and the tokenizer."""
    folder = find_checkpoint(model_name, server.revision).folder
    spec = read_spec(folder)
    model = load_served_model(
        folder,
        spec,
        name=server.served_model_name or model_name,
        max_model_len=spec.length_limit(server.max_model_len),
        options=options,
    )
    check_adapter_names(server.lora_modules, model.name)
    setup = RouterSetup(spec, model, worker_urls, server, options)
    # The kernel then drops a client that takes no bytes, which would keep its request open for ever.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_CLIENT_SECONDS * 1000)
    log.info("listening at %s", sockets.url_of(listener, options.ssl_certfile is not None))
    with errors_out_of_groups():
        if options.api_server_count == 1:
            uvloop.run(_serve_alone(setup, listener))
        else:
            serve_with_api_servers(setup, listener)


def load_served_model(
    folder: Path, spec: ModelSpec, name: str, max_model_len: int, options: RouterOptions
) -> ServedModel:
    template = read_template(options.chat_template) if options.chat_template else None
    generation_config = read_generation_config(folder) if options.generation_config == "auto" else GenerationConfig()
    tokenizer = Tokenizer(folder, max_model_len)
    images = load_image_processor(
        folder, spec.vision, tokenizer.pretrained, options.image_limits, options.image_processor_settings
    )
    image_marker = None if isinstance(images, NoImages) else images.marker
    if template is None and (prefers_processor_template(folder) or not tokenizer.pretrained.chat_template):
        template = read_processor_template(folder)
    if template is None and not tokenizer.pretrained.chat_template:
        template = built_in_template(spec.model_type, folder)
    end_tokens = {*read_stop_tokens(folder), tokenizer.eos_token}
    return ServedModel(
        name=name,
        tokenizer=tokenizer,
        chat_templates=ChatTemplates(
            tokenizer, template, options.reasoning_parser, options.tool_call_parser, image_marker
        ),
        vocab_size=spec.vocab_size,
        max_model_len=max_model_len,
        stop_tokens=tuple(token for token in end_tokens if token is not None and 0 <= token < spec.vocab_size),
        generation_config=generation_config,
        images=images,
    )


async def _serve_alone(setup: RouterSetup, listener: socket.socket) -> None:
    fleet = Fleet(setup.spec.identity())
    routing = setup.routing(fleet)
    drain = Drain(setup.server.drain_timeout)
    metrics = RouterMetrics()
    add_gauges(metrics, fleet)
    async with setup.worker_session() as session:
        health = HealthChecker(routing, session, setup.worker_urls)
        client = setup.client(routing, health, session)
        limits = read_limits(setup, metrics)
        keeper = AdapterKeeper(fleet, health, session, setup.server.lora_modules)
        admin = Administrator(fleet, health, session, metrics, setup.server.drain_timeout)
        app = create_app(setup, client, keeper, admin, drain, metrics, limits)
        await serve(app, listener, limits, keep_fleet(keeper, admin, setup.options), drain, tls=setup.tls_files)
