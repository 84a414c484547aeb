"""How a backend's hyper-connections are checked against the reference, on any device, and launched to be compiled."""

import torch

from support.kernel_cases import assert_close, random, random_norm, reference_for
from transom.services.kernels.hyper_connections import HyperConnection, ResidualRow
from transom.services.kernels.torch.hyper_connections import gates_of, streams_of

DEEPSEEK_V4_FLASH = ResidualRow(streams=4, width=4096)
DEEPSEEK_V4_PRO = ResidualRow(streams=4, width=7168)
UNEVEN = ResidualRow(streams=3, width=151)


def random_connection(row, is_head=False, sinkhorn_rounds=3):
    """The epsilons are large, and the rounds are few, so that each shows in the result."""
    logits = row.streams if is_head else row.streams + row.gates
    inputs = row.streams * row.width
    projection = torch.randn(logits, inputs) / inputs**0.5
    scales = torch.tensor([0.7] if is_head else [0.7, 1.2, 2.5])
    return HyperConnection(projection, torch.randn(logits), scales, 0.03, 0.2, sinkhorn_rounds)


def check_hyper_connections(backend, row, tokens):
    """Two sublayers and the head. Each starts from the reference's residual, so that roundings do not add up."""
    reference = reference_for(backend)
    embeddings = random(backend, tokens, row.width)
    ours = backend.hyper_connections.spread(embeddings, row.streams)
    theirs = reference.hyper_connections.spread(embeddings, row.streams)
    assert ours.shape == theirs.shape and streams_of(ours, row).equal(streams_of(theirs, row))
    update = None
    for is_head in (False, False, True):
        norm = random_norm(backend, row.width)
        parameters = (random_connection(row, is_head), norm.weight, norm.epsilon)
        ours = theirs.clone()
        actual = backend.hyper_connections.reader(*parameters)(ours, update)
        assert_close(actual, reference.hyper_connections.reader(*parameters)(theirs, update))
        assert_close(streams_of(ours, row), streams_of(theirs, row))
        assert_close(gates_of(ours, row).to(backend.dtype), gates_of(theirs, row).to(backend.dtype))
        update = random(backend, tokens, row.width)


def launch_hyper_connections(backend):
    for row in (DEEPSEEK_V4_FLASH, DEEPSEEK_V4_PRO):
        x = random(backend, 2, row.width)
        residual = backend.hyper_connections.spread(x, row.streams)
        for is_head, update in ((False, None), (False, x), (True, x)):
            connection = random_connection(row, is_head, sinkhorn_rounds=20)
            backend.hyper_connections.reader(connection, torch.ones(row.width), 1e-6)(residual, update)
