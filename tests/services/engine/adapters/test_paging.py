"""More adapters than slots, and adapters that come and go."""

import asyncio
import shutil
from functools import partial
from unittest.mock import Mock

import pytest

from support.adapters import assert_all_right, assert_right_with, mixed_answers, write_adapter
from support.checkpoints import random_prompt
from support.pair import DEFAULTS, Pair, Side
from support.reference import assert_right
from transom import TransomError
from transom.proto.transfer import Refuse
from transom.services.engine.options import WorkerOptions
from transom.services.engine.scheduling.fairness import MOST_PASSES
from transom.services.engine.startup.sizing import adapter_bytes_by_rank
from transom.services.engine.startup.task import Placement
from transom.services.models.adapters import reader
from transom.services.models.config import read_spec


@pytest.fixture
def model(tiny):
    return tiny("gemma3")


@pytest.fixture
def three(model, adapter_for):
    return [adapter_for(model, seed) for seed in range(3)]


@pytest.mark.parametrize(("context", "generation"), [(1, 2), (2, 1)])
def test_more_adapters_than_slots_take_turns_on_both_sides(model, three, context, generation):
    pair = Pair(model, context={"max_loras": context}, generation={"max_loras": generation})
    adapters = [*three, None, *three]
    assert_all_right(model, adapters, mixed_answers(pair, adapters))
    assert not pair.failures
    pair.assert_clean()


def test_a_preempted_sequence_gets_its_adapter_back(model, three):
    layout = Pair(model).generation.engine.layout
    pair = Pair(model, max_loras=2, kv_cache_size=layout.peak_pages(95) * layout.page_bytes)
    assert_all_right(model, three, mixed_answers(pair, three, max_tokens=40))
    assert pair.generation.engine.scheduler.preemptions
    pair.assert_clean()


def test_the_least_recently_used_adapter_gives_up_its_slot(model, three):
    pair = Pair(model, max_loras=2)
    first, second, third = map(pair.add_adapter, three)
    for digest in (first, second, first, third, first):
        pair.answer([1, 2], max_tokens=1, remote=False, adapter=digest)
    slots = pair.generation.engine.adapters
    assert (set(slots.in_slots), slots.page_ins) == ({first, third}, 3)


def test_a_busy_adapter_starves_no_other_and_the_base_waits_for_neither(model, three):
    pair = Pair(model, max_loras=1)
    busy, starved = map(pair.add_adapter, three[:2])
    latest = pair.submit([1, 2], 8, remote=False, adapter=busy)
    waiting = pair.submit([1, 2], 1, remote=False, adapter=starved)
    for passes in range(2 * MOST_PASSES):
        # Each arrives before the one ahead of it has ended, so the slot is never idle by chance.
        pair.run(until=lambda: latest.outputs or waiting.outputs)  # noqa: B023
        if waiting.outputs:
            break
        latest = pair.submit([1, passes], 8, remote=False, adapter=busy)
        base = pair.submit([2, passes], 1, remote=False)
        pair.run(until=lambda: base.outputs)  # noqa: B023
        assert not waiting.outputs
    assert MOST_PASSES // 2 <= passes <= MOST_PASSES
    pair.run()
    assert latest.answer and waiting.answer
    pair.assert_clean()


def test_a_request_gets_its_slot_though_the_place_that_it_takes_makes_that_the_one_to_drain(model, three):
    pair = Pair(model, max_loras=2, max_batch_size=5)
    first, second, starved = map(pair.add_adapter, three)
    choose = partial(pair.submit, [1, 2], 8, remote=False, adapter=first, parent_id=b"many")
    running = [choose(), *(pair.submit([1, 2], 8, remote=False, adapter=second) for _ in range(2))]
    pair.run(until=lambda: all(client.outputs for client in running))
    overdue = pair.submit([1, 2], 1, remote=False, adapter=starved)
    running += [choose(), choose()]
    pair.run(until=lambda: all(client.outputs for client in running))
    overdue.stream.sequence.times_passed = MOST_PASSES
    newcomer = pair.submit([1, 2], 8, remote=False, adapter=first)
    pair.run()
    assert pair.generation.engine.scheduler.preemptions
    assert_all_right(model, [three[0], three[2]], [([1, 2], newcomer.answer), ([1, 2], overdue.answer)])
    pair.assert_clean()


