"""Whatever a grammar does to its process costs only its own replies. All of these run real grammar processes."""

import asyncio
import http.client
import json
import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import numpy as np
import psutil
import pytest
from llguidance import LLMatcher, LLTokenizer

from support.checkpoints import SMOLLM, VOCAB
from support.compiled_grammars import schema_lark
from support.grammars import calls_grammar, json_grammar
from support.hostile_schemas import (
    LINKS,
    STRING,
    as_forced_tool,
    as_response_format,
    chained_definitions,
    doubling_definitions,
    exclusive_enums,
    exploding_pattern,
    long_description,
    optional_properties,
    slow_masks,
)
from support.sentencepiece_models import STYLES, save_sentencepiece
from support.servers import TINY, Forked, active_blocks, has_ended, metrics
from support.waiting import PATIENCE_SECONDS, eventually
from transom.proto.codec import decode, encode
from transom.proto.generate import Failure, FrameSplitter, GenerateRequest, KeepAlive, Sampling, Token
from transom.proto.tokens import token_buffer
from transom.services.engine.step import NO_DRAFT
from transom.services.generation.grammars import grammar as grammar_module
from transom.services.generation.grammars import pool as pool_module
from transom.services.generation.grammars.launcher import Launcher
from transom.services.generation.grammars.limits import MAX_CPU_SECONDS
from transom.services.generation.grammars.pool import GrammarPool
from transom.services.generation.validation import RejectedError
from transom.services.models.config import read_stop_tokens
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.router.pipeline.output import Function
from transom.services.router.pipeline.schemas.limits import check_schemas

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30, "seed": 0, "return_token_ids": True}
# Tools are written into the prompt, and the tiny model's context is short.
CHAT |= {"truncate_prompt_tokens": 40}
CARRIERS = [as_response_format, as_forced_tool]


def ordinary(label):
    """Its replies go on until `max_tokens`."""
    return {"type": "object", "properties": {label: STRING | {"minLength": 300}}, "required": [label]}


def chat(service, fields):
    return service.post("/v1/chat/completions", **CHAT | fields)


def tokens_of(response):
    assert response.status_code == 200, response.text
    return [choice["token_ids"] for choice in response.json()["choices"]]


def generate_body(schema):
    request = GenerateRequest(prompt=bytes(4), max_tokens=9, sampling=Sampling(seed=0), grammar=schema_lark(schema))
    return encode(request)


def outputs_of(data):
    return [decode(message, Token, Failure, KeepAlive) for message in FrameSplitter().split(data)]


def refusal_by_worker(service, schema):
    """Send a schema past the router's checks, as a router does that has none."""
    url = f"{service.worker_url('generation')}/generate"
    response = httpx.post(url, content=generate_body(schema), timeout=PATIENCE_SECONDS)
    if response.status_code == 400:
        return decode(response.content, Failure).reason
    failure = outputs_of(response.content)[-1]
    assert failure.is_requests_fault
    return failure.reason


def fork_server_of(worker):
    [server] = [child for child in worker.children() if "grammar-fork-server" in " ".join(child.cmdline())]
    return server


def grammar_processes(worker):
    return set(fork_server_of(worker).children())


def cpu_seconds(process):
    with suppress(psutil.NoSuchProcess):
        return sum(process.cpu_times()[:2])
    return 0


def lowest_priority(process):
    """The highest niceness of any thread, counted from this process's."""
    return max(os.getpriority(os.PRIO_PROCESS, thread.id) for thread in process.threads()) - os.nice(0)


@contextmanager
def frozen(process):
    process.suspend()
    try:
        eventually(lambda: process.status() == psutil.STATUS_STOPPED, "it has stopped")
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


@contextmanager
def waiting_client(service, fields):
    """A client that has sent its request, and hangs up when the block ends."""
    with closing(http.client.HTTPConnection(urlsplit(service.url).netloc, timeout=PATIENCE_SECONDS)) as connection:
        body = json.dumps(CHAT | fields)
        connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
        yield connection


