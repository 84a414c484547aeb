"""Reads between two workers with real models. Unless a test says otherwise, the generation worker is the holder."""

from functools import cache

import pytest

from support.adapters import write_adapter
from support.checkpoints import random_prompt
from support.pair import TIMEOUT, Page, Pair
from support.vision_checkpoints import VisionReference, picture
from transom.kvcache import Keys
from transom.proto.images import Tile
from transom.proto.reads import Holder, PeerRead
from transom.proto.tokens import token_buffer
from transom.proto.transfer import Commit, PrefixRequest, Refuse, RequestInfo, WantedBlocks
from transom.services.engine.reads.reader import LEAST_PATIENCE_SECONDS
from transom.transceiver.link import MessageReceived, Route

wide = pytest.mark.wide
READS = {"peer_read": PeerRead()}
FIRST = random_prompt(30)
QUESTION = random_prompt(9, seed=1)
REPLY_TOKENS = 13
HELD = len(FIRST) + REPLY_TOKENS - 1


@cache
def reference(model):
    return Pair(model, no_block_reuse=True)


def expected(model, prompt, max_tokens=4):
    return reference(model).answer(prompt, max_tokens=max_tokens, remote=False)


def computed(pair):
    return pair.context.engine.stats.prefilled_tokens + pair.generation.engine.stats.prefilled_tokens


def outcomes(side):
    return {outcome: count for outcome, count in side.engine.stats.reads.outcomes.items() if count}


def second_turn(pair, **fields):
    """The prompt that follows a first turn, which only the generation worker has seen."""
    return FIRST + pair.answer(FIRST, max_tokens=REPLY_TOKENS, remote=False, **fields).tokens + QUESTION


def evict_all(side):
    tree = side.engine.cache.tree
    while tree.nodes:
        tree.evict_one()


def from_holder(side, tokens, **fields):
    return {"peer_read": PeerRead(holder=Holder(worker=side.engine.info, tokens=tokens), **fields)}


def assert_turns_compute_only_what_is_new(pair, model, **fields):
    prompt = second_turn(pair)
    for turn in range(3):
        before = computed(pair)
        client = pair.submit(prompt, max_tokens=REPLY_TOKENS + turn, **READS, **fields)
        pair.run()
        assert client.answer == expected(model, prompt, REPLY_TOKENS + turn)
        # A reply's last token was never run.
        assert computed(pair) - before == len(QUESTION) + 1
        assert client.outputs[0].reused_tokens == len(prompt) - len(QUESTION) - 1
        prompt = prompt + client.answer.tokens + QUESTION
    assert outcomes(pair.context) == {"committed": 3} and pair.failures == 0
    pair.assert_clean()


@pytest.mark.parametrize(
    ("name", "context_block", "generation_block"),
    [
        ("gemma3", 4, 4),
        ("gemma3", 8, 4),
        ("qwen3.5", 4, 8),
        pytest.param("gemma3", 4, 16, marks=wide),
        pytest.param("qwen3.5", 8, 4, marks=wide),
        pytest.param("llama4", 4, 4, marks=wide),
        pytest.param("deepseek-v3", 8, 4, marks=wide),
        pytest.param("deepseek-v4", 4, 8, marks=wide),
    ],
)
def test_a_context_worker_reads_each_reply(tiny, name, context_block, generation_block):
    pair = Pair(tiny(name), {"tokens_per_block": context_block}, {"tokens_per_block": generation_block})
    assert_turns_compute_only_what_is_new(pair, tiny(name))
    reader, holder = pair.context.engine.stats, pair.generation.engine.stats
    assert reader.reads.received_bytes == holder.reads.sent_bytes > 0
    assert reader.transfers.bytes == holder.transfers.bytes


def test_only_live_blocks_that_the_reader_lacks_travel(tiny):
    pair = Pair(tiny("gemma3"))
    prompt = second_turn(pair)
    pair.warm("context", FIRST[:20])
    pair.answer(prompt, **READS)
    [request] = [message for message in pair.context.sent if isinstance(message, PrefixRequest)]
    assert request.prefix_length == HELD == 42
    assert {label: list(each.positions) for label, each in request.windows.items()} == {
        "10": [8, 9, 10],
        "full": [5, 6, 7, 8, 9, 10],
    }
    assert pair.context.engine.stats.reads.received_blocks == 9


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_a_generation_worker_reads_for_a_local_prefill(tiny, name):
    pair = Pair(tiny(name))
    pair.warm("context", FIRST)
    prompt = FIRST + QUESTION
    read = from_holder(pair.context, len(FIRST), is_rest_local=True)
    assert pair.answer(prompt, **read) == expected(tiny(name), prompt)
    assert pair.generation.engine.stats.prefilled_tokens == len(QUESTION)
    assert not any(isinstance(message, RequestInfo) for message in pair.generation.sent)
    pair.assert_clean()


