from itertools import takewhile
from operator import eq
from random import Random

import numpy as np
import pytest
import torch
import transformers as hf

from transom.proto.generate import Sampling
from transom.proto.tokens import token_buffer
from transom.services.engine.execution.sampling.sampler import Sampler, read_table
from transom.services.engine.step import NO_DRAFT, Sample, SampledRows, SlotSetup
from transom.services.kernels.cpu import sampling as cpu_kernels

LOGITS = torch.tensor([0.5, 2.0, -1.0, 1.5, -torch.inf, 1.0, 0.0, -3.0])
PROMPT, GENERATED = [1, 2], [3, 5, 3]
HISTORY = token_buffer(PROMPT + GENERATED)


def sample_next(sampler, setups, positions, slots):
    rows = SampledRows(np.array(slots), np.array(positions, np.int32), tenancies=None)
    _, table = sampler.sample(LOGITS.repeat(len(slots), 1), sampler.prepare(setups, rows, torch.from_numpy))
    return read_table(table)


def sample(draws):
    setups = [each._replace(slot=slot) for slot, each in enumerate(draws)]
    sampler = Sampler(len(draws), len(LOGITS), torch.device("cpu"), cpu_kernels)
    samples = sample_next(sampler, setups, [len(each.tokens) for each in draws], range(len(draws)))
    return [samples.row(row, each.sampling.top_logprobs) for row, each in enumerate(draws)]


def draw(seed=0, allowed=None, **sampling):
    return SlotSetup(0, Sampling(seed=seed, **sampling), HISTORY, len(PROMPT), allowed)


def draw_many(count, **sampling):
    return [each.token for each in sample([draw(seed, **sampling) for seed in range(count)])]


def openai_penalties(_, scores):
    counts = torch.tensor(GENERATED).bincount(minlength=len(LOGITS))
    return scores - 0.7 * counts + 0.4 * (counts > 0)


CASES = [
    ({}, []),
    ({"temperature": 0.5}, [hf.TemperatureLogitsWarper(0.5)]),
    ({"temperature": 2.0, "top_p": 0.8}, [hf.TemperatureLogitsWarper(2.0), hf.TopPLogitsWarper(0.8)]),
    ({"top_p": 0.5}, [hf.TopPLogitsWarper(0.5)]),
    ({"top_k": 3}, [hf.TopKLogitsWarper(3)]),
    ({"top_k": 3, "top_p": 0.75}, [hf.TopKLogitsWarper(3), hf.TopPLogitsWarper(0.75)]),
    ({"temperature": 2.0, "min_p": 0.4}, [hf.TemperatureLogitsWarper(2.0), hf.MinPLogitsWarper(0.4)]),
    ({"repetition_penalty": 2.5}, [hf.RepetitionPenaltyLogitsProcessor(2.5)]),
    ({"frequency_penalty": 0.7, "presence_penalty": -0.4}, [openai_penalties]),
    ({"min_tokens": 4, "stop_tokens": (1, 6)}, [hf.MinNewTokensLengthLogitsProcessor(2, 4, [1, 6])]),
    ({"min_tokens": 3, "stop_tokens": (1, 6)}, [hf.MinNewTokensLengthLogitsProcessor(2, 3, [1, 6])]),
    (
        {"logit_bias": ((2, 4.0), (5, -100.0)), "repetition_penalty": 1.5},
        [hf.SequenceBiasLogitsProcessor({(2,): 4.0, (5,): -100.0}), hf.RepetitionPenaltyLogitsProcessor(1.5)],
    ),
    (
        {"allowed": lambda rows: [np.array([0b01000101], np.uint8)] * rows},
        [hf.SuppressTokensLogitsProcessor([1, 3, 4, 5, 7])],
    ),
]


@pytest.mark.parametrize(("sampling", "processors"), CASES)
def test_tokens_follow_the_distribution_that_transformers_gives(sampling, processors):
    expected = hf.LogitsProcessorList(processors)(torch.tensor([HISTORY]), LOGITS[None].clone()).softmax(-1)[0]
    tokens = torch.tensor(draw_many(10_000, **sampling))
    seen = tokens.bincount(minlength=len(LOGITS)) / len(tokens)
    assert not seen[expected == 0].any()
    assert seen.tolist() == pytest.approx(expected.tolist(), abs=0.012)


def test_a_row_is_the_same_in_any_company():
    draws = [draw(seed, **sampling) for seed in range(5) for sampling, _ in [*CASES, ({"temperature": 0.0}, [])]]
    assert sample(draws) == [sample([each])[0] for each in draws]


@pytest.mark.parametrize("sampling", [{"temperature": 0.0}, {"temperature": 1e-300}, {"top_p": 0.0}, {"min_p": 1.0}])
def test_extreme_settings_are_greedy(sampling):
    assert set(draw_many(50, **sampling)) == {1}