@pytest.fixture
def worker(service):
    """The generation worker, once it has a fork server. It must outlive the test, and leak no block."""
    probe = as_response_format(ordinary("first")) | {"max_tokens": 2}
    tokens_of(chat(service, probe))
    process = service.children["generation"]
    yield process
    assert not has_ended(process)
    tokens_of(chat(service, probe))
    service.assert_clean()


def compiled_anew(service, worker, schema):
    """Return the reply to a schema that the worker has not seen, and the process that it then has for it."""
    before = grammar_processes(worker)
    tokens = tokens_of(chat(service, as_response_format(schema)))
    [process] = grammar_processes(worker) - before
    return tokens, process


@pytest.mark.parametrize(
    ("carry", "make_schema", "n"),
    [
        (as_response_format, chained_definitions, 1),
        (as_forced_tool, chained_definitions, 1),
        (as_response_format, long_description, 128),
    ],
)
def test_the_router_refuses_a_deep_or_a_huge_schema(service, carry, make_schema, n):
    response = chat(service, carry(make_schema()) | {"n": n})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "limit_exceeded")


def test_the_router_refuses_a_huge_tool_as_too_long_a_prompt(service):
    fields = as_forced_tool(long_description()) | {"n": 128, "truncate_prompt_tokens": None}
    response = chat(service, fields)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize(
    ("make_schema", "cause"),
    [
        (chained_definitions, "nested too deeply"),
        (long_description, "over 4194304 bytes"),
        (doubling_definitions, "192 MiB of memory"),
        pytest.param(exclusive_enums, "over 5 s of CPU time", marks=pytest.mark.wide),
    ],
    ids=["stack", "size", "memory", "time"],
)
def test_a_worker_refuses_by_itself_what_is_too_costly(service, worker, make_schema, cause):
    assert cause in refusal_by_worker(service, make_schema())


@pytest.mark.parametrize("carry", CARRIERS)
def test_a_large_schema_is_compiled_once_for_all_choices_and_clients(service, worker, carry):
    fields = carry({"properties": {"a": STRING, "b" * 40_000: False}}) | {"n": 32, "max_tokens": 2}
    before = service.process.output.count("compiled a grammar")
    with ThreadPoolExecutor() as clients:
        replies = list(clients.map(lambda _: tokens_of(chat(service, fields)), range(2)))
    assert replies == [tokens_of(chat(service, fields))] * 2 and len(replies[0]) == 32
    assert service.process.output.count("compiled a grammar") - before == 1


@pytest.mark.parametrize("carry", [as_response_format, pytest.param(as_forced_tool, marks=pytest.mark.wide)])
def test_an_ordinary_schema_passes_slow_ones_whose_work_ends_with_their_clients(service, worker, carry):
    before = grammar_processes(worker)

    def long_at_work():
        return [process for process in grammar_processes(worker) - before if cpu_seconds(process) > 0.4]

    with ExitStack() as clients:
        for client in range(3):
            clients.enter_context(waiting_client(service, carry(optional_properties(label=f"c{client}_"))))
        slow = eventually(long_at_work, "a slow schema is being compiled")
        assert lowest_priority(slow[0]) > 0
        # Frozen, they keep their places for as long as the test needs.
        with ExitStack() as freezing:
            for process in slow:
                freezing.enter_context(frozen(process))
            tokens_of(chat(service, carry(ordinary("passing"))))
            clients.close()
            eventually(lambda: not any(each.get("requests") for each in service.workers()), "the router has noticed")

    most_seconds = 0

    def have_ended():
        nonlocal most_seconds
        most_seconds = max(most_seconds, *map(cpu_seconds, slow))
        return all(map(has_ended, slow)) and len(grammar_processes(worker) - before) == 1

    eventually(have_ended, "only the ordinary schema has a process")
    assert most_seconds < MAX_CPU_SECONDS / 2


