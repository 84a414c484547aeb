"""A drafter's KV between two real engines: it travels, is zeroed or is left behind, and is reused."""

from hashlib import sha256

import pytest
import torch

from support.checkpoints import VOCAB, random_prompt
from support.drafter_checkpoints import good_draft_model, predictable, random_eagle3
from support.drafts import draft_counts, speculating
from support.pair import Pair
from support.reference import assert_right
from transom.proto.tokens import token_buffer
from transom.proto.transfer import Refuse, RequestInfo
from transom.services.kvcache.directory import Tier

PROMPT = random_prompt(30)
PREFILLED = len(PROMPT) - 1


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return predictable(tiny("gemma2"), tmp_path_factory.mktemp("target") / "model")


@pytest.fixture(scope="module")
def drafters(model, tmp_path_factory):
    """A worker's options, by the name of its drafter."""
    folder = tmp_path_factory.mktemp("drafters")
    return {
        "none": {},
        "head": speculating("eagle3", 2, model=str(random_eagle3(model, folder / "head"))),
        "other head": speculating("eagle3", 2, model=str(random_eagle3(model, folder / "other", seed=1))),
        "model": speculating("draft_model", 2, model=str(good_draft_model(model, folder / "model"))),
    }


def draft_kv(pair, prompt, **fields):
    """Serve a prompt. Returns the drafter's rows that its last token finds, and the client."""
    side = pair.generation
    layout = side.engine.layout
    client = pair.submit(prompt, max_tokens=3 * layout.tokens_per_block, **fields)
    pair.run(until=lambda: client.outputs)
    lease = client.stream.sequence.allocated
    rows = []
    for slot in layout.slots:
        if layout.groups[slot.group].spec.is_draft:
            table = lease.tables[slot.group]
            for token in range(layout.groups[slot.group].spec.first_live_token(len(prompt) + 3), len(prompt) - 1):
                position, row = divmod(token, layout.tokens_per_block)
                page = side.engine.cache.arena.pages_of[table.at(position)][slot.column]
                rows.append(side.runner.views[slot.group][page, :, slot.layer, :, row].flatten())
    found = torch.cat(rows)
    pair.run()
    return found, client


def local_draft_kv(pair, prompt):
    """What the generation worker computes by itself, with nothing cached."""
    rows, client = draft_kv(pair, prompt, remote=False, salt=sha256(token_buffer(prompt)).digest())
    assert client.outputs[0].reused_tokens == 0
    return rows


def moved(side):
    labels = [group.label for group in side.engine.layout.groups]
    return dict(zip(labels, side.engine.stats.transfers.blocks, strict=True))


def request_sent(pair):
    return next(message for message in pair.generation.sent if isinstance(message, RequestInfo))


@pytest.mark.parametrize("drafter", ["head", pytest.param("model", marks=pytest.mark.wide)])
def test_the_same_drafters_kv_travels_and_is_what_the_receiver_would_compute(model, drafters, drafter):
    pair = Pair(model, context={"tokens_per_block": 8, "max_num_tokens": 16}, **drafters[drafter])
    rows, client = draft_kv(pair, PROMPT)
    assert moved(pair.context) == moved(pair.generation)
    assert moved(pair.generation)["draft-full"] == 8
    assert torch.equal(rows, local_draft_kv(pair, PROMPT))
    assert_right(model, PROMPT, client.answer)

    # A head's last row depends on the prompt's last token, which the context worker does not run.
    other_end = [*PROMPT[:-1], PROMPT[-1] + 1]
    other_rows, client = draft_kv(pair, other_end)
    assert torch.equal(other_rows, local_draft_kv(pair, other_end))
    assert torch.equal(other_rows, rows) == (drafter == "model")

    # The next turn finds the rows that were written while the reply was drafted.
    next_turn = [*other_end, *client.answer.tokens, *random_prompt(5, seed=1)]
    rows, client = draft_kv(pair, next_turn, remote=False)
    assert client.outputs[0].reused_tokens == len(next_turn) - 6
    assert torch.equal(rows, local_draft_kv(pair, next_turn))
    assert pair.failures == 0
    pair.assert_clean()


