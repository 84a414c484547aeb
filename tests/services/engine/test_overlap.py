"""A step is scheduled while the one before it runs, and no answer shows it."""

import sys
from unittest.mock import patch

import numpy as np
import pytest

from support.checkpoints import VOCAB, random_prompt
from support.pair import Pair
from support.reference import assert_right
from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.tokens import token_buffer
from transom.services.engine.loop import LONGEST_OVERLAPPED_SECONDS

SAMPLINGS = [
    {},
    {"top_p": 0.8, "top_logprobs": 3},
    {"repetition_penalty": 1.7},
    {"frequency_penalty": 0.9, "presence_penalty": -0.3, "top_k": 20},
    {"stop_tokens": tuple(range(0, VOCAB, 9))},
    {"stop_tokens": tuple(range(0, VOCAB, 2)), "min_tokens": 11, "logit_bias": ((7, 2.0),)},
]


@pytest.fixture
def model(tiny):
    return tiny("gemma2")


class Ascending:
    """A constraint whose mask depends on the very last token: it allows the five after it."""

    def __init__(self):
        self.last = 0

    def allowed(self, rows):
        return [np.packbits(np.isin(np.arange(VOCAB) - self.last, range(1, 6)), bitorder="little")]

    def advance(self, token):
        self.last = token


def run_counting_overlaps(pair):
    steps_queued = []
    pair.run(until=lambda: steps_queued.append(len(pair.generation.queued)))
    return sum(steps_queued)


@pytest.mark.parametrize("kv_cache_size", ["1MiB", "64KiB"], ids=["roomy", "preempting"])
def test_answers_have_the_same_bits_with_and_without_overlap(model, kv_cache_size):
    def outputs(is_serial):
        size = "1MiB" if is_serial else kv_cache_size
        pair = Pair(model, backend="cpu", max_num_tokens=16, kv_cache_size=size, no_async_scheduling=is_serial)
        clients = [
            pair.submit(random_prompt(5 + 3 * seed, seed), 40, seed % 4 < 2, 1.0, seed, sampling)
            for seed, sampling in enumerate(SAMPLINGS * 2)
        ]
        clients.append(pair.submit(random_prompt(30), 20, score_prompt=True))
        assert (run_counting_overlaps(pair) == 0) == is_serial
        assert (pair.generation.engine.scheduler.preemptions > 0) == (size == "64KiB")
        pair.assert_clean()
        # Chunks differ, and with them how the scores are grouped.
        flat = [[token for each in client.outputs for token in getattr(each, "tokens", [each])] for client in clients]
        return [[(token.id, token.logprob, token.top, token.finish) for token in tokens] for tokens in flat]

    serial = outputs(is_serial=True)
    assert {tokens[-1][-1] for tokens in serial} == {"stop", "length"}
    assert outputs(is_serial=False) == serial


def test_a_constraint_sees_each_token_before_it_masks_the_next(model):
    pair = Pair(model)
    client = pair.submit(random_prompt(9), max_tokens=30, temperature=1.0, constraint=Ascending())
    assert run_counting_overlaps(pair) == 29
    assert set(np.diff([0, *client.answer.tokens])) <= {1, 2, 3, 4, 5}


@pytest.mark.parametrize("length", range(8, 12))
def test_the_step_after_a_stop_token_leaves_nothing_to_reuse(model, length):
    prompt = random_prompt(length)
    reply = Pair(model).answer(prompt, max_tokens=6, temperature=1.0).tokens
    assert reply[-1] not in reply[:-1]

    pair = Pair(model)
    stopped = pair.answer(prompt, max_tokens=50, remote=False, temperature=1.0, sampling={"stop_tokens": (reply[-1],)})
    assert stopped.tokens == reply
    assert sum(step.tokens for step in pair.generation.steps) == length + len(reply), "the stop token was not run"

    turn = pair.submit(prompt + reply + [1, 2], remote=False)
    pair.run()
    assert turn.outputs[0].reused_tokens == length + len(reply) - 1
    assert_right(model, turn.prompt, turn.answer)
    pair.assert_clean()


