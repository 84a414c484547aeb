"""Two real engines change roles, with their weights, their caches and the work that they have."""

from functools import partial

import pytest
from torch.utils.flop_counter import FlopCounterMode

from support.adapters import write_adapter
from support.checkpoints import random_prompt
from support.drafts import REPETITIVE, speculating
from support.pair import Pair
from transom.kvcache import Tier
from transom.proto.capabilities import Capability
from transom.proto.generate import Token
from transom.proto.migration import MoveOffer
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup.fixed_role import makes_only_kv, why_role_is_fixed
from transom.services.models.config import read_spec
from transom.services.models.loading.weights import Weights

PROMPT = random_prompt(41)
SAMPLED = {"max_tokens": 12, "temperature": 1.0, "seed": 3}
wide = pytest.mark.wide


def changeable(model, **options):
    return Pair(model, fixed_role=False, max_num_tokens=16, **options)


def ask(pair, prompt=PROMPT, **fields):
    """The answer, and how many tokens both workers prefilled for it."""

    def prefilled():
        return sum(side.engine.stats.prefilled_tokens for side in (pair.context, pair.generation))

    before = prefilled()
    return pair.answer(prompt, **SAMPLED | fields), prefilled() - before


def causes(client):
    return [output.cause for output in client.outputs if isinstance(output, MoveOffer)]


def tokens(client):
    return [(output.id, output.logprob) for output in client.outputs if isinstance(output, Token)]


@pytest.mark.parametrize(
    "name",
    ["gemma3", *(pytest.param(name, marks=wide) for name in ("qwen3.5", "deepseek-v3", "deepseek-v4", "gpt-oss"))],
)
def test_changed_workers_give_the_same_answer_from_their_caches_and_read_no_weights(tiny, monkeypatch, name):
    pair = changeable(tiny(name), backend="cpu")
    for method in ("__init__", "peek"):
        monkeypatch.delattr(Weights, method)
    answer, cold = ask(pair)
    for change in range(1, 4):
        pair.swap_roles()
        assert ask(pair) == (answer, 1)
        sent_before = sum(pair.context.engine.stats.transfers.blocks)
        assert ask(pair, salt=bytes([change])) == (answer, cold)
        assert sum(pair.context.engine.stats.transfers.blocks) > sent_before and not pair.failures
        pair.assert_clean()
    info = pair.generation.engine.describe()
    assert (info.address, info.role, info.status.role_changes) == (b"context", "generation", 3)


def test_the_last_reply_is_sent_from_the_cache_of_the_worker_that_wrote_it(tiny, tmp_path):
    pair = changeable(tiny("llama"))
    adapter = pair.add_adapter(write_adapter(tiny("llama"), tmp_path))
    answer, _ = ask(pair, adapter=adapter)
    pair.swap_roles()
    next_turn = PROMPT + answer.tokens + random_prompt(9, seed=1)
    # The reply's last token was never run.
    assert ask(pair, next_turn, adapter=adapter)[1] == 1 + 9
    assert ask(pair, next_turn)[1] == len(next_turn)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("gemma3", "ngram"),
        *(pytest.param(*case, marks=wide) for case in (("gemma3", "eagle3"), ("qwen3-next", "mtp"))),
        pytest.param("gemma3", "draft_model", marks=wide),
    ],
)
def test_a_context_worker_that_changes_role_speculates(tiny, drafter_case, name, method):
    if method == "ngram":
        pair, fields = changeable(tiny(name), backend="cpu", **speculating()), {"sampling": REPETITIVE}
    else:
        pair, fields = drafter_case(name, method).pair(backend="cpu", fixed_role=False), {}
    answer = pair.answer(PROMPT, max_tokens=60, **fields)
    pair.swap_roles()
    assert pair.answer(PROMPT, max_tokens=60, salt=b"cold", **fields) == answer
    assert pair.generation.engine.stats.accepted_drafts and not pair.failures
    pair.assert_clean()


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("llama", None),
        *(pytest.param(name, None, marks=wide) for name in ("gpt-oss", "nemotron-h")),
        *(pytest.param(name, "eagle3", marks=wide) for name in ("gemma3", "gemma4")),
        pytest.param("qwen3-next", "mtp", marks=wide),
    ],
)
def test_a_prefill_takes_no_more_arithmetic_on_a_worker_that_could_decode(tiny, drafter_case, name, method):
    make_pair = drafter_case(name, method).pair if method else partial(Pair, tiny(name))

    def operations(is_fixed):
        pair = make_pair(backend="torch", fixed_role=is_fixed)
        with FlopCounterMode(display=False) as counter:
            pair.warm("context", PROMPT)
        return counter.get_total_flops()

    # One matrix gives the inputs of all of Gemma 4's layers, also of those that a prefill skips.
    most_excess = 0.005 if name == "gemma4" else 0
    assert 1 <= operations(is_fixed=False) / operations(is_fixed=True) <= 1 + most_excess


