"""One engine can be composed with both roles."""

import copy

import pytest

from support.checkpoints import random_prompt
from support.pair import TIMEOUT, Pair
from support.reference import assert_right
from transom.proto.transfer import Commit


@pytest.fixture
def both_ways(tiny):
    """Two workers that each send and generate, seen as a pair in either direction."""
    forth = Pair(tiny("gemma2"), max_num_tokens=8, fixed_role=False)
    back = copy.copy(forth)
    back.context, back.generation = forth.generation, forth.context
    return forth, back


def submit_to_each(pairs, seed=0):
    return [pair.submit(random_prompt(30 + index, seed), max_tokens=40) for index, pair in enumerate(pairs)]


def test_capabilities_come_from_the_roles(tiny, both_ways):
    plain = Pair(tiny("gemma2"), fixed_role=True)
    transfers = {"narrow-transfer", "packed-transfer", "paged-transfer", "sharded-transfer"}
    common = {"adapters", "cache-reset", "peer-reads", "retention", *transfers}
    context, generation = {"prefill"}, {"channel", "generate", "migration"}
    for side, own in (
        (plain.context, context),
        (plain.generation, generation),
        (both_ways[0].context, {*context, *generation, "role-change"}),
    ):
        assert side.engine.describe().capabilities == tuple(sorted(common | own))


def test_two_workers_prefill_for_each_other_while_they_decode(tiny, both_ways):
    forth, back = both_ways
    clients = submit_to_each(both_ways)
    forth.run(until=lambda: all(client.outputs for client in clients))
    clients += submit_to_each(both_ways, seed=1)
    forth.run()
    for client in clients:
        assert_right(tiny("gemma2"), client.prompt, client.answer)
    for side in (forth.context, forth.generation):
        assert sum(isinstance(message, Commit) for message in side.sent) == 2
        assert any({span.sequence.sampling is None for span in spans} == {True, False} for spans in side.spans)
    assert forth.failures == back.failures == 0
    forth.assert_clean()


def test_a_lost_peer_ends_the_transfers_of_both_roles(tiny, both_ways):
    forth, _ = both_ways
    clients = submit_to_each(both_ways)
    forth.run(until=lambda: forth.generation.engine.open_transfers == 2)
    forth.context.frozen = True
    forth.wait(1.2 * TIMEOUT)
    assert forth.generation.engine.open_transfers == 0
    forth.context.frozen = False
    forth.wait(2 * TIMEOUT)
    for client in clients:
        assert_right(tiny("gemma2"), client.prompt, client.answer)
    forth.assert_clean()
