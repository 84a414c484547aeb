"""Decode steps that the cpu backend replays give the same bits as those that Python launches."""

from itertools import cycle

import pytest

from support.checkpoints import edited_copy, random_prompt
from support.pair import Pair
from support.stepped_decoder import SteppedDecoder
from transom.services.kernels.cpu import replay
from transom.services.kernels.cpu.cores import FixedCores
from transom.services.models.decoder import LayerStack


@pytest.fixture
def launched_decodes(monkeypatch):
    """The number of streams in each decode step that has gone through the layers' Python code."""
    steps = []
    run = LayerStack.__call__

    def counted(self, residual, update, batch, pool):
        if batch.decodes == len(residual):
            steps.append(len(residual))
        return run(self, residual, update, batch, pool)

    monkeypatch.setattr(LayerStack, "__call__", counted)
    return steps


def answers(model, lengths, **options):
    """The streams end one after another, and a second round finds the recordings of the first."""
    pair = Pair(model, backend="cpu", **options)
    results = []
    for seed in range(2):
        prompts = [random_prompt(length, seed) for length in lengths]
        clients = [pair.submit(prompt, max_tokens=24 + 12 * index) for index, prompt in enumerate(prompts)]
        pair.run()
        results += [client.answer for client in clients]
    return results


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3", {}),
        pytest.param("gpt-neo", {}, marks=pytest.mark.wide),
        pytest.param("qwen3.5", {}, marks=pytest.mark.wide),
        pytest.param("deepseek-v4", {}, marks=pytest.mark.wide),
        pytest.param("qwen2", {"quantization": "int4", "kv_cache_dtype": "int8"}, marks=pytest.mark.wide),
    ],
)
def test_replays_change_no_bit_while_tables_grow_and_cores_come_and_go(
    tiny, monkeypatch, launched_decodes, name, options
):
    counts = cycle([1, 2, 2])
    with monkeypatch.context() as patch:
        patch.setattr(FixedCores, "claim", lambda cores: min(cores.most, next(counts)))
        replayed = answers(tiny(name), [3, 40, 9], threads=2, **options)
    recorded = len(launched_decodes)
    monkeypatch.setattr(replay, "MOST_STREAMS", 0)
    assert answers(tiny(name), [3, 40, 9], **options) == replayed
    assert recorded < (len(launched_decodes) - recorded) / 5


def test_a_sequence_that_outgrows_attentions_scratch_is_recorded_anew(tiny, tmp_path, monkeypatch, launched_decodes):
    model = edited_copy(tiny("qwen2"), tmp_path / "long", max_position_embeddings=2048)
    replayed = Pair(model, backend="cpu").answer(random_prompt(1015), max_tokens=40)
    assert launched_decodes.count(1) == 2
    monkeypatch.setattr(replay, "MOST_STREAMS", 0)
    assert Pair(model, backend="cpu").answer(random_prompt(1015), max_tokens=40) == replayed


def test_a_recording_serves_any_split_of_its_rows_into_streams_and_drafts(tiny, monkeypatch, launched_decodes):
    def hidden_states():
        model = SteppedDecoder(tiny("qwen3.5"), "cpu", sequences=2, length=32)
        model.step(chunks=[(0, 0, [1, 2]), (1, 0, [3, 4])])
        tokens = random_prompt(9)
        steps = [([(0, 2, tokens)], [3]), ([(0, 6, tokens[:2]), (1, 2, tokens[2:])], [0, 6]), ([(1, 9, tokens)], [0])]
        return [model.step(streams, accepted=accepted).tolist() for streams, accepted in steps]

    replayed = hidden_states()
    assert launched_decodes == [9]
    monkeypatch.setattr(replay, "MOST_STREAMS", 0)
    assert hidden_states() == replayed


def test_layers_that_compute_outside_kernels_are_never_replayed(tiny, launched_decodes):
    Pair(tiny("gpt-oss"), backend="cpu").answer(random_prompt(9), max_tokens=10)
    assert launched_decodes.count(1) == 10
