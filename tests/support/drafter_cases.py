"""Targets with their drafters, for tests of whole workers. The `drafter_case` fixture makes each once."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from support import drafter_checkpoints as drafters
from support.checkpoints import VOCAB
from support.drafts import speculating
from support.head_rig import HeadRig
from support.pair import Pair
from support.reference import TOLERANCE, reference_logprobs


class Case(NamedTuple):
    target: Path
    method: str
    drafter: Path | None

    def options(self, drafts=3):
        return speculating(self.method, drafts, **{"model": str(self.drafter)} if self.drafter else {})

    def pair(self, **options):
        return Pair(self.target, **self.options() | options)


def case_maker(tiny, new_folder):
    """A drafter is mostly right if it `is_good`, and otherwise hardly ever."""
    target_of = cache(lambda name: drafters.predictable(tiny(name), new_folder()))

    @cache
    def make(name, method, is_good=True):
        target = target_of(name)
        if method == "mtp":
            with_mtp = drafters.with_good_mtp if is_good else drafters.with_random_mtp
            return Case(with_mtp(target, new_folder()), method, None)
        if method == "eagle3":
            return Case(target, method, drafters.good_eagle3(target, new_folder(), is_always_wrong=not is_good))
        if not is_good:
            return Case(target, method, tiny("qwen3"))
        # Its vocabulary is padded with tokens that would win every time.
        return Case(target, method, drafters.good_draft_model(target, new_folder(), VOCAB + 20))

    return make


@cache
def head_rig(case):
    return HeadRig(case.target, case.drafter, "cpu")


def assert_drafts_are_the_references(case, proposals, prompt, answer):
    """The reference has no cache. It is transformers, or a head on its own, whose tests compare it with its makers'."""
    made = proposals.take(prompt + answer.tokens)
    assert made
    for text, drafts in made:
        if case.method == "draft_model":
            logprobs = reference_logprobs(case.drafter, text, drafts)[:, :VOCAB]
            assert (logprobs.amax(1) - logprobs[range(len(drafts)), drafts]).max() < TOLERANCE
        else:
            rig = head_rig(case)
            assert drafts == rig.draft(rig.prefill(text), len(text) - 1, len(drafts))[0], f"after {len(text)} tokens"
