"""Decode graphs of replicas that share their experts, on real ranks. A replay runs the pass again on fixed buffers."""

from functools import partial

import pytest
import torch
import transformers as hf
from torch import distributed
from triton.runtime.interpreter import InterpretedFunction

from support.checkpoints import ROTARY, random_prompt, save_checkpoint
from support.forked_ranks import on_replicas
from support.reference import assert_right
from transom.services.engine.execution.graphs import CaptureError
from transom.services.engine.execution.input_buffers import InputBuffers
from transom.services.engine.execution.lockstep_graphs import LockstepGraphs
from transom.services.kernels.triton.backend import TritonBackend, chip_of
from transom.services.models.config import read_spec
from transom.services.models.expert_exchange import ExpertExchange
from transom.services.models.layers.moe import load_moe
from transom.services.models.loading.shard import Shard
from transom.services.models.loading.weights import Weights
from transom.services.models.mesh import Mesh
from transom.services.models.ranks import Ranks
from transom.transceiver.sharding import Degrees

OPTIONS = {"enable_expert_parallel": True, "data_parallel_size": 2, "backend": "torch", "max_batch_size": 8}
# Each replica's rounds of requests, as pairs of a prompt's length and `max_tokens`.
ROUNDS = [[[(3, 2), (9, 3), (2, 3), (6, 4), (4, 4)], [(7, 2)]], [[(5, 9)]]]


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    config = hf.MixtralConfig(**ROTARY | {"num_hidden_layers": 1}, num_local_experts=5, num_experts_per_tok=2)
    return save_checkpoint(config, tmp_path_factory.mktemp("one-layer"))


def noting_replays(replays):
    """Note each replay's rows, or that it is a filler's."""

    def replay(run):
        hidden = run()
        replays.append("filler" if hidden is None else len(hidden))
        return hidden

    return lambda run: partial(replay, run)


def replays_of_right_answers(model, recorder=noting_replays, **options):
    replays = []

    def record_graphs(loaded):
        loaded.runner.record_graphs(loaded.capacity.layout, 8, recorder(replays))

    def serve(replica):
        clients = []
        for requests in ROUNDS[replica.index]:
            clients += [replica.submit(random_prompt(length), max_tokens) for length, max_tokens in requests]
            replica.run()
        return [(client.prompt, client.answer) for client in clients], replays

    results = on_replicas(model, serve, record_graphs, **OPTIONS | options)
    for answers, _ in results:
        for prompt, answer in answers:
            assert_right(model, prompt, answer)
    return [replays for _, replays in results]


def test_replicas_replay_graphs_of_one_size_unless_any_has_a_prefill(tiny):
    first, second = replays_of_right_answers(tiny("gpt-oss"))
    assert first == [8, 4, 2, 1, "filler", "filler", "filler"]
    assert second == [8, 4, 2, 1, 1, 1, 1]


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "options"),
    [("nemotron-h-latent", {"tensor_parallel_size": 2}), ("deepseek-v3", {"pipeline_parallel_size": 3})],
    ids=["states", "a stage without experts"],
)
def test_padding_for_another_replicas_batch_changes_no_answer(tiny, name, options):
    _, with_one_stream = replays_of_right_answers(tiny(name), **options)
    assert with_one_stream[0] > 1


@pytest.mark.wide
def test_a_capture_that_fails_on_one_replica_turns_graphs_off_on_all(tiny):
    def failing_on_the_second(replays):
        def record(run):
            if run() is None and distributed.get_rank() == 1:
                raise CaptureError("a filler's graph")
            return noting_replays(replays)(run)

        return record

    assert replays_of_right_answers(tiny("gpt-oss"), failing_on_the_second) == [[], []]


@pytest.mark.wide
def test_a_batch_that_is_too_large_for_one_replicas_buffer_keeps_all_from_graphs(tiny, monkeypatch):
    has_room = InputBuffers.has_room

    def has_none_for_the_first_replicas_batches(buffers, arrays):
        return has_room(buffers, arrays) and (len(arrays) == 1 or distributed.get_rank() == 1)

    monkeypatch.setattr(InputBuffers, "has_room", has_none_for_the_first_replicas_batches)
    assert replays_of_right_answers(tiny("gpt-oss")) == [["filler"] * 3, [1] * 3]


@pytest.mark.wide
def test_the_triton_backend_has_graphs_by_default_and_is_right(one_layer):
    prompt = random_prompt(3)

    def serve(replica):
        assert isinstance(replica.loaded.runner.graphs, LockstepGraphs)
        return replica.answer(prompt, max_tokens=2) if replica.index else None

    _, answer = on_replicas(one_layer, serve, **OPTIONS | {"backend": "triton", "max_batch_size": 1})
    assert_right(one_layer, prompt, answer)


def test_a_padded_pass_reads_nothing_back_and_sends_what_a_filler_does(one_layer, monkeypatch):
    # A meta tensor has no values, so whatever would wait for a GPU raises.
    device = torch.device("meta")
    messages = []
    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: None)
    monkeypatch.setattr(Ranks, "all_to_all", lambda _, x, *counts: messages.append((x.shape, x.dtype, counts)) or x)
    spec = read_spec(one_layer)
    weights = Weights(list(one_layer.glob("*.safetensors")), spec.tensor_names, spec.quantization)
    exchange = ExpertExchange()
    sharing = {"mesh": Mesh.of(Degrees(data=3), 1), "has_whole_experts": True, "exchange": exchange}
    backend = TritonBackend(device, torch.bfloat16, chip_of(device))
    shard = Shard(weights, backend, torch.bfloat16, Ranks(), spec.decoder.hidden_size, 4, **sharing)
    moe = load_moe(shard, spec.decoder.layers[0].mlp, "layers.0.mlp")

    x = torch.empty(8, spec.decoder.hidden_size, dtype=torch.bfloat16, device=device)
    with exchange.padded_to(8):
        assert moe(x).shape == x.shape
    with exchange.padded_to(8):
        exchange.finish_pass()
    assert len(messages) == 4 and messages[:2] == messages[2:]
