"""Workers of several ranks, as real processes on gloo and UCX."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import product

import httpx
import psutil
import pytest

from support.checkpoints import GPT_NEO, LATENT, ROTARY_PART, random_prompt
from support.direct_requests import generate
from support.fleet import frozen
from support.reference import assert_right
from support.servers import TINY, Forked, active_blocks, has_ended, metrics, run_transom, served
from support.waiting import eventually
from transom.proto.codec import decode
from transom.proto.workers import WorkerInfo
from transom.services.cli.plan import print_plan
from transom.services.engine.options import WorkerOptions
from transom.services.server.options import ServerOptions


@contextmanager
def workers(model, *kinds):
    """A process for each role, size, block size and further options. Each has its `url`, `info` and `ranks`."""
    with ExitStack() as stack:
        processes = []
        for role, ranks, block, *options in kinds:
            options += [f"--tensor-parallel-size={ranks}", f"--tokens-per-block={block}", "--max-num-tokens=48"]
            processes.append(stack.enter_context(Forked(role, model, "--port=0", *TINY, *options)))
        for process in processes:
            process.url = process.wait_for(r"ready at (\S+)")[1]
            process.info = decode(httpx.get(f"{process.url}/info").content, WorkerInfo)
            process.ranks = 1 + len(process.info.other_ranks)
        yield processes
        assert not any("Traceback" in process.output for process in processes)


def bytes_moved(worker):
    return sum(value for key, value in metrics(worker.url).items() if key[0] == "kv_transfer_bytes_total")


def check_pair(model, context, generation, seed):
    """Returns the bytes that a fresh prompt of 96 cached tokens moved."""
    before = bytes_moved(generation)
    prompt = [256 + seed, *random_prompt(96, seed)]  # no other prompt begins with that token
    answer, reused = generate(generation, context, prompt)
    assert_right(model, prompt, answer)
    moved = bytes_moved(generation) - before
    assert reused == 0 < moved

    next_turn = prompt + answer.tokens + random_prompt(41, seed)
    answer, reused = generate(generation, context, next_turn)
    assert_right(model, next_turn, answer)
    assert reused > 64
    assert bytes_moved(generation) > before + moved

    prompts = [random_prompt(length, seed) for length in (2, 9, 26, 43, 150)]
    with ThreadPoolExecutor(5) as threads:
        results = list(threads.map(lambda each: generate(generation, context, each), prompts))
    for each, (answer, _) in zip(prompts, results, strict=True):
        assert_right(model, each, answer)
    assert metrics(generation.url)["remote_prefill_failures_total",] == 0
    eventually(lambda: not active_blocks(context.url) + active_blocks(generation.url), "no block is active")
    return moved


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("gemma3", (16, 8, 16, 8)),
        pytest.param("gpt-oss", (8, 16, 8, 16), marks=pytest.mark.wide),
        pytest.param("deepseek-v3", (16, 8, 8, 16), marks=pytest.mark.wide),
    ],
)
def test_any_two_layouts_pair_and_a_dead_rank_ends_its_worker(tiny, name, blocks):
    model, roles = tiny(name), ("context", "context", "generation", "generation")
    with workers(model, *zip(roles, (2, 1, 1, 2), blocks, strict=True)) as (*contexts, single, double):
        for seed, (context, generation) in enumerate(product(contexts, (single, double))):
            moved = check_pair(model, context, generation, seed)
            if name == "deepseek-v3":
                assert moved == generation.ranks * 3 * 96 * (LATENT + ROTARY_PART) * 4
        eventually(lambda: sum(map(bytes_moved, contexts)) == bytes_moved(single) + bytes_moved(double), "all agree")

        [rank] = psutil.Process(contexts[0].pid).children()
        rank.kill()
        assert contexts[0].wait() == 1
        assert "rank 1 has ended" in contexts[0].output
        prompt = random_prompt(60)
        assert_right(model, prompt, generate(double, contexts[0], prompt)[0])
        assert metrics(double.url)["remote_prefill_failures_total",] == 1

        [rank] = psutil.Process(double.pid).children()
        rank.suspend()
        double.kill()
        eventually(lambda: has_ended(rank), "the frozen rank has ended")


@pytest.mark.wide
@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h", "gemma4"])
def test_states_and_kv_of_two_shapes_are_cut_again_between_unequal_ranks_both_ways(tiny, capsys, name):
    model, roles = tiny(name), ("context", "context", "generation", "generation")
    kinds = [(*kind, "--backend=torch") for kind in zip(roles, (2, 1, 1, 2), (16, 8, 8, 16), strict=True)]
    with workers(model, *kinds) as (*contexts, single, double):
        prompt = random_prompt(97)
        for context, generation in zip(contexts, (single, double), strict=True):
            assert_right(model, prompt, generate(generation, context, prompt)[0])
            layout = {"tensor_parallel_size": generation.ranks, "tokens_per_block": generation.info.tokens_per_block}
            capsys.readouterr()
            print_plan(str(model), ServerOptions(), WorkerOptions(dtype="float32", **layout), (97,), as_json=True)
            assert bytes_moved(generation) == json.loads(capsys.readouterr().out)["lengths"][0]["transfer_bytes"]


@pytest.mark.wide
@pytest.mark.parametrize("end", ["step timeout", "drain"])
def test_a_frozen_rank_ends_with_a_worker_that_waits_for_it(tiny, end):
    timeout = "--step-timeout=2" if end == "step timeout" else "--drain-timeout=0.5"
    with workers(tiny("gemma3"), ("generation", 2, 8, timeout)) as [worker], ThreadPoolExecutor(1) as threads:
        [rank] = psutil.Process(worker.pid).children()
        rank.suspend()
        threads.submit(generate, worker, None, [1, 2])
        if end == "drain":
            eventually(lambda: active_blocks(worker.url), "the step has begun")
            worker.terminate()
        assert worker.wait() == (0 if end == "drain" else 1)
        assert ("rank 1 has been silent" in worker.output) == (end == "step timeout")
        eventually(lambda: has_ended(rank), "the frozen rank has ended")


@pytest.mark.wide
def test_sigterm_to_all_ranks_lets_a_request_finish(tiny):
    with workers(tiny("gemma3"), ("generation", 2, 8)) as [worker], ThreadPoolExecutor(1) as threads:
        [rank] = psutil.Process(worker.pid).children()
        with frozen(rank):
            result = threads.submit(generate, worker, None, [1, 2])
            eventually(lambda: active_blocks(worker.url), "the step has begun")
            rank.terminate()
            worker.terminate()
            worker.wait_for("draining")
        answer, _ = result.result()
        assert len(answer.tokens) == 4
        assert_right(tiny("gemma3"), [1, 2], answer)
        assert worker.wait() == 0
        eventually(lambda: has_ended(rank), "the rank has ended")


@pytest.mark.wide
def test_more_ranks_than_kv_heads_keep_their_blocks_in_every_tier(tiny, tmp_path):
    tiers = ["--kv-cache-size=64KiB", "--host-cache-size=256KiB", "--disk-cache-size=8MiB"]
    with workers(tiny("qwen2"), ("generation", 4, 8, *tiers, f"--disk-cache-path={tmp_path}")) as [worker]:
        prompts = [random_prompt(90, seed) for seed in range(8)]
        answers = [generate(worker, None, prompt, 1)[0] for prompt in prompts]
        for prompt, answer in list(zip(prompts, answers, strict=True))[::-1]:
            assert_right(tiny("qwen2"), prompt, answer)
            assert generate(worker, None, prompt, 1)[0] == answer
        values = metrics(worker.url)
        assert values["kv_reused_blocks_total", "host"] and values["kv_reused_blocks_total", "disk"]

        dead, *others = psutil.Process(worker.pid).children()
        for rank in others:
            rank.suspend()
        dead.kill()
        assert worker.wait() == 1
        eventually(lambda: all(map(has_ended, others)), "the frozen ranks have ended")


def heap_bytes(process):
    """Its resident memory but for mapped libraries, of which a forked process has touched fewer."""
    memory = process.memory_info()
    return memory.rss - memory.shared


@pytest.mark.wide
def test_gpt_neo_goes_from_two_ranks_to_one(tmp_path):
    (config := tmp_path / "transom.yaml").write_text("context:\n  tensor_parallel_size: 2\n")
    with served(GPT_NEO, "--dtype=float32", f"--config={config}") as service:
        [rank] = service.children["context"].children()
        assert not service.children["generation"].children()
        weight_bytes = 125_198_592 * 4
        assert heap_bytes(rank) < heap_bytes(service.children["generation"]) - 0.4 * weight_bytes
        # Ids from both halves of the vocabulary.
        prompt = [196 * token for token in random_prompt(400)]
        assert_right(GPT_NEO, prompt, service.answer(prompt, max_tokens=8))
        assert service.blocks_moved() == {"full": 13, "256": 9}


@pytest.mark.parametrize("command", ["serve", pytest.param("generation", marks=pytest.mark.wide), "plan"])
def test_a_size_that_does_not_divide_the_heads_is_refused_with_those_that_do(tiny, command):
    result = run_transom(command, tiny("gemma3"), "--port=0", "--tensor-parallel-size=3")
    assert result.returncode == 1
    assert result.stderr.count("4 query heads and 2 KV heads; these sizes would: 1, 2, 4") == 1
