"""The reference computes what Hugging Face does, and the other backends what the reference does."""

import pytest
import torch
from torch.nn import functional
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection, DeepseekV4HyperHead

from support import hyper_connection_cases as cases
from support.cpu_on_tensors import CpuOnTensors
from transom.services.kernels.hyper_connections import ResidualRow
from transom.services.kernels.torch import hyper_connections as reference
from transom.services.kernels.triton.backend import TritonBackend, chip_of

CPU = torch.device("cpu")


def hugging_face_module(connection, row):
    config = DeepseekV4Config(
        hidden_size=row.width,
        hc_mult=row.streams,
        hc_eps=connection.epsilon,
        rms_norm_eps=connection.input_epsilon,
        hc_sinkhorn_iters=connection.sinkhorn_rounds,
    )
    module, prefix = (
        (DeepseekV4HyperHead(config), "hc_") if connection.is_head else (DeepseekV4HyperConnection(config), "")
    )
    tensors = {"fn": connection.projection, "base": connection.bias, "scale": connection.scales}
    module.load_state_dict({prefix + name: tensor for name, tensor in tensors.items()})
    return module


@torch.no_grad()
def test_the_reference_agrees_with_hugging_face_also_on_rows_that_go_on_alone():
    torch.manual_seed(0)
    row = cases.UNEVEN
    embeddings, weight = torch.randn(9, row.width), torch.randn(row.width)
    residual = reference.spread(embeddings, row.streams)
    streams = embeddings[None, :, None].repeat(1, 1, row.streams, 1)
    update = None
    for _ in range(3):
        connection = cases.random_connection(row)
        post, mixing, collapsed = hugging_face_module(connection, row)(streams)
        expected = functional.rms_norm(collapsed[0], [row.width], weight, 0.5)
        torch.testing.assert_close(reference.reader(connection, weight, 0.5)(residual, update), expected)
        update = torch.randn_like(expected)
        streams = post[..., None] * update[:, None] + mixing.mT @ streams
        kept = torch.randperm(len(residual))[2:]
        residual, update, streams = residual[kept], update[kept], streams[:, kept]
    head = cases.random_connection(row, is_head=True)
    expected = functional.rms_norm(hugging_face_module(head, row)(streams)[0], [row.width], weight, 0.5)
    torch.testing.assert_close(reference.reader(head, weight, 0.5)(residual, update), expected)


@pytest.mark.parametrize("row", [cases.UNEVEN, ResidualRow(1, 40), cases.DEEPSEEK_V4_FLASH], ids=str)
def test_the_cpu_backend_matches_torch(row):
    cases.check_hyper_connections(CpuOnTensors(threads=2), row, tokens=11)


def test_a_token_has_the_same_bits_in_any_batch_and_on_any_threads():
    torch.manual_seed(0)
    row = ResidualRow(4, 700)
    embeddings, *updates = torch.randn(3, 19, row.width)
    connections = [cases.random_connection(row, is_head) for is_head in (False, False, True)]

    def run(tokens, threads):
        kernels = CpuOnTensors(threads).hyper_connections
        residual = kernels.spread(embeddings[tokens], row.streams)
        for connection, update in zip(connections, [None, *(each[tokens] for each in updates)], strict=True):
            hidden = kernels.reader(connection, torch.ones(row.width), 1e-6)(residual, update)
        return hidden

    pieces = [run(slice(0, 1), threads=2), run(slice(1, 4), threads=1), run(slice(4, 19), threads=3)]
    assert torch.cat(pieces).equal(run(slice(None), threads=1))


@pytest.mark.parametrize(
    ("dtype", "row", "tokens"),
    [(torch.float16, cases.UNEVEN, 2), pytest.param(torch.float32, ResidualRow(4, 130), 17, marks=pytest.mark.wide)],
    ids=str,
)
def test_triton_matches_torch(dtype, row, tokens):
    cases.check_hyper_connections(TritonBackend(CPU, dtype, chip_of(CPU)), row, tokens)
