"""What a recurrent layer's state asks of a whole worker, for both rules."""

import re
from dataclasses import fields, replace

import pytest

from support.checkpoints import random_prompt, save_checkpoint
from support.family_cases import check_same_bits
from support.hybrid_checkpoints import RECURRENT, nemotron_h, qwen3_5
from support.packers import BlockFp8, quantized_copies
from support.pair import Pair
from support.reference import TOLERANCE, assert_right, reference_logprobs
from transom.kvcache import Tier
from transom.services.models.config import read_spec
from transom.services.models.layers.stacks import LayerStack

both_rules = pytest.mark.parametrize("name", ["qwen3.5", pytest.param("nemotron-h", marks=pytest.mark.wide)])


@pytest.mark.parametrize(
    "config", [lambda: qwen3_5(layer_types=[RECURRENT] * 4), lambda: nemotron_h("M-M")], ids=["delta", "mamba2"]
)
def test_the_tiny_models_remember_by_their_state_alone(tmp_path, config):
    """Otherwise attention would hide a lost state from the other tests. Tails reach back 12 tokens at most."""
    model = save_checkpoint(config(), tmp_path)
    prompt = random_prompt(31)
    first, second = (reference_logprobs(model, [start, *prompt], [0]) for start in (1, 2))
    assert (first - second).abs().max() > 50 * TOLERANCE
    assert_right(model, prompt, Pair(model, backend="torch").answer(prompt))


@both_rules
@pytest.mark.parametrize("chunk", [1, 2])
def test_chunks_may_be_shorter_than_the_tail(tiny, name, backend, chunk):
    pair = Pair(tiny(name), backend=backend, max_num_tokens=chunk, max_batch_size=1)
    prompt = random_prompt(14)
    # The later ones start from snapshots, which a short chunk must not have written to.
    for each in (prompt, [*prompt, 7], prompt):
        assert_right(tiny(name), each, pair.answer(each, max_tokens=2))


@both_rules
@pytest.mark.parametrize("remote", [True, False])
def test_a_repeat_and_a_next_turn_compute_at_most_one_block_again(tiny, name, remote):
    pair = Pair(tiny(name), backend="cpu", tokens_per_block=8, kv_cache_size="4MiB")

    def computed(prompt):
        for side in (pair.context, pair.generation):
            side.spans.clear()
        assert_right(tiny(name), prompt, pair.answer(prompt, max_tokens=1, remote=remote))
        steps = pair.context.spans + pair.generation.spans
        return sum(span.end - span.start for spans in steps for span in spans)

    prompt = random_prompt(77)
    assert computed(prompt) == 77
    assert computed(prompt) <= 8
    reply = pair.answer(prompt, max_tokens=21, remote=remote).tokens
    # The context worker has never seen the reply, so for it those tokens are new too.
    assert computed(prompt + reply + random_prompt(30)) <= 30 + 8 + (len(reply) if remote else 0)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h"])
def test_states_come_back_from_the_host_and_the_disk_with_the_same_bits(tiny, tmp_path, name):
    layout = Pair(tiny(name), backend="cpu").generation.engine.layout
    room = 3 * layout.peak_pages(44) * layout.page_bytes
    sizes = {"kv_cache_size": room, "host_cache_size": 2 * room, "disk_cache_size": "16MiB"}
    pair = Pair(tiny(name), backend="cpu", disk_cache_path=tmp_path, **sizes)
    prompts = [random_prompt(42, seed) for seed in range(8)]
    cold = [pair.answer(prompt, max_tokens=2) for prompt in prompts]
    for prompt, answer in zip(prompts[::-1], cold[::-1], strict=True):
        client = pair.submit(prompt, max_tokens=2)
        pair.run()
        assert (client.answer, client.outputs[0].reused_tokens) == (answer, 41)
        assert_right(tiny(name), prompt, answer)
    reused = pair.generation.engine.cache.reused_blocks
    assert reused[Tier.HOST] and reused[Tier.DISK]
    pair.assert_clean()


@pytest.mark.wide
@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h"])
def test_a_tail_of_16_bits_changes_no_bit_between_chunkings(tiny, name):
    check_same_bits(tiny(name), dtype="bfloat16")


def test_decode_steps_are_replayed_even_with_wide_gates_beside_packed_rows(tiny, tmp_path, monkeypatch):
    quantized, twin = quantized_copies(tiny("qwen3.5"), tmp_path, BlockFp8((32, 32)), wide=("in_proj_a", "in_proj_b"))
    prompt = random_prompt(9)
    pair = Pair(quantized, backend="cpu")
    launches = []
    run = LayerStack.__call__
    monkeypatch.setattr(LayerStack, "__call__", lambda *arguments: launches.append(1) or run(*arguments))
    answer = pair.answer(prompt, max_tokens=30)
    assert_right(twin, prompt, answer)
    assert len(answer.tokens) == 30
    assert len(launches) < 10


@pytest.mark.parametrize(("name", "heads"), [("qwen3.5", "2 recurrent key heads"), ("nemotron-h", "2 Mamba groups")])
def test_ranks_that_would_split_a_key_head_are_refused(tiny, name, heads):
    fault = read_spec(tiny(name)).tensor_fault(4)
    assert re.search(f"--tensor-parallel-size 4 does not divide .*{heads}.* would: 1, 2$", fault)


def test_the_identity_has_every_field(tiny):
    spec = read_spec(tiny("qwen3.5")).decoder.layers[0].mixer
    for field in fields(spec):
        value = getattr(spec, field.name)
        other = "mamba2" if isinstance(value, str) else value + 1
        assert replace(spec, **{field.name: other}).identity != spec.identity
