import weakref

import pytest
import torch
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator

from support.checkpoints import random_prompt
from support.drafts import REPETITIVE, draft_counts, speculating
from support.pair import Pair, Side
from transom.services.engine.execution.drafting.prompt_lookup import PromptLookup
from transom.services.engine.startup import sizing
from transom.services.engine.step import NO_DRAFT

PROMPTS = [[5], [5, 6, 7, 5, 6, 9, 9, 9, 5, 6, 7, 7], [*random_prompt(30), 6, 5, 7, *random_prompt(9)]]


def proposals(pair, prompts, **fields):
    """Each sequence as it was after each step, with the drafts that the worker then made for it."""
    side, noted = pair.generation, []
    apply = side.engine.apply

    def noting(step, result, now):
        apply(step, result, now)
        if result.verdicts is not None:
            sequences = side.engine.scheduler.decoding.sequences[step.drafting.slots]
            for sequence, drafts in zip(sequences, result.verdicts.drafts.tolist(), strict=True):
                if sequence is not None:
                    noted.append((sequence.tokens.tolist(), [draft for draft in drafts if draft != NO_DRAFT]))

    side.engine.apply = noting
    for seed, prompt in enumerate(prompts):
        pair.submit(prompt, seed=seed, **fields)
    pair.run()
    return noted


def assert_as_in_transformers(noted, shortest, longest):
    reference = PromptLookupCandidateGenerator(None, 6, max_matching_ngram_size=longest, max_length=1000)
    for tokens, drafts in noted:
        ending = tokens[-shortest:]
        # transformers has no least length.
        is_matched = any(tokens[start : start + shortest] == ending for start in range(len(tokens) - shortest))
        expected, _ = reference.get_candidates(torch.tensor([tokens]))
        assert drafts == (expected[0, len(tokens) :].tolist() if is_matched else [])
    assert {0, 6} <= {len(drafts) for _, drafts in noted}


@pytest.mark.parametrize(("shortest", "longest"), [(1, 1), (1, 5), (3, 4)])
def test_drafts_are_those_of_transformers(tiny, shortest, longest):
    options = speculating(drafts=6, prompt_lookup_min=shortest, prompt_lookup_max=longest)
    pair = Pair(tiny("gemma3"), max_num_tokens=16, **options)
    noted = proposals(pair, PROMPTS, max_tokens=40, sampling=REPETITIVE, temperature=1)
    assert_as_in_transformers(noted, shortest, longest)


@pytest.mark.parametrize("overlaps", [True, False])
def test_it_rests_on_text_that_does_not_repeat_and_misses_no_token_meanwhile(tiny, overlaps):
    fields = {"max_tokens": 150, "temperature": 3}
    options = speculating(drafts=6, prompt_lookup_min=1)
    pair = Pair(tiny("gemma3"), no_async_scheduling=not overlaps, **options)
    noted = proposals(pair, PROMPTS[:2], **fields)
    assert_as_in_transformers(noted, 1, 4)
    steps = pair.generation.steps
    assert sum(step.drafting is None for step in steps) > len(steps) / 3

    last_seen, _ = noted[-1]
    seed = int(last_seen[: len(PROMPTS[1])] == PROMPTS[1])
    plain = PROMPTS[seed] + Pair(tiny("gemma3")).answer(PROMPTS[seed], seed=seed, **fields).tokens
    assert len(last_seen) > 100
    assert last_seen == plain[: len(last_seen)]


def test_acceptance_is_the_same_after_a_remote_prefill_as_after_a_local_one(tiny):
    counts = []
    for remote in (False, True):
        pair = Pair(tiny("gemma3"), **speculating())
        pair.answer(PROMPTS[1], max_tokens=60, remote=remote, sampling=REPETITIVE, temperature=2)
        assert any(pair.blocks_moved) == remote
        counts.append(draft_counts(pair.generation))
    assert counts[0] == counts[1]
    assert all(counts[0])


def test_a_worker_keeps_one_table_of_tokens_and_only_as_long_as_its_cache_allows(tiny, monkeypatch):
    start, alive, lengths = PromptLookup.__init__, weakref.WeakSet(), []

    def noting(lookup, config, capacity, max_model_len, device):
        assert not alive
        alive.add(lookup)
        lengths.append(max_model_len)
        start(lookup, config, capacity, max_model_len, device)

    layout = Pair(tiny("gemma3")).generation.engine.layout
    monkeypatch.setattr(PromptLookup, "__init__", noting)
    # The warm-up of a GPU comes before the size of its cache is known.
    capacity_for = sizing.capacity_for
    sizes = iter([1 << 30, layout.peak_pages(40) * layout.page_bytes])
    monkeypatch.setattr(sizing, "capacity_for", lambda *given: capacity_for(*given[:3], next(sizes), given[4]))
    side = Side(None, "generation", tiny("gemma3"), **speculating())
    assert lengths[0] > lengths[1] == side.engine.info.max_model_len
