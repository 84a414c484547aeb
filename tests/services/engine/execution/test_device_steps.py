"""What a step does around the kernels on a GPU: fixed buffers, graphs and memory, all run here without one."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from support.checkpoints import random_prompt
from support.pair import Pair
from support.reference import assert_right
from transom import TransomError
from transom.services.engine.execution import model_runner
from transom.services.engine.execution.graphs import CaptureError, bucket_sizes
from transom.services.engine.execution.input_buffers import InputBuffers
from transom.services.engine.options import Share, WorkerOptions
from transom.services.engine.scheduling.limits import Limits
from transom.services.engine.startup import loading, memory, weights
from transom.services.engine.startup.devices import choose_device, ranks_on_gpu
from transom.services.models.ranks import Ranks

GIB = 1 << 30


def with_graphs(model, record, **options):
    """The graphs' buffers suit any backend, and the torch one is far quicker than Triton's interpreter."""
    pair = Pair(model, backend="torch", **options)
    pair.generation.runner.record_graphs(pair.generation.engine.layout, 20, record)
    return pair


def assert_all_right(model, pair, lengths):
    clients = [pair.submit(random_prompt(length), max_tokens=2 + length, remote=False) for length in lengths]
    pair.run()
    for client in clients:
        assert_right(model, client.prompt, client.answer)
    pair.assert_clean()


def noting_sizes(sizes):
    def replay(run):
        sizes.append(len(hidden := run()))
        return hidden

    return lambda run: partial(replay, run)


def test_buckets_reach_the_batch_size_exactly():
    assert [bucket_sizes(most) for most in (1, 3, 16, 40)] == [
        [1],
        [1, 2, 3],
        [1, 2, 4, 8, 16],
        [1, 2, 4, 8, 16, 32, 40],
    ]


def test_padded_batches_in_fixed_buffers_are_right(tiny):
    pair = with_graphs(tiny("gemma3"), noting_sizes(sizes := []))
    assert_all_right(tiny("gemma3"), pair, range(1, 19))
    assert set(sizes) == {1, 2, 4, 8, 16, 20}
    assert len(sizes) == len(pair.generation.steps) - 1


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h"])
def test_padding_neither_advances_a_state_nor_spoils_later_layers_kv(tiny, name):
    pair = with_graphs(tiny(name), noting_sizes(sizes := []))
    assert_all_right(tiny(name), pair, range(2, 8))
    assert set(sizes) == {1, 2, 4, 8}


def test_a_step_too_large_for_the_buffer_runs_without_a_graph(tiny, monkeypatch):
    monkeypatch.setattr(loading, "InputBuffers", partial(InputBuffers, size=768))
    pair = with_graphs(tiny("gemma3"), noting_sizes(sizes := []))
    assert_all_right(tiny("gemma3"), pair, range(10, 26))
    assert 0 < len(sizes) < len(pair.generation.steps) - 1


def test_a_failed_capture_is_reported_and_serving_goes_on(tiny, caplog):
    def fail(run):
        raise CaptureError("operation not permitted when stream is capturing")

    assert_all_right(tiny("gemma3"), with_graphs(tiny("gemma3"), fail), [3, 5])
    assert "CUDA graphs could not be captured" in caplog.text
    assert "not permitted" in caplog.text


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.inputs_from_host = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        tensors = [each for each in torch.utils._pytree.tree_leaves((arguments, result)) if torch.is_tensor(each)]
        if {tensor.device.type for tensor in tensors} == {"cpu", "meta"}:
            self.inputs_from_host.append(operation)
        return result


SPARSE = [pytest.param(name, marks=pytest.mark.wide) for name in ("glm-5", "deepseek-v4")]


@pytest.mark.parametrize(
    "name", ["gemma3", "gpt-oss", "deepseek-v3", "qwen3.5", "nemotron-h", "gemma4", "llama4", *SPARSE]
)
@pytest.mark.parametrize("lengths", [[1, 1, 1], [1, 5, 2]])
def test_each_half_of_a_step_uploads_once_and_reads_nothing_back(tiny, monkeypatch, lengths, name):
    # A meta tensor has no values, so whatever would wait for a GPU raises.
    monkeypatch.setattr(loading.devices, "choose_device", lambda *_: torch.device("meta"))
    monkeypatch.setattr(model_runner.LaunchedStep, "wait", lambda _: None)
    monkeypatch.setattr(model_runner, "copy_to_host", lambda table: table)
    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: None)
    side = Pair(tiny(name), backend="triton").generation
    with Operations() as operations:
        forward = side.runner.launch_forward(memory.trial_step(lengths, side.engine.layout, kv_only=False))
        assert operations.inputs_from_host == [torch.ops.aten.copy_.default]
        assert side.runner.launch_sampling(forward).sampled.shape == (3, 21, 2)
    assert operations.inputs_from_host == [torch.ops.aten.copy_.default] * 2


@pytest.mark.parametrize(
    ("device", "dtype", "is_advised"),
    [("cuda:1", torch.float32, True), ("cuda:1", torch.float16, False), ("cpu", torch.float32, False)],
)
def test_float32_on_a_gpu_is_advised_against(caplog, device, dtype, is_advised):
    weights.advise_on_dtype(torch.device(device), dtype)
    assert ("--dtype bfloat16 is faster" in caplog.text) == is_advised


def test_the_profiling_step_is_the_fullest(tiny):
    side = Pair(tiny("gemma3"), backend="torch").generation
    step = memory.trial_step(memory.fullest_batch(Limits(100, 8, 1, 1), 256), side.engine.layout, kv_only=False)
    assert len(step.batch.tokens) >= 100
    assert len(side.runner.run(step).sampled.ids) == 8


def test_the_trial_of_a_long_chunk_takes_a_whole_step_or_a_whole_prompt(tiny):
    side = Pair(tiny("deepseek-v3"), backend="torch").generation
    for longest, tokens in ((256, 100), (60, 60)):
        step = memory.trial_step(memory.longest_chunk(Limits(100, 8, 1, 1), longest), side.engine.layout, kv_only=False)
        assert step.batch.prefill_spans == ((0, tokens),)
        assert len(side.runner.run(step).sampled.ids) == 1


def test_the_cache_takes_what_is_left_of_a_workers_share():
    def gibibytes(free, workers):
        return memory.cache_bytes_left(memory.GpuMemory(80 * GIB, free * GIB, 5 * GIB), 0.9, workers) / GIB

    assert gibibytes(free=74, workers=1) == 72 - 5 - 1
    assert gibibytes(free=74, workers=2) == gibibytes(free=38, workers=2) == 36 - 5 - 1
    assert gibibytes(free=20, workers=1) == 19
    with pytest.raises(TransomError, match="--gpu-memory-fraction"):
        gibibytes(free=74, workers=12)


@pytest.mark.parametrize(
    ("workers", "gpus", "indices", "sharing"),
    [
        ([("auto", 1)] * 3, 4, [0, 1, 2], [1, 1, 1]),
        ([("cuda", 1)] * 3, 2, [0, 1, 0], [2, 1, 2]),
        ([("cuda:0", 1)] * 3, 2, [0, 0, 0], [3, 3, 3]),
        ([("auto", 3), ("auto", 2)], 4, [0, 1, 2, 3, 0], [2, 1, 1, 1, 2]),
        ([("cuda:0", 4), ("cuda:4", 2)], 6, [0, 1, 2, 3, 4, 5], [1] * 6),
        ([("cuda:1", 2), ("cuda:2", 2)], 4, [1, 2, 2, 3], [1, 2, 2, 1]),
        ([("cpu", 1), ("auto", 1)], 1, [None, 0], [1]),
    ],
)
def test_ranks_take_gpus_in_turn_and_share_only_those_that_they_meet_on(monkeypatch, workers, gpus, indices, sharing):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    devices = ",".join(WorkerOptions(device=name, tensor_parallel_size=size).rank_devices() for name, size in workers)
    chosen = []
    for name, size in workers:
        chosen += [choose_device(name, Share(len(chosen), devices), Ranks(rank, size)).index for rank in range(size)]
    assert chosen == indices
    assert [ranks_on_gpu(index, Share(0, devices), gpus) for index in chosen if index is not None] == sharing


def test_each_rank_needs_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    with pytest.raises(TransomError, match="needs a GPU for each rank"):
        choose_device("cuda:3", Share(), Ranks(0, 2))
