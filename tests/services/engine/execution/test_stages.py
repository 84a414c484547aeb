"""The stages of a pipeline, as real processes: what they compute, what they hold, and what they hand over."""

import logging
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from support.checkpoints import edited_copy, random_prompt, stored_tensors
from support.forked_ranks import answers_of, on_ranks, on_replicas
from support.packers import BlockFp8, quantized_copies, with_tensors
from support.pair import DEFAULTS, Pair
from support.reference import assert_right
from support.vision_checkpoints import VisionReference, picture
from transom import TransomError
from transom.proto.generate import PromptScores
from transom.services.engine.execution import handover
from transom.services.engine.execution.graphs import CaptureError
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup import loading, memory, summary
from transom.services.engine.startup.task import Placement, Task
from transom.services.kvcache.directory import Tier
from transom.services.models.config import read_spec
from transom.services.models.layers.stacks import EarlierStack
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.models.loading.weights import Weights
from transom.services.models.ranks import Ranks
from transom.transceiver.sharding import Degrees

PROMPTS = [random_prompt(length) for length in (1, 3, 45)]
wide = partial(pytest.param, marks=pytest.mark.wide)


def stages_of(partition):
    return {"pipeline_parallel_size": partition.count(",") + 1, "pipeline_layer_partition": partition}


def on_loaded_ranks(model, function, role="generation", **options):
    """What `function` makes of each rank's LoadedRank, from the first stage to the last."""
    options = WorkerOptions(**DEFAULTS | {"backend": "torch", "fixed_role": True} | options)
    task = Task(role, find_checkpoint(str(model), None), options)

    def run_rank(meeting):
        loaded = loading.load_rank(task, meeting)
        result = function(loaded)
        torch.distributed.barrier()  # Dropping a runner would cancel its sends.
        return result

    return on_ranks(options.degrees, run_rank)[::-1]


def all_outputs(submit, run):
    """Prefill in chunks, score a prompt beside decodes, and then reuse a prefix."""
    clients = [submit(prompt, max_tokens=6) for prompt in PROMPTS]
    scored = submit(random_prompt(20), max_tokens=1, score_prompt=True)
    run()
    clients.append(submit(PROMPTS[-1] + [7, 8], max_tokens=3))
    run()
    assert clients[-1].outputs[0].reused_tokens
    scores = [each.logprob for output in scored.outputs if isinstance(output, PromptScores) for each in output.tokens]
    assert len(scores) == 19
    return [client.answer for client in clients], scores


def assert_same_bits(model, partition, **options):
    options |= {"backend": "cpu", "max_num_tokens": 16, "kv_cache_size": "4MiB"}
    pair = Pair(model, **options)
    expected = all_outputs(partial(pair.submit, remote=False), pair.run)
    [staged] = on_replicas(model, lambda each: all_outputs(each.submit, each.run), **options, **stages_of(partition))
    assert staged == expected


@pytest.mark.parametrize(
    ("name", "partition"),
    [
        ("gemma3", "2,3,1"),  # The first stage has no full attention, and the last no window.
        wide("gemma4", "1,1,4"),
        wide("gpt-neo", "1,3"),
        wide("gpt-oss", "3,1"),
        wide("llama4", "1,2"),
        wide("deepseek-v3", "1,1,1"),
        wide("glm-5", "2,2"),
        wide("deepseek-v4", "1,1,2"),
        wide("qwen3.5", "2,1,1"),
        wide("nemotron-h", "1,1,2,3"),  # The second stage keeps nothing.
    ],
)
def test_stages_change_no_bit_of_an_answer(tiny, name, partition):
    assert_same_bits(tiny(name), partition)


@pytest.mark.wide
@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, {"quantization": "int4"}, {"quantization": "int8"}, {"quantization": "fp8"}]
)
def test_nor_do_they_with_narrow_weights_which_a_stage_cuts_from_tables(tiny, options):
    assert_same_bits(tiny("gemma4"), "1,5", **options)


@pytest.mark.wide
def test_nor_with_a_quantized_checkpoint(tiny, tmp_path):
    quantized, _ = quantized_copies(tiny("qwen3"), tmp_path, BlockFp8(None))
    assert_same_bits(quantized, "2,1")


