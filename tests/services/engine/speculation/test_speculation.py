"""Drafts never change an answer. Since that also hides a broken drafter, these tests count what is accepted too."""

from functools import cache

import pytest

from support.checkpoints import random_prompt
from support.drafts import REPETITIVE, ScriptedDrafter, answers_together, draft_counts, speculating
from support.family_cases import conversation
from support.forked_ranks import on_replicas
from support.pair import Pair
from support.reference import assert_right
from transom.proto.generate import Sampling
from transom.proto.tokens import token_buffer

wide = pytest.mark.wide
MODELS = ["gemma3", pytest.param("deepseek-v3", marks=wide), pytest.param("qwen3-next", marks=wide)]
PROMPTS = [random_prompt(length, seed=length) for length in (1, 17, 40, 65)]
REPLY = 30
ACCURACIES = {"right": lambda position: True, "wrong": lambda position: False, "mixed": lambda position: position % 5}


def answers(pair, **fields):
    return answers_together(pair, PROMPTS, REPLY, temperature=1, **fields)


@cache
def plain_answers(model):
    return answers(Pair(model))


def scripted_pair(model, accuracy="right", drafts=4, **options):
    pair = Pair(model, generation=speculating(drafts=drafts), **options)
    texts = [prompt + answer.tokens for prompt, answer in zip(PROMPTS, plain_answers(model), strict=True)]
    pair.generation.runner.drafter = ScriptedDrafter(texts, ACCURACIES[accuracy])
    return pair


@pytest.mark.parametrize("overlaps", [True, False])
@pytest.mark.parametrize("accuracy", ACCURACIES)
@pytest.mark.parametrize("name", MODELS)
def test_answers_keep_their_bits_however_good_the_drafts_are(tiny, name, accuracy, overlaps):
    pair = scripted_pair(tiny(name), accuracy, no_async_scheduling=not overlaps, max_num_tokens=27)
    assert answers(pair) == plain_answers(tiny(name))
    accepted, rejected = draft_counts(pair.generation)
    assert (accepted > REPLY, rejected > 0) == (accuracy != "wrong", accuracy != "right")
    assert accepted == 0 or accuracy != "wrong"