def test_a_huge_temperature_reaches_every_possible_token():
    assert set(draw_many(500, temperature=1e300)) == {0, 1, 2, 3, 5, 6, 7}


def test_seed_choice_and_position_each_change_the_draws():
    later = [draw(seed)._replace(tokens=HISTORY * 20) for seed in range(30)]
    assert draw_many(30, choice=1) != draw_many(30) == draw_many(30) != [each.token for each in sample(later)]


def test_logprobs_are_the_models_own():
    [result] = sample([draw(temperature=0.3, logit_bias=((6, 50.0),), top_logprobs=2)])
    logprobs = LOGITS.log_softmax(-1).tolist()
    assert result == Sample(6, logprobs[6], ((1, logprobs[1]), (3, logprobs[3])))


@pytest.mark.parametrize("sampling", [sampling for sampling, _ in CASES] + [{"min_tokens": 40, "stop_tokens": (1,)}])
def test_a_slot_that_samples_on_gives_what_a_new_one_would(sampling):
    """So the penalties that stay on the device, and the runs of random numbers, keep up with the reply."""
    sampler = Sampler(3, len(LOGITS), torch.device("cpu"), cpu_kernels)
    earlier = draw(repetition_penalty=9.0, presence_penalty=2.0, logit_bias=((0, 5.0),))._replace(slot=2)
    sample_next(sampler, [earlier], [len(HISTORY)], [2])
    setups, tokens = [draw(**sampling)._replace(slot=2)], HISTORY[:]
    for _ in range(70):
        [fresh] = sample([draw(**sampling)._replace(tokens=tokens)])
        assert sample_next(sampler, setups, [len(tokens)], [2]).row(0, 0) == fresh
        tokens.append(fresh.token)
        setups = []


def verify_next(sampler, setups, replies, drafts_by_slot):
    """One step for slots with these tokens so far. Returns the samples that each slot keeps."""
    slots = [slot for slot, drafts in drafts_by_slot.items() for _ in range(1 + len(drafts))]
    positions = [len(replies[slot]) + row for slot, drafts in drafts_by_slot.items() for row in range(1 + len(drafts))]
    tokens = [token for drafts in drafts_by_slot.values() for token in [1, *drafts]]
    rows = SampledRows(np.array(slots), np.array(positions, np.int32), None, np.array(tokens, np.int32))
    _, table, is_kept = sampler.verify(LOGITS.repeat(len(slots), 1), sampler.prepare(setups, rows, torch.from_numpy))
    return [(slots[row], read_table(table).row(row, 0)) for row in is_kept.nonzero()[:, 0].tolist()]


def test_drafts_are_kept_as_far_as_they_are_right_and_change_no_sample():
    """All settings at once, with right, wrong and missing drafts, and with plain steps in between."""
    more = [{"temperature": 0.0, "frequency_penalty": 0.1, "repetition_penalty": 1.1}, {"temperature": 0.0}]
    settings = [*(sampling for sampling, _ in CASES), *more, {"min_tokens": 40, "stop_tokens": (1,)}]
    setups = [draw(slot, **sampling)._replace(slot=slot) for slot, sampling in enumerate(settings)]
    slots = range(len(setups))
    plain, speculating = (Sampler(len(setups), len(LOGITS), torch.device("cpu"), cpu_kernels) for _ in range(2))
    steps = [sample_next(plain, [] if n else setups, [len(HISTORY) + n] * len(slots), slots) for n in range(250)]
    expected = [[step.row(slot, 0) for step in steps] for slot in slots]

    random = Random(0)
    replies = [HISTORY[:] for _ in slots]
    for step in range(45):
        ahead = [expected[slot][len(replies[slot]) - len(HISTORY) :] for slot in slots]
        if step % 5 == 4:
            samples = sample_next(speculating, [], list(map(len, replies)), slots)
            kept = [(slot, samples.row(slot, 0)) for slot in slots]
            assert kept == [(slot, ahead[slot][0]) for slot in slots]
        else:
            drafts, wanted = {}, []
            for slot in random.sample(slots, len(slots)):
                right = [each.token for each in ahead[slot][: random.randrange(7)]]
                drafts[slot] = [token if random.random() < 0.8 else random.randint(NO_DRAFT, 7) for token in right]
                accepted = sum(takewhile(bool, map(eq, right, drafts[slot])))
                wanted += [(slot, each) for each in ahead[slot][: 1 + accepted]]
            kept = verify_next(speculating, [] if step else setups, replies, drafts)
            assert kept == wanted
        for slot, each in kept:
            replies[slot].append(each.token)
    assert min(map(len, replies)) > 80
