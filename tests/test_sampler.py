import pytest
import torch
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from transom.proto.generate import Sampling
from transom.services.engine import sampler
from transom.services.engine.draws import Draw, pack_draws

LOGITS = torch.tensor([0.5, 2.0, -1.0, 1.5, -torch.inf, 1.0, 0.0, -3.0])


def sample(logits, draws):
    return sampler.read_samples(sampler.sample(logits, pack_draws(draws, torch.from_numpy)), draws)


def draw_many(count, **sampling):
    draws = [Draw(Sampling(seed=1, **sampling), position) for position in range(count)]
    return [each.token for each in sample(LOGITS.repeat(count, 1), draws)]


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.5, 1.0), (2.0, 0.8), (1.0, 0.5)])
def test_tokens_follow_the_distribution_that_transformers_gives(temperature, top_p):
    scores = TopPLogitsWarper(top_p)(None, TemperatureLogitsWarper(temperature)(None, LOGITS[None]))
    expected = scores.softmax(-1)[0]
    tokens = torch.tensor(draw_many(20_000, temperature=temperature, top_p=top_p))
    seen = tokens.bincount(minlength=len(LOGITS)) / len(tokens)
    assert not seen[expected == 0].any()
    assert seen.tolist() == pytest.approx(expected.tolist(), abs=0.012)


@pytest.mark.parametrize("sampling", [{"temperature": 0.0}, {"temperature": 1e-300}, {"top_p": 0.0}])
def test_extreme_settings_are_greedy(sampling):
    assert set(draw_many(50, **sampling)) == {1}


def test_a_huge_temperature_reaches_every_possible_token():
    assert set(draw_many(500, temperature=1e300)) == {0, 1, 2, 3, 5, 6, 7}


def test_seed_and_choice_each_change_the_draws():
    assert draw_many(30) == draw_many(30)
    assert draw_many(30) != draw_many(30, choice=1)


def test_logprobs_are_the_models_own():
    [result] = sample(LOGITS[None], [Draw(Sampling(seed=0, temperature=0.3, top_logprobs=2), 0)])
    logprobs = LOGITS.log_softmax(-1).tolist()
    assert result.logprob == logprobs[result.token]
    assert result.top == ((1, logprobs[1]), (3, logprobs[3]))
