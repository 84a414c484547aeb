"""Running streams move between real generation workers, over UCX."""

import json

import pytest

from support.adapters import write_adapter
from support.checkpoints import random_prompt
from support.drafter_checkpoints import good_eagle3, predictable
from support.moving import Stream, moves, two_workers
from support.reference import assert_right
from support.servers import metrics
from support.waiting import eventually

REPLY_TOKENS = 180
POOL_OF_340_TOKENS = "--kv-cache-size=256KiB"
SAMPLED = {"temperature": 1.2, "seed": 5, "top_p": 0.9, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
GRAMMAR = {"temperature": 1, "seed": 3, "ignore_eos": False, "structured_outputs": {"regex": "([a-m][n-z][0-9]){99}"}}


def begin(fleet, kinds):
    """Start a stream of each kind on each worker, and wait until all decode."""
    fields = [kind for kind in kinds for _ in range(2)]
    streams = [Stream(fleet, random_prompt(9 + 4 * n, n), REPLY_TOKENS, **each) for n, each in enumerate(fields)]
    eventually(lambda: all(len(stream.tokens) > 1 for stream in streams), "all streams decode")
    return streams


def assert_as_undisturbed(fleet, streams):
    """Each is asked for again under another salt, so that none of the KV that has moved is used for it."""
    fleet.hurry()
    answers = [stream.answer() for stream in streams]
    again = [Stream(fleet, **stream.body | {"cache_salt": "undisturbed"}) for stream in streams]
    assert answers == [stream.answer() for stream in again]
    fleet.assert_clean()


def drain(fleet, streams):
    """Stop the source, and check that all its streams move with their KV while it exits."""
    count = metrics(fleet.source.url)["requests_running",]
    prefilled = metrics(fleet.target.url)["prefill_tokens_total",]
    fleet.source.terminate()
    assert fleet.source.wait() == 0
    eventually(lambda: not any(each["ready"] for each in fleet.workers()[:1]), "the source is missed")
    assert count >= len(streams) / 2 and moves(fleet, "moved") == {"drain": count}
    assert all(len(stream.tokens) < REPLY_TOKENS for stream in streams)
    on_target, on_router = metrics(fleet.target.url), metrics(fleet.url)
    assert on_target["stream_migrations_total", "in"] == on_router["stream_move_pause_seconds_count",] == count
    assert on_target["prefill_tokens_total",] - prefilled <= count
    assert on_router["failovers_total",] == 0


def test_eight_streams_leave_a_draining_worker_bit_for_bit(tiny):
    with two_workers(tiny("gemma3")) as fleet:
        streams = begin(fleet, [{}, SAMPLED, {"logprobs": 3}, {"cache_salt": "a"}] * 2)
        drain(fleet, streams)
        assert_as_undisturbed(fleet, streams)


@pytest.mark.wide
def test_a_recurrent_models_streams_move_with_their_states_under_several_api_servers(tiny):
    with two_workers(tiny("qwen3.5"), router=["--api-server-count=2"]) as fleet:
        streams = begin(fleet, [{}, SAMPLED] * 4)
        drain(fleet, streams)
        assert_as_undisturbed(fleet, streams)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("--tensor-parallel-size=2 --tokens-per-block=8", "--pipeline-parallel-size=2"),
        ("--pipeline-parallel-size=2 --data-parallel-size=2", "--context-parallel-size=2 --tokens-per-block=8"),
        ("--context-parallel-size=2", "--tensor-parallel-size=2"),
    ],
)
def test_streams_move_between_unequal_layouts(tiny, source, target):
    with two_workers(tiny("gemma3"), source.split(), target.split()) as fleet:
        streams = begin(fleet, [{}] * 3)
        drain(fleet, streams)
        fleet.hurry()
        for stream in streams:
            assert_right(tiny("gemma3"), stream.body["prompt"], stream.answer())
        fleet.assert_clean()


@pytest.mark.wide
def test_streams_keep_their_grammars_adapters_salts_and_drafts(tiny, tmp_path):
    model = predictable(tiny("gemma3"), tmp_path / "model")
    drafter = {"method": "eagle3", "model": str(good_eagle3(model, tmp_path / "head")), "num_speculative_tokens": 2}
    adapter = f"--lora-modules=a={write_adapter(model, tmp_path / 'adapter')}"
    with two_workers(model, both=[f"--speculative-config={json.dumps(drafter)}", adapter], router=[adapter]) as fleet:
        # The first grammar takes long enough to compile for other streams to end.
        for _ in range(2):
            Stream(fleet, [1], 1, **GRAMMAR).answer()
        streams = begin(fleet, [GRAMMAR, {"model": "a"}, {"model": "a", "cache_salt": "mine"}, {}])
        drain(fleet, streams)
        assert_as_undisturbed(fleet, streams)
        assert metrics(fleet.target.url)["speculative_tokens_total", "accepted"] > 0


def overfill(fleet):
    """The source's four streams grow from 200 tokens to 440."""
    return [Stream(fleet, random_prompt(50, seed), 60, **SAMPLED) for seed in range(8)]


@pytest.mark.wide
def test_a_full_pool_moves_streams_rather_than_preempt_them(tiny):
    with two_workers(tiny("llama"), source=[POOL_OF_340_TOKENS]) as fleet:
        streams = overfill(fleet)
        for stream in streams:
            stream.answer()
        source, target = metrics(fleet.source.url), metrics(fleet.target.url)
        assert source["preemptions_total",] == target["stream_migrations_total", "out"] == 0
        assert moves(fleet, "moved") == {"full-pool": source["stream_migrations_total", "out"]}
        assert_as_undisturbed(fleet, streams)


@pytest.mark.wide
@pytest.mark.parametrize(
    "last_messages", [("StreamCommit", None), ("MovedOut", None), (None, "StreamRequest"), (None, "MovedIn")], ids=str
)
def test_the_death_of_either_worker_during_a_move_changes_no_answer(tiny, last_messages):
    with two_workers(tiny("llama"), source=[POOL_OF_340_TOKENS], last_messages=last_messages) as fleet:
        streams = overfill(fleet)
        doomed = fleet.source if last_messages[0] else fleet.target
        assert doomed.wait() == 9
        assert_as_undisturbed(fleet, streams)
        assert not moves(fleet, "moved")