def test_a_late_mask_holds_up_only_its_own_reply_and_does_not_change_it(service, worker):
    url = service.worker_url("generation")
    fields = as_response_format(ordinary("late"))
    undisturbed, process = compiled_anew(service, worker, ordinary("late"))
    before = metrics(url)
    with ThreadPoolExecutor() as clients:
        with frozen(process):
            reply = clients.submit(chat, service, fields)
            eventually(lambda: metrics(url)["generated_tokens_total",] > before["generated_tokens_total",], "it began")
            assert len(service.complete("Hi", max_tokens=9).choices[0].token_ids) == 9
            assert tokens_of(chat(service, as_response_format(ordinary("first"))))
            assert not reply.done()
        assert tokens_of(reply.result()) == undisturbed


@pytest.mark.wide
def test_replies_that_leave_the_batch_again_and_again_are_the_same(service, worker):
    url = service.worker_url("generation")
    sampling = {"n": 3, "max_tokens": 150, "frequency_penalty": 1, "logprobs": True}
    fields = as_response_format(ordinary("often late")) | sampling
    _, process = compiled_anew(service, worker, ordinary("often late"))
    undisturbed = chat(service, fields).json()["choices"]
    with ThreadPoolExecutor() as clients:
        reply = clients.submit(chat, service, fields)
        while not reply.done():
            with frozen(process):
                eventually(lambda: not active_blocks(url), "the replies have left the batch")
            wait([reply], timeout=0.03)
    assert reply.result().json()["choices"] == undisturbed


def test_a_process_that_is_killed_in_mid_reply_gives_a_400_and_is_replaced(service, worker):
    fields = as_response_format(ordinary("killed"))
    undisturbed, process = compiled_anew(service, worker, ordinary("killed"))
    with (
        frozen(process),
        service.http.stream("POST", "/v1/chat/completions", json=CHAT | fields | {"stream": True}) as reply,
    ):
        process.kill()
        [event] = [line for line in reply.iter_lines() if '"error"' in line]
    error = json.loads(event.removeprefix("data: "))["error"]
    assert error["type"] == "invalid_request_error" and "process ended" in error["message"]
    assert tokens_of(chat(service, fields)) == undisturbed


def test_a_fork_server_that_is_killed_is_replaced(service, worker):
    helpers = [fork_server_of(worker), *grammar_processes(worker)]
    helpers[0].kill()
    eventually(lambda: all(map(has_ended, helpers)), "its forks have ended with it")
    tokens_of(chat(service, as_response_format(ordinary("after the fork server"))))


@pytest.mark.wide
@pytest.mark.parametrize(("schema", "last"), [(ordinary("kept alive"), Token), ({"$ref": "#/nowhere"}, Failure)])
def test_generate_is_not_silent_while_a_grammar_compiles(service, worker, schema, last):
    url = f"{service.worker_url('generation')}/generate"
    with ExitStack() as stack:
        with frozen(fork_server_of(worker)):
            response = stack.enter_context(httpx.stream("POST", url, content=generate_body(schema), timeout=30))
            pieces = response.iter_bytes()
            assert outputs_of(next(pieces)) == [KeepAlive()]
        ending = outputs_of(b"".join(pieces))[-1]
    assert ending.finish if last is Token else ending.is_requests_fault


def test_helpers_outlast_signals_hold_no_port_and_die_with_their_worker(tiny):
    with Forked("generation", tiny("gemma3"), "--port=0", *TINY) as started:
        url = started.wait_for(r"ready at (\S+)")[1]
        worker = psutil.Process(started.pid)
        assert not worker.children()

        def answer(label):
            response = httpx.post(f"{url}/generate", content=generate_body(ordinary(label)), timeout=PATIENCE_SECONDS)
            assert outputs_of(response.content)[-1].finish == "length"

        answer("a")
        helpers = worker.children(recursive=True)
        assert len(helpers) == 2
        for helper in helpers:
            assert not helper.net_connections() and "libtorch" not in str(helper.memory_maps())
            helper.send_signal(signal.SIGTERM)
            helper.send_signal(signal.SIGINT)
        answer("a")
        answer("b")
        assert not any(map(has_ended, helpers))

        for process in (worker, *helpers):
            process.suspend()
        worker.kill()
        eventually(lambda: all(map(has_ended, helpers)), "the helpers have ended")