def test_a_generation_worker_whose_read_is_refused_asks_a_context_worker(tiny):
    pair = Pair(tiny("gemma3"))
    read = from_holder(pair.context, 20, is_rest_local=True)
    assert pair.answer(FIRST, reports_lost_context=True, **read) == expected(tiny("gemma3"), FIRST)
    assert outcomes(pair.generation) == {"refused": 1} and pair.failures == 0
    assert pair.context.engine.stats.prefilled_tokens == len(FIRST) - 1
    pair.assert_clean()


def test_a_snapshot_is_sent_only_once_its_copy_has_been_made(tiny):
    """The holder is in the middle of a reply, whose rolling snapshot is known before the device has made it."""
    model = tiny("qwen3.5")
    pair = Pair(model, no_async_scheduling=True)
    reply = expected(model, FIRST, 6).tokens
    pair.submit(FIRST, max_tokens=20, remote=False)
    prompt = FIRST + reply[:3] + QUESTION
    engine = pair.generation.engine
    keys = Keys(token_buffer(prompt), 4, engine.scope)
    launch = pair.generation.launch_forward
    asked = []

    def ask_as_the_copy_is_queued(step):
        launch(step)
        if engine.cache.planner.match(keys, 32, None).tokens == 32 and not asked:
            asked.append(step)
            engine.on_link_event(MessageReceived(Route(pair.context.address, 7), request), pair.now)
            assert step.moves and engine.open_transfers == 1 and not engine.link_actions

    request = captured_request(model, prompt, 32)
    pair.generation.launch_forward = ask_as_the_copy_is_queued
    pair.run()
    assert asked and engine.stats.reads.sent_bytes > 0


def captured_request(model, prompt, tokens):
    """What an empty worker asks of a holder."""
    pair = Pair(model)
    pair.answer(prompt, remote=False, contexts=(), **from_holder(pair.context, tokens))
    return pair.generation.sent[0]


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_offloaded_blocks_are_served(tiny, tmp_path, tier):
    model = tiny("gemma3")
    lower = {"host_cache_size": "1MiB"} if tier == "host" else {"disk_cache_size": "1MiB", "disk_cache_path": tmp_path}
    pair = Pair(model, context=lower)
    pair.warm("context", FIRST)
    evict_all(pair.context)
    pair.run()

    prompt = FIRST + QUESTION
    client = pair.submit(prompt, **from_holder(pair.context, len(FIRST), is_rest_local=True))
    pair.run()
    pair.context.loop.on_tick()  # A real worker has one as each read of its disk ends.
    pair.run()
    assert client.answer == expected(model, prompt)
    assert outcomes(pair.generation) == {"committed": 1}
    pair.assert_clean()


def test_a_damaged_file_fails_the_read_and_is_forgotten(tiny, tmp_path):
    model = tiny("gemma3")
    pair = Pair(model, context={"disk_cache_size": "1MiB", "disk_cache_path": tmp_path})
    pair.warm("context", FIRST)
    cache = pair.context.engine.cache
    evict_all(pair.context)
    pair.run()
    for file in tmp_path.rglob("*.kv"):
        file.write_bytes(file.read_bytes()[:-1] + b"?")

    blocks_on_disk = len(cache.tiers.disk)
    client = pair.submit(FIRST + QUESTION, remote=False, contexts=(), **from_holder(pair.context, len(FIRST)))
    pair.run()
    pair.context.loop.on_tick()
    pair.run()
    assert client.answer == expected(model, FIRST + QUESTION)
    assert outcomes(pair.generation) == {"failed": 1} and len(cache.tiers.disk) < blocks_on_disk
    pair.assert_clean()


def test_a_holder_keeps_its_room_for_its_own_requests(tiny):
    model = tiny("llama")
    layout = Pair(model).generation.engine.layout
    pair = Pair(model, context={"kv_cache_size": layout.peak_pages(100) * layout.page_bytes, "max_num_tokens": 4})
    pair.warm("context", FIRST)
    other = pair.submit(random_prompt(90, seed=5))
    pair.run(until=lambda: pair.context.engine.scheduler.running)
    client = pair.submit(FIRST + QUESTION, remote=False, contexts=(), **from_holder(pair.context, len(FIRST)))
    pair.run()
    assert Refuse(reason="its own requests need the room") in pair.context.sent
    assert client.answer == expected(model, FIRST + QUESTION) and other.answer
    assert pair.context.engine.scheduler.preemptions == 0