def test_a_replaced_adapter_lives_on_for_its_requests_and_shares_no_kv_with_the_new(model, three, tmp_path):
    pair = Pair(model, max_loras=1)
    folder = shutil.copytree(three[0], tmp_path / "adapter")
    old = pair.add_adapter(folder)
    shutil.copytree(three[1], folder, dirs_exist_ok=True)
    prompt = random_prompt(30)
    running = pair.submit(prompt, 8, adapter=old)
    pair.run(until=lambda: running.outputs)
    for side in (pair.context, pair.generation):
        side.adapter_loader.remove(old)
    pair.generation.engine.scheduler.preempt(running.stream.sequence)
    later = pair.submit(prompt, 8, adapter=pair.add_adapter(folder))
    pair.run()
    assert_right_with(model, three[0], prompt, running.answer)
    assert_right_with(model, three[1], prompt, later.answer)
    assert later.outputs[0].reused_tokens == 0
    assert_right(model, prompt, pair.answer(prompt))
    pair.assert_clean()


def test_a_context_worker_refuses_an_adapter_that_it_lacks(model, three):
    pair = Pair(model)
    digest = pair.add_adapter(three[0])
    pair.context.adapter_loader.remove(digest)
    prompt = random_prompt(30)
    assert_right_with(model, three[0], prompt, pair.answer(prompt, adapter=digest))
    assert pair.context.sent == [Refuse(reason="this worker does not have the request's adapter")]


def test_files_that_have_changed_are_not_loaded_for_their_old_digest(model, three):
    pair = Pair(model)
    loader = pair.generation.adapter_loader
    digest = asyncio.run(loader.add(str(three[0])))
    assert digest in pair.generation.engine.adapters
    loader.remove(digest)
    with pytest.raises(TransomError, match="its files differ from those that were first loaded"):
        asyncio.run(loader.add(str(three[1]), digest))
    assert digest not in pair.generation.engine.adapters


def test_a_read_that_fails_in_any_way_is_a_refusal(model, three, monkeypatch):
    pair = Pair(model)
    monkeypatch.setattr(reader, "read_tensors", Mock(side_effect=MemoryError("no room")))
    with pytest.raises(TransomError, match="cannot be used: MemoryError: no room"):
        asyncio.run(pair.generation.adapter_loader.add(str(three[0])))


def test_a_gpu_needs_a_flag_for_its_slots(model, three, monkeypatch):
    monkeypatch.setattr(Placement, "on_gpu", True)
    side = Side(None, "generation", model, backend="torch", max_num_tokens=8)
    with pytest.raises(TransomError, match="must be started with --enable-lora or --lora-modules"):
        side.adapter_loader.read(str(three[0]))


def test_both_roles_refuse_a_head_that_is_not_the_models(tiny, model, tmp_path):
    adapter = write_adapter(tiny("gemma3", seed=1), tmp_path, target_modules=["lm_head"])
    pair = Pair(model)
    for side in (pair.context, pair.generation):
        with pytest.raises(TransomError, match="it has its own weights for lm_head"):
            side.adapter_loader.read(str(adapter))


@pytest.mark.parametrize("name", ["gemma3", "deepseek-v3"])
def test_slots_take_what_is_planned_and_nothing_until_they_are_needed(tiny, name):
    pair = Pair(tiny(name), backend="torch", max_loras=3, context={"enable_lora": False}, enable_lora=True)
    planned = adapter_bytes_by_rank(read_spec(tiny(name)), WorkerOptions(**DEFAULTS), slots=3)
    assert [pair.generation.runner.adapters.nbytes] == planned
    assert pair.context.runner.adapters.nbytes == 0
