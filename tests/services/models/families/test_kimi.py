"""Kimi K2.5 and K2 against Hugging Face. Their configs name classes of their own, whose code is not there to run."""

import pytest

from support.checkpoints import kimi_k25, random_prompt, save_checkpoint, stored_tensors
from support.family_cases import SCENARIOS, check_twins, family_cases
from support.pair import Pair
from support.reference import assert_right
from transom.services.models.config import read_spec

# Beyond its names, K2 is the model inside K2.5.
ONLY_FOR_K25 = [("kimi-k2", scenario) for scenario in SCENARIOS if scenario not in ("reuse", "context-ranks")]
CASES = family_cases(["kimi", "kimi-k2"], quick=[("kimi", "reuse")], without=ONLY_FOR_K25)


@pytest.mark.parametrize(("name", "scenario"), CASES)
def test_a_scenario(tiny, name, scenario):
    SCENARIOS[scenario](tiny(name))


def test_k2_is_read_although_transformers_does_not_know_its_type(tiny):
    prompt = random_prompt(30)
    assert_right(tiny("kimi-k2"), prompt, Pair(tiny("kimi-k2"), backend="torch").answer(prompt))


def test_k25_is_also_read_as_transformers_saves_it(tiny, tmp_path):
    saved = save_checkpoint(kimi_k25(), tmp_path)
    assert "language_model.model.blocks.0.input_layernorm.weight" in stored_tensors(saved)
    assert "language_model.model.layers.0.input_layernorm.weight" in stored_tensors(tiny("kimi"))
    check_twins(saved, tiny("kimi"), "torch")


def test_k25_takes_no_images(tiny):
    assert read_spec(tiny("kimi")).vision is None