@pytest.mark.parametrize("lost", [PrefixRequest, Page, Commit])
def test_a_silent_holder_costs_a_short_wait_and_blames_nobody(tiny, lost):
    model = tiny("gemma3")
    pair = Pair(model)
    prompt = second_turn(pair)
    pair.tamper = lambda item: None if isinstance(item, lost) else item
    client = pair.submit(prompt, reports_lost_context=True, **READS)
    pair.run()
    assert not client.outputs
    pair.tamper = lambda item: item
    assert LEAST_PATIENCE_SECONDS <= TIMEOUT / 10
    pair.wait(TIMEOUT / 10)
    assert client.answer == expected(model, prompt)
    assert outcomes(pair.context) == {"timed_out": 1} and pair.failures == 0
    pair.wait(2 * TIMEOUT)
    pair.assert_clean()


def test_a_frozen_holder_is_waited_for_only_once(tiny):
    pair = Pair(tiny("gemma3"))
    pair.context.frozen = True
    read = {"remote": False, "contexts": (), **from_holder(pair.context, 20)}
    first = pair.submit(FIRST, **read)
    pair.wait(2 * TIMEOUT / 10)
    assert first.answer and pair.answer(random_prompt(30, seed=3), **read)
    assert outcomes(pair.generation) == {"timed_out": 1}
    pair.wait(TIMEOUT)
    pair.assert_clean()


def test_a_request_can_end_at_any_point_of_its_read(tiny):
    model = tiny("gemma3")
    pair = Pair(model)
    for turns in range(1, 14):
        salt = bytes([turns])
        prompt = second_turn(pair, salt=salt)
        client = pair.submit(prompt, salt=salt, **READS)
        countdown = iter(range(turns, -1, -1))
        pair.run(until=lambda: not next(countdown))  # noqa: B023
        pair.generator.end(client.stream)
        pair.generation.loop.notify()
        pair.run()
        pair.assert_clean()
        assert pair.answer(prompt, salt=salt, **READS) == expected(model, prompt)


def test_salts_and_adapters_are_kept_apart(tiny, tmp_path):
    model = tiny("llama")
    pair = Pair(model)
    adapter = pair.add_adapter(write_adapter(model, tmp_path / "adapter"))
    owners = [{}, {"salt": b"tenant"}, {"adapter": adapter}]
    prompt = FIRST + QUESTION
    for index, owner in enumerate(owners):
        # Only the context worker gets this owner's KV.
        evict_all(pair.generation)
        pair.answer(FIRST, max_tokens=1, **owner)
        evict_all(pair.generation)
        before = pair.generation.engine.stats.reads.outcomes.copy()
        read = {"remote": False, "contexts": (), **from_holder(pair.context, 28)}
        answers = [pair.answer(prompt, **read, **each) for each in owners[index:]]
        after = pair.generation.engine.stats.reads.outcomes
        assert after["committed"] - before["committed"] == 1
        assert after["refused"] - before["refused"] == len(owners) - index - 1
        assert (answers[0] == expected(model, prompt)) == ("adapter" not in owner)
        if "adapter" in owner:
            assert answers[0] == pair.answer(prompt, salt=b"fresh", remote=False, adapter=adapter)


def test_narrowed_kv_is_never_read_as_exact(tiny):
    pair = Pair(tiny("gemma3"), transfer_dtype="fp8")
    prompt = FIRST + pair.answer(FIRST, max_tokens=REPLY_TOKENS).tokens + QUESTION
    pair.answer(prompt, **READS)
    assert not outcomes(pair.context)
    # Nor if a router names the worker.
    pair.answer(prompt + random_prompt(30), **from_holder(pair.generation, len(prompt) + 3))
    assert outcomes(pair.context) == {"refused": 1}


@pytest.mark.parametrize(
    ("context", "generation", "is_read"),
    [
        pytest.param({"kv_cache_dtype": "int8"}, {"kv_cache_dtype": "int8"}, True, marks=wide),
        pytest.param({}, {"kv_cache_dtype": "int8"}, False, marks=wide),
        ({"no_block_reuse": True}, {}, False),
    ],
)
def test_kv_is_read_only_between_caches_of_one_type(tiny, context, generation, is_read):
    pair, twin = (Pair(tiny("gemma3"), context, generation) for _ in range(2))
    assert pair.answer(second_turn(pair), **READS) == twin.answer(second_turn(twin))
    assert outcomes(pair.context) == ({"committed": 1} if is_read else {})


def test_a_scored_prompt_and_blocks_that_are_wanted_outside_windows_are_computed(tiny):
    pair = Pair(tiny("gemma3"), transfer_all_blocks=True)
    pair.warm("context", FIRST)
    scored = pair.submit(FIRST + QUESTION, score_prompt=True, **from_holder(pair.context, 28, is_rest_local=True))
    pair.run()
    assert sum(len(output.tokens) for output in scored.outputs[:-4]) == len(FIRST + QUESTION) - 1
    prompt = random_prompt(40, seed=9)
    assert pair.answer(prompt, **from_holder(pair.generation, 32)) == expected(tiny("gemma3"), prompt)
    assert not outcomes(pair.generation) and not outcomes(pair.context)