@contextmanager
def pool_for(folder, vocab_size):
    with closing(Launcher(folder, read_stop_tokens(folder))) as launcher:
        yield GrammarPool(launcher, vocab_size)


@pytest.fixture
async def pool(tiny):
    with pool_for(tiny("gemma3"), VOCAB) as opened:
        yield opened


async def ready(pool, lark, generated=(), is_optional=False):
    matcher = pool.open(lark, token_buffer(generated), is_optional)
    await matcher.until_ready()
    return matcher


def allowed_tokens(matcher):
    return np.unpackbits(matcher.allowed(1)[0], bitorder="little").nonzero()[0].tolist()


async def follow(matcher, count, choose=min):
    for _ in range(count):
        assert matcher.advance(choose(allowed_tokens(matcher))) is None
        await matcher.until_ready()


async def test_masks_are_llguidances_own_and_a_fault_in_one_does_not_just_end_the_reply():
    folder = find_checkpoint(SMOLLM, None).folder
    tokenizer = LLTokenizer((folder / "tokenizer.json").read_text(), eos_token=list(read_stop_tokens(folder)))
    schema = {"properties": {"a": {"maxLength": 40, "type": "string"}, "b": {"$ref": "#"}}, "required": ["a"]}
    lark = calls_grammar([Function("f", schema), Function("g", None)])
    with pool_for(folder, tokenizer.vocab_size) as pool:
        replies = [(await ready(pool, lark), LLMatcher(tokenizer, lark)) for _ in range(2)]
        chance = random.Random(0)
        for _ in range(60):
            for matcher, reference in replies:
                mask = reference.compute_bitmask()[: tokenizer.vocab_size // 8]
                assert matcher.allowed(1)[0].tobytes() == matcher.allowed(1)[0].tobytes() == mask
                token = chance.choice([token for token in allowed_tokens(matcher) if token != tokenizer.eos_token])
                assert matcher.advance(token) is None and reference.consume_token(token)
                await matcher.until_ready()
        replayed = await ready(pool, lark, matcher.tokens)
        assert allowed_tokens(replayed) == allowed_tokens(matcher)
        with pytest.raises(RejectedError, match="cannot be enforced"):
            await ready(pool, lark, tokenizer.tokenize_str("no call"))
        with pytest.raises(RejectedError, match="too many"):
            await follow(await ready(pool, json_grammar(exploding_pattern())), 200, max)


def verify(matcher, drafts, choose):
    """Apply a step with rows for these drafts, as the engine does. Returns the masks of the rows that are kept."""
    masks = [np.unpackbits(mask, bitorder="little").nonzero()[0].tolist() for mask in matcher.allowed(1 + len(drafts))]
    for row, allowed in enumerate(masks):
        token = choose(allowed)
        assert matcher.advance(token) is None
        if drafts[row : row + 1] != [token]:
            break
    return masks[: row + 1]


async def test_each_draft_has_the_mask_that_a_step_without_drafts_would(pool, tiny):
    """A thought begins and ends, and then the grammar does, at any place among right, wrong and forbidden drafts."""
    folder = tiny("gemma3")
    tokenizer = LLTokenizer((folder / "tokenizer.json").read_text(), eos_token=list(read_stop_tokens(folder)))
    answer = {"type": "array", "items": {"enum": [1, "a", None]}, "minItems": 2, "maxItems": 3}
    lark = f"start: /[ab]{{0,3}}/ <[200]> /[b-d]{{0,5}}/ <[201]> answer\nanswer: %json {json.dumps(answer)}"
    chance = random.Random(0)
    rows_kept = set()
    for _ in range(40):
        reference = LLMatcher(tokenizer, lark)
        reply, expected = [], []
        while tokenizer.eos_token not in reply[:-3]:
            bits = np.unpackbits(np.frombuffer(reference.compute_bitmask(), np.uint8), bitorder="little")
            expected.append(bits.nonzero()[0].tolist())
            reply.append(chance.choice(expected[-1]))
            assert reference.consume_token(reply[-1])

        matcher = await ready(pool, lark)
        masks, drafts = [], []
        while len(masks) < len(reply):
            verified = drafts[: chance.randint(0, 6)]
            kept = verify(matcher, verified, lambda _, reply=reply, matcher=matcher: reply[len(matcher.tokens)])
            rows_kept.add(len(kept))
            masks += kept
            drafts = [
                token if chance.random() < 0.8 else chance.choice([NO_DRAFT, VOCAB - 1, *allowed])
                for token, allowed in zip(reply[len(masks) : -1][:4], expected[len(masks) :], strict=False)
            ]
            matcher.expect_drafts(drafts)
            await matcher.until_ready()
        assert masks == expected
        matcher.close()
    assert rows_kept == {1, 2, 3, 4, 5}


async def test_a_token_counts_only_if_its_own_row_had_a_mask(pool):
    matcher = await ready(pool, "start: /[a-c]{40}/")
    a, b = allowed_tokens(matcher)[:2]

    async def assert_misses_a_row(told, tokens):
        await follow(matcher, 1)
        verify(matcher, [], min)
        matcher.expect_drafts(told)
        await matcher.until_ready()
        matcher.allowed(len(tokens))
        assert [matcher.advance(token) for token in tokens] == [None] * (len(tokens) - 1) + ["its mask is late"]
        assert matcher.has_missed_step and matcher.tokens[1 - len(tokens) :].tolist() == tokens[:-1]
        await matcher.until_ready()

    await assert_misses_a_row(told=[a], tokens=[a, a, a])
    await assert_misses_a_row(told=[a, a], tokens=[b, a])

    [process] = grammar_processes(psutil.Process())
    with frozen(process):
        verify(matcher, [], min)
        matcher.expect_drafts([a, a])
        masks = await asyncio.to_thread(matcher.allowed, 3)
    assert len(masks) == 3 and matcher.advance(a) == "its mask is late"
    await matcher.until_ready()
    assert len(verify(matcher, [a, a], min)) == 3

    # Its stream ends in the middle of a step, while the next one is already queued.
    matcher.close()
    matcher.expect_drafts([a])
    assert len(matcher.allowed(2)) == 2


async def test_a_grammar_compiles_for_as_long_as_any_reply_wants_it(pool):
    lark = json_grammar(optional_properties(400))
    leaving, staying = pool.open(lark, token_buffer([])), pool.open(lark, token_buffer([]))
    await asyncio.sleep(0)
    leaving.close()
    await staying.until_ready()


async def test_only_the_grammars_that_were_used_last_are_kept(pool, monkeypatch, caplog):
    monkeypatch.setattr(pool_module, "MAX_IDLE_GRAMMARS", 2)
    caplog.set_level("INFO")
    for label in "abacab":
        (await ready(pool, json_grammar(ordinary(label)))).close()
    assert caplog.text.count("compiled a grammar") == len("abcb")
    await asyncio.to_thread(eventually, lambda: len(grammar_processes(psutil.Process())) == 2, "the others have ended")


@pytest.mark.parametrize(("limit", "value", "kept"), [("MAX_IDLE_BYTES", 1, 0), ("MAX_PROCESSES", 2, 1)])
async def test_idle_grammars_make_room_in_memory_and_for_new_processes(pool, monkeypatch, limit, value, kept):
    monkeypatch.setattr(pool_module, limit, value)
    for label in "ab":
        (await ready(pool, json_grammar(ordinary(label)))).close()
    await ready(pool, json_grammar(ordinary("in use")))
    await asyncio.to_thread(eventually, lambda: len(grammar_processes(psutil.Process())) == 1 + kept, "one has ended")


async def test_a_reply_goes_on_freely_if_its_optional_grammar_fails_at_any_stage(pool):
    async def assert_free(matcher):
        for _ in range(2):
            await matcher.until_ready()
            assert len(allowed_tokens(matcher)) >= VOCAB and matcher.advance(0) is None
        matcher.expect_drafts([0, 0])
        assert [len(allowed) >= VOCAB for allowed in verify(matcher, [0, 0], min)] == [True] * 3

    await assert_free(await ready(pool, "start: missing", is_optional=True))
    lark = json_grammar(ordinary("a"))
    await assert_free(await ready(pool, lark, [0, 0], is_optional=True))

    optional, promised = await ready(pool, lark, is_optional=True), await ready(pool, lark)
    assert len(allowed_tokens(optional)) == 1
    for process in grammar_processes(psutil.Process()):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    await follow(optional, 1)
    await assert_free(optional)
    with pytest.raises(RejectedError, match="process ended"):
        await promised.until_ready()


def test_tools_that_no_grammar_can_hold_are_refused_only_if_they_are_strict(service, worker):
    unsatisfiable = {"properties": {"a": STRING | {"const": "a", "pattern": "b"}}, "required": ["a"]}
    function = {"name": "f", "parameters": unsatisfiable}
    assert tokens_of(chat(service, {"tools": [{"type": "function", "function": function}], "max_tokens": 4}))
    refusal = chat(service, {"tools": [{"type": "function", "function": function | {"strict": True}}]})
    assert refusal.status_code == 400 and "cannot be enforced" in refusal.text


async def test_a_fault_in_a_regex_or_a_grammar_is_named_without_our_line_numbers(pool):
    causes = {r"start: /\p{Foo}/": "invalid regex .* Unicode property not found$", "start: a": 'unknown name: "a"$'}
    for lark, cause in causes.items():
        with pytest.raises(RejectedError, match=f"cannot be enforced: {cause}"):
            await ready(pool, lark)


async def test_slow_masks_are_computed_at_low_priority(pool):
    matcher = await ready(pool, json_grammar(slow_masks()))
    [process] = grammar_processes(psutil.Process())

    def threads_at_low_priority():
        return sum(os.getpriority(os.PRIO_PROCESS, thread.id) > os.nice(0) for thread in process.threads())

    before = threads_at_low_priority()
    while cpu_seconds(process) < 0.6:
        await follow(matcher, 1)
    assert threads_at_low_priority() == before + 1


async def test_a_frozen_process_is_given_up(pool, monkeypatch):
    monkeypatch.setattr(grammar_module, "SILENCE_SECONDS", 0.1)
    lark = json_grammar(ordinary("a"))
    matcher = await ready(pool, lark)
    [process] = grammar_processes(psutil.Process())
    with frozen(process), pytest.raises(RejectedError, match="has not answered"):
        await follow(matcher, 1)
    await ready(pool, lark)


@pytest.mark.wide
async def test_large_honest_schemas_compile(pool):
    described = {f"p{index}": STRING | {"description": "x" * 200} for index in range(10)}
    tools = [Function(f"f{index}", {"properties": described}) for index in range(512)]
    properties = optional_properties(5000)
    schemas = [
        properties | {"required": list(properties["properties"])},
        optional_properties(450),
        {"enum": [f"value number {index}" for index in range(10_000)]},
        *(chained_definitions(511, keyword) for keyword in LINKS),
    ]
    check_schemas(schemas[:3], "response_format")
    for lark in (calls_grammar(tools), *map(json_grammar, schemas)):
        with closing(await ready(pool, lark)) as matcher:
            await follow(matcher, 1)


@pytest.mark.wide
async def test_a_sentencepiece_model_is_enough(tiny, tmp_path):
    folder = Path(shutil.copytree(tiny("gemma3"), tmp_path / "model"))
    pieces = save_sentencepiece(next(iter(STYLES)), folder)
    with pool_for(folder, pieces.vocab_size()) as pool:
        matcher = await ready(pool, json_grammar({"const": "a b"}))
        while not pieces.decode(matcher.tokens.tolist()).endswith('b"'):
            await follow(matcher, 1)
    assert pieces.decode(matcher.tokens.tolist()) == '"a b"'


async def test_a_tokenizer_that_cannot_be_used_is_named(tiny, tmp_path):
    folder = Path(shutil.copytree(tiny("gemma3"), tmp_path / "model"))
    (folder / "tokenizer.json").write_text("{}")
    with pool_for(folder, VOCAB) as pool, pytest.raises(RejectedError, match="cannot use the model's tokenizer"):
        await ready(pool, json_grammar(STRING))