@pytest.mark.parametrize("name", MODELS)
def test_drafts_in_a_full_pool_keep_the_bits_through_preemptions(tiny, name):
    model = tiny(name)
    layout = Pair(model).generation.engine.layout
    least = layout.peak_pages(len(PROMPTS[-1]) + REPLY)
    preemptions = 0
    for pages in range(least, least * 3 // 2, least // 8):
        pair = scripted_pair(model, "mixed", kv_cache_size=pages * layout.page_bytes)
        assert answers(pair) == plain_answers(model)
        assert all(draft_counts(pair.generation))
        preemptions += pair.generation.engine.scheduler.preemptions
    assert preemptions


@pytest.mark.parametrize("name", MODELS)
def test_prompt_lookup_keeps_the_bits_with_reuse_and_after_a_failover(tiny, name):
    model = tiny(name)
    plain, pair = Pair(model), Pair(model, **speculating(prompt_lookup_min=1))
    fields = {"max_tokens": 20, "sampling": REPETITIVE, "temperature": 0.3}
    turns = conversation(lambda prompt: pair.answer(prompt, **fields))
    assert turns == conversation(lambda prompt: plain.answer(prompt, **fields))
    assert all(draft_counts(pair.generation))
    assert sum(pair.generation.engine.cache.reused_blocks.values())

    prompt, whole = next(iter(turns.values()))
    taken_over = pair.answer(prompt, generated=token_buffer(whole.tokens[:7]).tobytes(), salt=b"elsewhere", **fields)
    assert (taken_over.tokens, taken_over.logprobs) == (whole.tokens[7:], whole.logprobs[7:])
    pair.assert_clean()


def test_steps_with_drafts_overlap_and_give_several_tokens_each(tiny):
    pair = scripted_pair(tiny("gemma3"))
    side = pair.generation
    client = pair.submit(PROMPTS[0], max_tokens=REPLY, remote=False)
    run, drafts_in_flight = side.runner.run, []
    side.runner.run = lambda step: drafts_in_flight.append(step.tokens > 1 and len(side.queued)) or run(step)
    pair.run()
    assert client.answer == plain_answers(tiny("gemma3"))[0]
    assert len(side.steps) <= 2 + REPLY // 5
    assert sum(drafts_in_flight) >= len(side.steps) - 3
    assert draft_counts(side) == (REPLY - len(side.steps), 0)


@pytest.mark.parametrize("name", MODELS)
def test_a_reply_ends_at_a_stop_token_or_its_limit_among_accepted_drafts(tiny, name):
    model = tiny(name)
    pair, prompt, whole = scripted_pair(model), PROMPTS[2], plain_answers(model)[2]
    for length in range(1, 9):
        assert pair.answer(prompt, max_tokens=length).tokens == whole.tokens[:length]
        stop = whole.tokens[length]
        stopped = pair.answer(prompt, max_tokens=REPLY, sampling={"stop_tokens": (stop,)})
        assert stopped.tokens == whole.tokens[: whole.tokens.index(stop) + 1]
    pair.assert_clean()


def test_a_drafter_that_is_always_wrong_is_given_up_but_tried_again(long_model):
    prompt = random_prompt(9)
    text = prompt + Pair(long_model).answer(prompt, max_tokens=120).tokens
    pair = Pair(long_model, **speculating())
    pair.generation.runner.drafter = ScriptedDrafter([text], lambda position: position > 60)
    assert pair.answer(prompt, max_tokens=120).tokens == text[len(prompt) :]
    rows = [step.tokens for step in pair.generation.steps]
    assert rows[1] > 1
    assert set(rows[15:50]) == {1}
    assert rows[-4] == 5


def test_a_large_batch_gets_the_drafts_that_its_option_allows(tiny):
    options = speculating(num_speculative_tokens_per_batch_size=[[1, 1, 2], [2, 64, 0]], prompt_lookup_min=1)
    pair = Pair(tiny("gemma3"), **options)
    pair.answer(PROMPTS[1], max_tokens=REPLY, sampling=REPETITIVE)
    assert max(step.tokens for step in pair.generation.steps) == 3
    pair.generation.steps.clear()
    answers(pair, sampling=REPETITIVE)
    slots_of_steps = [step.sampled.slots.tolist() for step in pair.generation.steps]
    crowded = [slots for slots in slots_of_steps if len(set(slots)) > 1]
    assert len(crowded) > 20
    assert all(len(slots) == len(set(slots)) for slots in crowded)


def test_a_prompt_is_scored_in_a_step_that_verifies_drafts(tiny):
    def scores(pair):
        first = pair.submit(PROMPTS[0], max_tokens=REPLY, remote=False)
        pair.run(until=lambda: len(first.outputs) > 3)
        second = pair.submit(PROMPTS[1], max_tokens=2, temperature=1, seed=1, score_prompt=True)
        pair.run()
        return [token for output in second.outputs for token in getattr(output, "tokens", [output])]

    pair = scripted_pair(tiny("gemma3"))
    assert scores(pair) == scores(Pair(tiny("gemma3")))
    assert any(len(step.scored_tokens) and step.drafting.to_verify.any() for step in pair.generation.steps)


@wide
def test_drafts_leave_a_row_of_the_largest_graph_to_a_scored_token(tiny):
    model, prompt = tiny("gemma3"), PROMPTS[0]
    text = prompt + Pair(model).answer(prompt, max_tokens=100).tokens
    # Five streams want more rows than there are, and with this budget a step scores one token of a prompt.
    pair = Pair(model, generation=speculating(drafts=16) | {"max_batch_size": 6, "max_num_tokens": 100})
    side = pair.generation
    side.runner.drafter = ScriptedDrafter([text, PROMPTS[1]])
    most_rows = side.engine.scheduler.limits.decode_rows
    side.runner.record_graphs(side.engine.layout, most_rows, lambda run: run)
    clients = [pair.submit(prompt, max_tokens=100, remote=False) for _ in range(5)]
    pair.submit(PROMPTS[1], max_tokens=1, score_prompt=True)
    pair.run()
    assert all(prompt + client.answer.tokens == text for client in clients)
    assert max(step.tokens for step in side.steps if len(step.scored_tokens)) == most_rows


@wide
@pytest.mark.parametrize("name", ["gemma3", "deepseek-v3", "qwen3-next"])
def test_drafts_are_verified_in_graphs(tiny, name):
    model = tiny(name)
    pair = Pair(model, generation={"backend": "triton", "max_batch_size": 2} | speculating(drafts=2))
    runner = pair.generation.runner
    prompt, plain = PROMPTS[2], plain_answers(model)[2]
    runner.drafter = ScriptedDrafter([prompt + plain.tokens], ACCURACIES["mixed"])
    prepare, replayed_rows = runner.graphs.prepare, []

    def noting_replays(step):
        replay = prepare(step)
        replayed_rows.append(step.tokens if replay else None)
        return replay

    runner.graphs.prepare = noting_replays
    answer = pair.answer(prompt, max_tokens=10)
    assert_right(model, prompt, answer)
    assert answer.tokens == plain.tokens[:10]
    assert 3 in replayed_rows  # which is padded to 4
    assert None not in replayed_rows
    assert all(draft_counts(pair.generation))


@wide
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3-next", {"tensor_parallel_size": 2}),
        ("gemma3", {"context_parallel_size": 2}),
        ("gemma3", {"pipeline_parallel_size": 2}),
        ("deepseek-v3", {"data_parallel_size": 2, "enable_expert_parallel": True}),
    ],
)
def test_drafts_keep_the_bits_on_several_ranks(tiny, name, layout):
    def scenario(replica):
        own = PROMPTS[replica.index :: 2]
        return replica.answers(
            own, max_tokens=REPLY, sampling=Sampling(seed=0, temperature=0.3, **REPETITIVE)
        ), draft_counts(replica)

    plain = on_replicas(tiny(name), scenario, **layout)
    drafted = on_replicas(tiny(name), scenario, **layout | speculating(prompt_lookup_min=1))
    assert [each for each, _ in drafted] == [each for each, _ in plain]
    assert all(accepted and rejected for _, (accepted, rejected) in drafted)
