"""Workers with a draft model or a head: answers keep their bits, and the drafts are those of a reference."""

from functools import cache

import pytest

from support.checkpoints import random_prompt
from support.drafter_cases import assert_drafts_are_the_references
from support.drafts import answers_together, draft_counts
from support.family_cases import conversation
from support.forked_ranks import on_replicas
from support.pair import Pair
from support.proposals import Proposals
from transom.proto.tokens import token_buffer

wide = pytest.mark.wide
PROMPTS = [random_prompt(length, seed=length) for length in (1, 17, 40, 65)]
REPLY = 16
QUICK = [("gemma3", "draft_model"), ("deepseek-v3", "mtp")]
OTHERS = [("gemma3", "eagle3"), ("qwen3-next", "mtp"), ("qwen3-next", "draft_model"), ("qwen3-next", "eagle3")]
OTHERS += [("deepseek-v3", "draft_model"), ("deepseek-v3", "eagle3"), ("deepseek-v3.2", "mtp")]


def cases(quick=(), others=OTHERS):
    slow = [each for each in QUICK if each not in quick] + others
    return pytest.mark.parametrize(("name", "method"), [*quick, *(pytest.param(*each, marks=wide) for each in slow)])


def answers(pair):
    return answers_together(pair, PROMPTS, REPLY, temperature=0.3)


@cache
def plain_pair(target):
    return Pair(target)


@cache
def plain_answers(target):
    return answers(plain_pair(target))


@cases(QUICK)
def test_answers_keep_their_bits_and_drafts_are_the_references(drafter_case, name, method):
    good = drafter_case(name, method)
    pair = good.pair(max_num_tokens=27, max_batch_size=4)
    proposals = Proposals(pair.generation.runner)
    assert answers(pair) == plain_answers(good.target)
    accepted, rejected = draft_counts(pair.generation)
    assert accepted >= REPLY // 2 and rejected
    for prompt, answer in zip(PROMPTS, plain_answers(good.target), strict=True):
        assert_drafts_are_the_references(good, proposals, prompt, answer)


@cases()
def test_a_drafter_that_is_wrong_changes_nothing(drafter_case, name, method):
    bad = drafter_case(name, method, is_good=False)
    pair = bad.pair(no_async_scheduling=True)
    assert answers(pair) == plain_answers(bad.target)
    accepted, rejected = draft_counts(pair.generation)
    assert rejected > 10 * accepted and rejected >= len(PROMPTS)