def test_a_slot_that_changes_hands_in_flight_gives_its_new_owner_nothing_of_the_old(model):
    pair = Pair(model, max_batch_size=1)
    leaver = pair.submit(random_prompt(9), max_tokens=50, remote=False, sampling={"repetition_penalty": 5.0})
    pair.run(until=lambda: len(leaver.outputs) == 3)
    assert pair.generation.queued
    pair.generator.end(leaver.stream)
    heir = pair.submit(random_prompt(13), max_tokens=9, remote=False)
    pair.run()
    assert len(leaver.outputs) == 3
    assert_right(model, heir.prompt, heir.answer)
    pair.assert_clean()


def test_a_sequence_that_is_preempted_in_flight_neither_skips_nor_repeats_a_token(model):
    request = {"max_tokens": 12, "remote": False, "temperature": 1.0, "sampling": {"frequency_penalty": 1.0}}
    pair = Pair(model)
    client = pair.submit(random_prompt(9), **request)
    pair.run(until=lambda: len(client.outputs) == 3)
    pair.generation.engine.scheduler.preempt(client.stream.sequence)
    pair.run()
    assert client.answer == Pair(model).answer(client.prompt, **request)


def test_no_step_is_queued_behind_a_slow_one(model):
    pair = Pair(model)
    pair.generation.engine.stats.decode_step.add(1000 * LONGEST_OVERLAPPED_SECONDS)
    pair.submit(random_prompt(9), max_tokens=4)
    assert run_counting_overlaps(pair) == 0


class Tally:
    """An outlet for many streams, which counts the calls that it gets."""

    def __init__(self):
        self.singles, self.batches = 0, []

    def send(self, stream_id, output):
        self.singles += 1

    def send_plain(self, tokens):
        self.batches.append(sorted(tokens.stream_ids.tolist()))


def decoding_pair(model, streams, prompt_length=3, **options):
    """A pair whose streams all sample with every array-borne setting, and are a few steps into their replies."""
    pair = Pair(model, backend="torch", tokens_per_block=32, kv_cache_size="8MiB", **options)
    outlets = Tally(), Tally()
    settings = {"top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.1, "logit_bias": ((3, 1.0),)}
    for number in range(streams):
        sampling = Sampling(seed=number, stop_tokens=(1,), min_tokens=20, **settings)
        prompt = token_buffer(random_prompt(prompt_length, number)).tobytes()
        request = GenerateRequest(prompt=prompt, max_tokens=20, sampling=sampling)
        pair.generator.submit(request, outlets[number % 2], number, pair.now)
    for _ in range(3):
        pair.generation.step()
    return pair, outlets


def lines_run_outside_the_model(action):
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        lines += event == "line"
        is_host_work = any(
            f"/services/{each}/" in frame.f_code.co_filename for each in ("engine", "generation", "kvcache")
        )
        return trace if is_host_work and "random_sampling" not in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
    return lines


def test_a_plain_decode_step_runs_no_python_for_each_stream(model):
    (few, _), (many, outlets) = decoding_pair(model, 4), decoding_pair(model, 40)
    assert lines_run_outside_the_model(few.generation.step) == lines_run_outside_the_model(many.generation.step) > 0
    for first, outlet in enumerate(outlets):
        assert outlet.singles == 20
        assert outlet.batches == [list(range(first, 40, 2))] * 3


def test_what_a_step_uploads_for_penalties_does_not_grow_with_the_history(model):
    def bytes_for_sampling(prompt_length):
        pair, _ = decoding_pair(model, 2, prompt_length, no_async_scheduling=True)
        runner = pair.generation.runner
        forward = runner.launch_forward(pair.generation.engine.schedule(pair.now))
        with patch.object(runner, "_place", wraps=runner._place) as place:
            runner.launch_sampling(forward)
        return sum(call.args[0].nbytes for call in place.call_args_list)

    assert bytes_for_sampling(3) == bytes_for_sampling(200) > 0