@pytest.mark.parametrize("senders", ["none", pytest.param("other head", marks=pytest.mark.wide)])
def test_draft_blocks_that_no_peer_fills_are_zeroed_and_never_pass_for_filled(model, drafters, senders, caplog):
    pair = Pair(model, drafters[senders], drafters["head"])
    rows, client = draft_kv(pair, PROMPT)
    assert not rows.any()  # The pair fills free pages with NaN.
    assert moved(pair.generation) == {"10": 3, "full": 8, "draft-full": 0}
    assert sum(draft_counts(pair.generation)) > 0
    assert_right(model, PROMPT, client.answer)

    draft_kv(pair, PROMPT)
    assert moved(pair.generation)["full"] == 8
    rows, client = draft_kv(pair, PROMPT, remote=False)
    assert client.outputs[0].reused_tokens == 0
    assert rows.any()

    pair.answer(random_prompt(20, seed=1))
    assert caplog.text.count("does not have this worker's drafter") == 1
    assert pair.failures == 0
    pair.assert_clean()


def test_only_the_targets_groups_are_asked_for_and_sent_unless_both_have_the_drafter(model, drafters):
    to_plain, from_plain = Pair(model, context=drafters["head"]), Pair(model, generation=drafters["head"])
    assert to_plain.answer(PROMPT) == from_plain.answer(PROMPT)
    assert moved(to_plain.context) == {"10": 3, "full": 8, "draft-full": 0}
    assert request_sent(to_plain) == request_sent(from_plain)
    assert to_plain.context.engine.stats.transfers.bytes[:2] == from_plain.context.engine.stats.transfers.bytes
    assert to_plain.failures == from_plain.failures == 0


def test_a_request_for_another_drafters_kv_or_with_an_unknown_last_token_is_refused(model, drafters):
    pair = Pair(model, no_block_reuse=True, **drafters["head"])
    for change, reason in [
        ({"drafter": "another"}, "a drafter is asked for that this worker does not have"),
        ({"drafter": ""}, "the windows are not 10 and full"),
        ({"tokens": token_buffer([*PROMPT[:-1], VOCAB]).tobytes()}, f"token id {VOCAB} is outside"),
    ]:
        pair.tamper = lambda item, change=change: (
            item.model_copy(update=change) if isinstance(item, RequestInfo) else item
        )
        assert_right(model, PROMPT, pair.answer(PROMPT))
        assert isinstance(pair.context.sent[-1], Refuse)
        assert reason in pair.context.sent[-1].reason
    assert pair.context.steps == []


@pytest.mark.wide
@pytest.mark.parametrize("senders", ["head", "none"])
def test_draft_kv_is_converted_to_8_bits_on_the_link_or_zeroed_in_them(model, drafters, senders):
    pair = Pair(model, drafters[senders], drafters["head"] | {"kv_cache_dtype": "int8"}, backend="torch")
    rows, _ = draft_kv(pair, PROMPT)
    assert bool(rows.any()) == (senders == "head")
    row_bytes = 24 + 4
    assert pair.generation.engine.stats.transfers.bytes[-1] == (8 * 4 * 2 * 2 * row_bytes if senders == "head" else 0)


@pytest.mark.wide
@pytest.mark.parametrize("tier", [Tier.HOST, Tier.DISK], ids=["host", "disk"])
def test_draft_kv_comes_back_from_a_lower_tier(model, drafters, tier, tmp_path):
    on_disk = {"disk_cache_size": "4MiB", "disk_cache_path": tmp_path}
    pair = Pair(model, generation=on_disk if tier is Tier.DISK else {"host_cache_size": "4MiB"}, **drafters["head"])
    rows, _ = draft_kv(pair, PROMPT)
    cache = pair.generation.engine.cache
    cache.tree.evict_until_free(cache.arena.page_count)
    pair.run()
    rows_again, client = draft_kv(pair, PROMPT, remote=False)
    assert cache.reused_blocks[tier] > 0
    assert client.outputs[0].reused_tokens >= PREFILLED - PREFILLED % 4
    assert torch.equal(rows_again, rows)


@pytest.mark.wide
def test_drafters_of_one_shape_do_not_share_a_folder_on_disk(model, drafters, tmp_path):
    pair = Pair(model, drafters["head"], drafters["other head"], disk_cache_size="1MiB", disk_cache_path=tmp_path)
    folders = {side.runner.block_copier.disk.folder.parent for side in (pair.context, pair.generation)}
    assert len(folders) == 2


@pytest.mark.wide
def test_a_draft_models_window_passes_through_scratch(model, drafters):
    prompt = random_prompt(90)
    tight = {"swa_scratch_reuse": "on", "no_block_reuse": True, "max_num_tokens": 128}
    pair = Pair(model, context=tight, generation={"swa_scratch_reuse": "off"}, **drafters["model"])
    rows, client = draft_kv(pair, prompt)
    assert pair.context.engine.cache.scratch_blocks > 0
    assert torch.equal(rows, local_draft_kv(pair, prompt))
    assert_right(model, prompt, client.answer)