@cases()
def test_preemption_keeps_the_bits_and_the_drafts(drafter_case, name, method):
    good = drafter_case(name, method)
    layout = good.pair().generation.engine.layout
    least = layout.peak_pages(len(PROMPTS[-1]) + REPLY)
    # Whether requests meet in the pool, rather than wait for each other, depends on its exact size.
    for pages in range(least, 2 * least, least // 10):
        pair = good.pair(kv_cache_size=pages * layout.page_bytes)
        proposals = Proposals(pair.generation.runner)
        assert answers(pair) == plain_answers(good.target)
        if pair.generation.engine.scheduler.preemptions:
            break
    assert pair.generation.engine.scheduler.preemptions
    for prompt, answer in zip(PROMPTS[1:], plain_answers(good.target)[1:], strict=True):
        assert_drafts_are_the_references(good, proposals, prompt, answer)


@cases(QUICK)
def test_drafts_are_the_same_after_a_remote_prefill_after_reuse_and_after_a_failover(drafter_case, name, method):
    good = drafter_case(name, method)
    pair = good.pair(max_num_tokens=27, max_batch_size=4)
    proposals = Proposals(pair.generation.runner)
    fields = {"max_tokens": 10, "temperature": 0.2}

    def ask(prompt, **more):
        before = draft_counts(pair.generation)
        answer = pair.answer(prompt, **fields | more)
        accepted = draft_counts(pair.generation)[0] - before[0]
        return answer, proposals.take(prompt + answer.tokens), accepted

    def ask_in_both_ways(prompt):
        """Nothing is reused under a new salt."""
        remote, local = ask(prompt), ask(prompt, remote=False, salt=bytes(prompt[-9:]) + bytes(len(proposed)))
        assert remote[0] == local[0] == plain_pair(good.target).answer(prompt, **fields)
        proposed.append((remote[1:], local[1:]))
        return remote[0]

    proposed = []
    turns = conversation(ask_in_both_ways)
    assert sum(pair.generation.engine.cache.reused_blocks.values()) and all(pair.blocks_moved) and not pair.failures
    assert sum(accepted for (_, accepted), _ in proposed) >= len(turns)
    for remote, local in proposed:
        assert remote == local

    prompt, whole = turns["cold"]
    taken_over = pair.answer(prompt, generated=token_buffer(whole.tokens[:3]).tobytes(), salt=b"elsewhere", **fields)
    assert (taken_over.tokens, taken_over.logprobs) == (whole.tokens[3:], whole.logprobs[3:])
    assert_drafts_are_the_references(good, proposals, prompt, whole)
    pair.assert_clean()


@pytest.mark.parametrize(
    ("name", "method", "backend"),
    [
        ("gemma3", "eagle3", "torch"),
        *(pytest.param(*each, "torch", marks=wide) for each in QUICK),
        pytest.param("gemma3", "draft_model", "triton", marks=wide),
    ],
)
def test_drafts_are_made_in_graphs(drafter_case, name, method, backend):
    good = drafter_case(name, method)
    pair = good.pair(generation={"backend": backend, "max_batch_size": 3} | good.options(drafts=2))
    if backend == "torch":
        pair.generation.runner.record_graphs(pair.generation.engine.layout, 9, lambda run: run)
    proposals = Proposals(pair.generation.runner)
    graphs = proposals.drafter._passes._graphs
    prepare, replayed_rows = graphs.prepare, []

    def noting_replays(step):
        replay = prepare(step)
        replayed_rows.append(step.tokens if replay else None)
        return replay

    graphs.prepare = noting_replays
    prompts = [random_prompt(length) for length in (5, 9, 14)]
    clients = [pair.submit(prompt, max_tokens=6, remote=len(prompt) > 5) for prompt in prompts]
    pair.run()
    for prompt, client in zip(prompts, clients, strict=True):
        assert client.answer.tokens == plain_pair(good.target).answer(prompt, max_tokens=6).tokens
        assert_drafts_are_the_references(good, proposals, prompt, client.answer)
    assert None not in replayed_rows and {3, 5} & set(replayed_rows)  # which are padded


@wide
@pytest.mark.parametrize(
    ("name", "method", "layout"),
    [
        ("gemma3", "draft_model", {"tensor_parallel_size": 2}),
        ("gemma3", "draft_model", {"context_parallel_size": 2}),
        ("gemma3", "draft_model", {"pipeline_parallel_size": 2}),
        ("gemma3", "eagle3", {"pipeline_parallel_size": 2}),
        ("deepseek-v3", "mtp", {"pipeline_parallel_size": 2}),
        ("gemma3", "eagle3", {"context_parallel_size": 2}),
        ("qwen3-next", "eagle3", {"tensor_parallel_size": 2}),
        ("deepseek-v3", "mtp", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("deepseek-v3", "mtp", {"data_parallel_size": 2, "enable_expert_parallel": True}),
    ],
)
def test_several_ranks_keep_the_bits_and_the_drafts(drafter_case, name, method, layout):
    good = drafter_case(name, method)

    def plainly(replica):
        return replica.answers(PROMPTS[1 + replica.index :: 2], max_tokens=REPLY)

    def with_drafts(replica):
        proposals = Proposals(replica.loaded.runner)
        answers = plainly(replica)
        proposals.drafter = None  # It cannot leave the fork.
        return answers, proposals, draft_counts(replica)

    plain = on_replicas(good.target, plainly, **layout)
    drafted = on_replicas(good.target, with_drafts, **layout | good.options())
    for index, (answers, proposals, (accepted, _)) in enumerate(drafted):
        assert answers == plain[index] and accepted
        for prompt, answer in zip(PROMPTS[1 + index :: 2], answers, strict=True):
            assert_drafts_are_the_references(good, proposals, prompt, answer)