@pytest.mark.wide
@pytest.mark.parametrize(("name", "options"), [("deepseek-v4", {}), ("gemma4", {"quantization": "int8"})])
def test_sixteen_bit_activations_cross_unchanged(tiny, name, options):
    options = {"backend": "torch", "dtype": "bfloat16", "kv_cache_size": "4MiB"} | options
    prompt = random_prompt(5)
    expected = Pair(tiny(name), **options).answer(prompt, max_tokens=2, remote=False)
    assert answers_of(tiny(name), [prompt], max_tokens=2, pipeline_parallel_size=2, **options) == [expected]


def test_a_stages_ranks_each_send_a_share_of_a_large_message(tiny, monkeypatch):
    sent = []
    start_sending = Ranks.start_sending
    monkeypatch.setattr(Ranks, "start_sending", lambda *given: sent.append(given[1].nbytes) or start_sending(*given))
    row_bytes = 64 * 4
    monkeypatch.setattr(handover, "SMALLEST_SHARED_BYTES", 10 * row_bytes)
    options = {"backend": "torch", "pipeline_parallel_size": 2, "tensor_parallel_size": 2}
    for prompt, answer in zip(PROMPTS, answers_of(tiny("gemma3"), PROMPTS, **options), strict=True):
        assert_right(tiny("gemma3"), prompt, answer)

    def bytes_sent(loaded):
        sent.clear()
        for tokens in (9, 30):
            loaded.runner.run(memory.trial_step([tokens], loaded.capacity.layout, kv_only=False))
        return sent

    assert on_loaded_ranks(tiny("gemma3"), bytes_sent, **options) == [[9 * row_bytes, 15 * row_bytes]] * 2 + [[]] * 2


def test_a_stage_goes_on_before_the_next_has_received_and_may_overwrite_its_output():
    stages, tokens, width = 3, 1024, 2048  # more than a socket's buffers hold

    def relay(meeting):
        mesh = meeting.join()
        ends = handover.Handover(mesh, width, torch.float32, torch.device("cpu"))
        output = torch.zeros(tokens, width)

        def add_one(received):
            return output.add_(1) if received is None else output.copy_(received + 1)

        results = []
        for stage in range(stages):
            if stage == mesh.pipeline.index:
                for _ in range(stages):
                    result = ends.run(add_one, tokens)
                    results.append(None if result is None else (result.min().item(), result.max().item()))
            mesh.worker.all_gather(torch.zeros(1))  # A stage starts only once the one before it has run all steps.
        return results

    assert on_ranks(Degrees(pipeline=stages), relay) == [[(3, 3), (4, 4), (5, 5)], [None] * 3, [None] * 3]


@pytest.fixture
def weights_read(monkeypatch):
    """Returns the modules that this rank has read, and whether its progress bar has come to the end."""
    names, readers = set(), set()
    peek = Weights.peek

    def noting(weights, name):
        readers.add(weights)
        names.add(".".join(name.split(".")[:2]) if name.startswith("layers.") else name.split(".")[0])
        return peek(weights, name)

    monkeypatch.setattr(Weights, "peek", noting)
    return lambda _: (names, [each.done_bytes == each.total_bytes for each in readers] == [True])


@pytest.mark.parametrize(
    ("name", "role", "in_last_stage"),
    [
        ("llama", "generation", {"layers.2", "norm", "lm_head"}),
        wide("qwen3", "generation", {"layers.2", "norm", "embed_tokens"}),
        ("llama", "context", {"layers.2"}),
    ],
)
def test_a_stage_reads_only_its_own_weights(tiny, weights_read, name, role, in_last_stage):
    read = on_loaded_ranks(tiny(name), weights_read, role, pipeline_parallel_size=3)
    assert read == [({"embed_tokens", "layers.0"}, True), ({"layers.1"}, True), (in_last_stage, True)]


@pytest.mark.parametrize("module", ["layers.0", *map(wide, ["embed_tokens", "embed_positions", "layers.2", "norm"])])
def test_some_stage_refuses_a_tensor_that_has_no_place(tiny, tmp_path, module):
    tensors = stored_tensors(tiny("llama")) | {f"model.{module}.stray": torch.zeros(1)}
    model = with_tensors(tiny("llama"), tmp_path / "model", tensors)
    with pytest.raises(TransomError, match=f"{module}.stray is not supported"):
        on_loaded_ranks(model, id, pipeline_parallel_size=2)