def test_work_that_spans_a_change_or_comes_late_is_finished_and_streams_are_offered(tiny):
    pair = changeable(tiny("gemma3"), backend="cpu")
    former_generation, former_context = pair.generation.roles, pair.context.roles

    def submit(salt, **fields):
        return pair.submit(PROMPT, **SAMPLED | {"salt": salt, "max_tokens": 30} | fields)

    undisturbed = submit(b"undisturbed", can_move=True)
    pair.run()
    decoding, unable_to_move = submit(b"a", can_move=True), submit(b"b")
    pair.run(until=lambda: decoding.outputs and unable_to_move.outputs)
    prefilling = submit(b"c", can_move=True)
    pair.run(until=lambda: pair.context.engine.scheduler.running)
    # The pair goes on addressing them as before, as a router does that has yet to poll.
    former_generation.change("context")
    former_context.change("generation")
    late = submit(b"d", can_move=True)
    pair.run()
    former_generation.change("generation")
    after_the_return = submit(b"e", can_move=True)
    pair.run()

    moving, staying = [decoding, prefilling, late], [undisturbed, unable_to_move, after_the_return]
    assert [causes(client) for client in moving + staying] == [["role"]] * 3 + [[]] * 3
    assert all(tokens(client) == tokens(undisturbed) for client in moving + staying) and not pair.failures
    pair.assert_clean()

    former_generation.drain()
    former_generation.change("context")
    former_generation.change("generation")
    while_draining = submit(b"f", can_move=True)
    pair.run()
    assert causes(while_draining) == ["drain"]


@wide
def test_the_disk_cache_outlives_a_change_and_then_a_restart(tiny, tmp_path):
    prompts = [random_prompt(42, seed) for seed in range(8)]

    def start():
        return changeable(tiny("gemma2"), kv_cache_size=46_080, disk_cache_size="1MiB", disk_cache_path=tmp_path)

    def reads_from_disk(pair, prompts):
        cache = pair.generation.engine.cache
        before = cache.reused_blocks[Tier.DISK]
        return (
            all(ask(pair, prompt, max_tokens=2)[1] == 1 for prompt in prompts)
            and cache.reused_blocks[Tier.DISK] > before
        )

    pair = start()
    for prompt in prompts[:4]:
        ask(pair, prompt, max_tokens=2)
    pair.swap_roles()
    assert reads_from_disk(pair, prompts[:2])
    for prompt in prompts[4:]:
        ask(pair, prompt, max_tokens=2)
    for side in (pair.context, pair.generation):
        side.runner.block_copier.disk._lock.close()
    assert reads_from_disk(start(), prompts[:6])
    assert sorted(folder.name for folder in tmp_path.glob("*/*")) == ["context-0", "generation-0"]


def test_a_fixed_worker_has_one_role_and_says_why(tiny):
    pair = Pair(tiny("llama"), fixed_role=True)
    for side, other in ((pair.context, "generation"), (pair.generation, "context")):
        assert side.roles.change_fault(other) == f"it cannot become a {other} worker: it has --fixed-role"
        side.roles.change(side.roles.current)
        assert not side.engine.info.can(Capability.ROLE_CHANGE) and not side.roles.changes
    assert pair.context.roles.generator is None and pair.generation.roles.sender is None


@pytest.mark.parametrize(
    ("name", "role", "options", "cause"),
    [
        ("gemma3", "generation", {"context_parallel_size": 2}, "--context-parallel-size"),
        ("qwen3.5", "context", {"pipeline_parallel_size": 2, **speculating("ngram")}, "recurrent layers"),
        ("qwen3.5", "context", {"pipeline_parallel_size": 2}, None),
        ("gemma3", "context", {"pipeline_parallel_size": 2, **speculating("ngram")}, None),
    ],
)
def test_a_layout_that_the_other_role_refuses_fixes_the_role(tiny, name, role, options, cause):
    why = why_role_is_fixed(read_spec(tiny(name)), WorkerOptions(**options), role)
    assert cause in why if cause else not why
    assert makes_only_kv(role, why) == (cause == "recurrent layers")
