"""The internal names that the probes need, from wherever this tree keeps them."""

from transom.proto import generate, transfer, workers
from transom.proto.codec import decode, encode
from transom.proto.generate import frame
from transom.proto.identity import model_scope
from transom.services.cli.flags import parse_flags
from transom.services.cli.main import transom as cli
from transom.services.engine.options import WorkerOptions
from transom.services.kvcache.keys import Keys, salted
from transom.services.router.options import RouterOptions
from transom.services.server.options import ServerOptions
from transom.transceiver.ucx import framing

__all__ = ["MESSAGES", "block_key", "cli", "decode", "encode", "frame", "framing", "model_scope", "options", "salted"]

MESSAGES = [
    *(transfer.RequestInfo, transfer.Commit, transfer.Refuse, transfer.Heartbeat, transfer.Cancel, transfer.Aborted),
    *(generate.GenerateRequest, generate.Token, generate.PromptScores, generate.Failure, generate.KeepAlive),
    workers.WorkerInfo,
]


def block_key(tokens, tokens_per_block, scope):
    """The key of the last block of `tokens`, whole or not."""
    return Keys(tokens, tokens_per_block, scope).prefix_key(len(tokens))


def options(context, role):
    """The values, by option, that the command in a click context gives to a process of `role`."""
    section = role if context.command.name == "serve" else None
    values = {}
    for kind in (ServerOptions, RouterOptions if role == "router" else WorkerOptions):
        values |= dict(parse_flags(kind, context.params, section))
    return values