@pytest.mark.wide
@pytest.mark.parametrize("stored", ["only as the head", "with a head that differs"])
def test_the_last_stage_finds_the_head_of_a_tied_model(tiny, tmp_path, stored):
    model = edited_copy(tiny("mistral"), tmp_path / "tied", tie_word_embeddings=True)
    if stored == "only as the head":
        tensors = {name: tensor for name, tensor in stored_tensors(model).items() if "embed_tokens" not in name}
        model = with_tensors(model, tmp_path / "head", tensors)
    assert_same_bits(model, "2,1")


@pytest.mark.parametrize(("name", "partition"), [("gemma4", "2,4"), wide("nemotron-h", "5,2"), wide("llama", "2,1")])
def test_a_context_workers_stages_write_the_kv_that_a_generation_workers_do(tiny, name, partition):
    def pool_after_a_step(kv_only, loaded):
        step = memory.trial_step([4], loaded.capacity.layout, kv_only)
        loaded.runner.pool.zero_()
        loaded.runner.run(replace(step, batch=replace(step.batch, tokens=np.array([5, 6, 7, 8], np.int32))))
        return loaded.runner.pool.numpy().tobytes()

    context, generation = (
        on_loaded_ranks(tiny(name), partial(pool_after_a_step, role == "context"), role, **stages_of(partition))
        for role in ("context", "generation")
    )
    assert context == generation and all(map(any, context))


def recording_with(record):
    return lambda loaded: loaded.runner.record_graphs(loaded.capacity.layout, 8, partial(record, loaded.mesh))


@pytest.mark.parametrize("name", ["gemma3", wide("gemma4"), wide("qwen3.5"), wide("deepseek-v4")])
def test_each_stage_pads_its_own_graphs(tiny, name):
    sizes = []
    prompts = [random_prompt(length) for length in range(2, 11)]

    def record(mesh, run):
        return lambda: sizes.append(len(rows := run())) or rows

    def decode(replica):
        return replica.answers(prompts, max_tokens=6), sizes, [step.tokens for step in replica.steps]

    options = {"backend": "torch", "pipeline_parallel_size": 3, "max_batch_size": 8, "kv_cache_size": "8MiB"}
    [(answers, sizes, tokens)] = on_replicas(tiny(name), decode, recording_with(record), **options)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_right(tiny(name), prompt, answer)
    assert 3 in tokens and 4 in sizes


def test_a_capture_that_fails_in_one_stage_turns_graphs_off_on_all_ranks(tiny):
    def record(mesh, run):
        if mesh.worker.index == 3:
            raise CaptureError("out of memory")
        return run

    def has_graphs(loaded):
        recording_with(record)(loaded)
        return loaded.runner.graphs is not None

    assert on_loaded_ranks(tiny("llama"), has_graphs, pipeline_parallel_size=2, data_parallel_size=2) == [False] * 4


@pytest.mark.parametrize("name", ["gemma3", wide("gemma4")])
def test_an_earlier_stage_replays_its_decode_steps_on_a_cpu(tiny, monkeypatch, name):
    Pair(tiny(name), backend="cpu").answer([1, 2])  # so that the forks have the kernels
    calls = []
    run = EarlierStack.__call__
    monkeypatch.setattr(EarlierStack, "__call__", lambda *arguments: calls.append(1) or run(*arguments))

    def calls_in_four_steps(loaded):
        calls.clear()
        for _ in range(4):
            loaded.runner.run(memory.trial_step([1, 1], loaded.capacity.layout, kv_only=False))
        return len(calls)

    assert on_loaded_ranks(tiny(name), calls_in_four_steps, backend="cpu", pipeline_parallel_size=3) == [1, 1, 0]


@pytest.mark.parametrize("name", ["gemma3", wide("smolvlm")])
def test_the_first_stage_runs_the_tower_and_the_first_rank_counts_its_tiles(tiny_vision, name):
    reference = VisionReference(tiny_vision(name))
    chats = [[words, picture(number), "?"] for words, number in (("A", 0), ("B", 0), ("C", 1), ("D", 0))]
    prompts = [reference.prompt(parts) for parts in chats]

    def ask(answer, runner):
        answers = [answer(tokens, tiles=tiles) for tokens, tiles in prompts]
        return answers, runner.tile_encoder.encoded_tiles, runner.tile_encoder.reused_tiles

    tile_bytes = prompts[0][1][0].tokens * read_spec(reference.folder).decoder.hidden_size * 4
    options = {"backend": "torch", "image_cache_size": len(prompts[0][1]) * tile_bytes}
    pair = Pair(reference.folder, **options)
    _, *counts = ask(partial(pair.answer, remote=False), pair.generation.runner)
    [(answers, *staged_counts)] = on_replicas(
        reference.folder, lambda each: ask(each.answer, each.loaded.runner), pipeline_parallel_size=2, **options
    )
    for parts, answer in zip(chats, answers, strict=True):
        reference.assert_right(parts, answer)
    assert staged_counts == counts and all(counts)