def test_a_slow_link_is_not_used_unless_reads_are_forced_or_its_timings_are_old(tiny):
    pair = Pair(tiny("gemma3"))
    stats = pair.context.engine.stats
    for _ in range(4):
        stats.reads.link.add(size_bytes=1000, seconds=5.0, now=0.0)

    def ask(salt, read):
        stats.prefill_token.add(1.0, 1000)
        pair.answer(second_turn(pair, salt=salt), salt=salt, peer_read=read)
        return outcomes(pair.context)

    assert ask(b"a", PeerRead()) == {"declined": 1}
    pair.now = 100.0
    assert ask(b"b", PeerRead()) == {"declined": 1, "committed": 1}
    for _ in range(16):
        stats.reads.link.add(size_bytes=1000, seconds=5.0, now=100.0)
    assert ask(b"c", PeerRead(is_forced=True)) == {"declined": 1, "committed": 2}


@wide
@pytest.mark.parametrize(("name", "method"), [("gemma3", "eagle3"), ("gemma3", "draft_model")])
@pytest.mark.parametrize("context_has_it", [True, False])
def test_a_drafters_kv_travels_if_the_reader_has_the_drafter(drafter_case, name, method, context_has_it):
    case = drafter_case(name, method)
    pair = Pair(case.target, case.options() if context_has_it else {}, case.options())
    prompt = FIRST + pair.answer(FIRST, max_tokens=REPLY_TOKENS).tokens + QUESTION
    assert pair.answer(prompt, max_tokens=12, **READS) == expected(case.target, prompt, 12)
    assert outcomes(pair.context) == {"committed": 1}
    [request] = [message for message in pair.context.sent if isinstance(message, PrefixRequest)]
    assert any(label.startswith("draft-") for label in request.windows) == context_has_it
    pair.assert_clean()


@wide
def test_a_read_never_ends_inside_an_image_nor_takes_another_images_kv(tiny_vision):
    vision = VisionReference(tiny_vision("gemma3"))
    pair = Pair(vision.folder)
    parts = ["Look: ", picture(0), "and", picture(1), " What differs?"]
    tokens, tiles = vision.prompt(parts)
    pair.warm("context", tokens, tiles)
    read = {"remote": False, "contexts": (), **from_holder(pair.context, tiles[-1].start + 3)}

    other_parts = ["Look: ", picture(2), *parts[2:]]
    vision.assert_right(other_parts, pair.answer(tokens, tiles=vision.prompt(other_parts)[1], **read))
    assert outcomes(pair.generation) == {"refused": 1}
    client = pair.submit(tokens, tiles=tiles, **read)
    pair.run()
    vision.assert_right(parts, client.answer)
    assert client.outputs[0].reused_tokens == tiles[-1].start


def tile(start, tokens):
    return Tile(start=start, tokens=tokens, pixels=b"", digest=bytes(32))


def wanted(position):
    return WantedBlocks(positions=(position,), hashes=(bytes(32),))


def test_a_request_that_does_not_fit_the_holder_is_refused_by_name(tiny):
    model = tiny("gemma3")
    request = captured_request(model, FIRST, 20)
    holder = Pair(model).context.engine
    nothing = WantedBlocks(positions=(), hashes=())
    for change, reason in [
        ({}, "does not have the first 20 tokens"),
        ({"link_dtype": "fp8"}, "converts nothing"),
        ({"scope": bytes(32)}, "differ in config, weights or dtype"),
        ({"page_bytes": 7}, "page_bytes is 7"),
        ({"drafter": "head"}, "drafter"),
        ({"tokens": bytes(4)}, "the prefix has 0 tokens"),
        ({"tokens": bytes(4000)}, "the prefix has 999 tokens"),
        ({"tokens": token_buffer([-5] * 21).tobytes()}, "token id -5"),
        ({"tiles": (tile(0, 5), tile(4, 5))}, "overlap"),
        ({"tiles": (tile(20, 1 << 40),)}, "beyond the tokens"),
        ({"salt": b"other"}, "hash of block"),
        ({"windows": {"10": nothing, "full": wanted(1 << 40)}}, "hash of block"),
        ({"windows": {"10": nothing, "full": nothing}}, "no block"),
    ]:
        holder.on_link_event(MessageReceived(Route(b"reader", 1), request.model_copy(update=change)), 0.0)
        [answer] = holder.take_link_actions()
        assert reason in answer.message.reason and not holder.open_transfers