@pytest.mark.wide
def test_no_stage_takes_images_if_the_first_cannot_load_the_tower(tiny_vision, tmp_path):
    model = shutil.copytree(tiny_vision("gemma3"), tmp_path / "model")
    tensors = {name: tensor for name, tensor in stored_tensors(model).items() if "vision_tower" not in name}
    save_file(tensors, model / "model.safetensors")
    assert on_loaded_ranks(model, lambda loaded: loaded.runner.tile_encoder, pipeline_parallel_size=2) == [None] * 2


def test_the_rank_with_the_least_memory_left_bounds_every_pool(tiny, monkeypatch):
    def measure(runner, steps):
        for step in steps:
            runner.run(step)
        return memory.GpuMemory(0, 0, 0)

    def bytes_left(*_):
        return 100_000 if torch.distributed.get_rank() == 3 else 1_000_000

    monkeypatch.setattr(Placement, "on_gpu", True)
    monkeypatch.setattr(memory, "measure", measure)
    monkeypatch.setattr(memory, "cache_bytes_left", bytes_left)
    options = {"kv_cache_size": None, "max_num_tokens": 16, "pipeline_parallel_size": 2, "data_parallel_size": 2}
    pools = on_loaded_ranks(tiny("llama"), lambda loaded: tuple(loaded.runner.pool.shape), **options)
    _, page_bytes = pools[0]
    assert pools == [(100_000 // page_bytes, page_bytes)] * 4


def test_a_stage_that_sends_sets_memory_aside_for_a_message_of_each_step_in_flight(tiny, monkeypatch):
    set_aside = []
    monkeypatch.setattr(Placement, "on_gpu", True)
    monkeypatch.setattr(memory, "measure", lambda *_: memory.GpuMemory(0, 0, 0))
    monkeypatch.setattr(memory, "cache_bytes_left", lambda used, *_: set_aside.append(used.own) or 100_000)
    options = {"kv_cache_size": None, "max_num_tokens": 16, "pipeline_parallel_size": 3}
    *earlier, last = on_loaded_ranks(tiny("llama"), lambda _: set_aside[0], **options)
    message_bytes = 16 * 64 * 4
    assert earlier == [last + 3 * message_bytes] * 2


@pytest.mark.wide
def test_replicas_split_the_lower_tiers_and_each_has_its_own_folder(tiny, tmp_path):
    def fill_tiers(replica):
        prompts = [random_prompt(60, seed) for seed in range(8)]
        for prompt in prompts:
            replica.answer(prompt, max_tokens=1)
        copier = replica.loaded.runner.block_copier
        return copier.disk.folder, copier.disk.errors, copier._pages[Tier.HOST].nbytes

    options = {"kv_cache_size": 48 << 10, "host_cache_size": 128 << 10, "disk_cache_size": 256 << 10}
    options |= {"backend": "torch", "disk_cache_path": tmp_path, "pipeline_parallel_size": 2, "data_parallel_size": 2}
    folders, errors, host_bytes = zip(*on_replicas(tiny("llama"), fill_tiers, **options), strict=True)
    assert len(set(folders)) == 2 and errors == (0, 0)
    assert host_bytes == (32 << 10, 32 << 10)
    for folder in folders:
        assert 100 << 10 < sum(file.stat().st_size for file in folder.iterdir()) <= 128 << 10


def test_the_layout_is_logged(tiny, caplog):
    caplog.set_level(logging.INFO)
    options = WorkerOptions(tensor_parallel_size=2, **stages_of("5,1"))
    summary.log_layout(read_spec(tiny("gemma3")), options)
    assert caplog.messages == [
        "4 ranks: 2 pipeline x 2 tensor",
        "stage 0 has layers 0-4, on ranks 2, 3",
        "stage 1 has layer 5, on ranks 0, 1",
    ]
