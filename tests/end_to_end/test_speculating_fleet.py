"""Speculation in real processes, over UCX."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import random_prompt
from support.drafter_checkpoints import good_eagle3, predictable
from support.fleet import kill, served_fleet, urls_of
from support.hooks.sitecustomize import SLOW
from support.pair import Pair
from support.servers import TINY, active_blocks, metrics, served, started_apart
from support.waiting import eventually

pytestmark = pytest.mark.wide


@pytest.fixture(scope="module")
def target(tiny, tmp_path_factory):
    return predictable(tiny("gemma3"), tmp_path_factory.mktemp("target") / "model")


@pytest.fixture(scope="module")
def option(target, tmp_path_factory):
    head = good_eagle3(target, tmp_path_factory.mktemp("head") / "model")
    return f"--speculative-config={json.dumps({'method': 'eagle3', 'model': str(head), 'num_speculative_tokens': 3})}"


def draft_counts(url):
    values = metrics(url)
    return values["speculative_tokens_total", "accepted"], values["speculative_tokens_total", "rejected"]


def test_a_stream_keeps_its_bits_and_its_drafts_when_its_worker_is_killed(target, option):
    prompt = [SLOW, *random_prompt(30)]
    plain = Pair(target).answer(prompt, max_tokens=200)
    chunks = threading.Semaphore(0)

    def stream(fleet):
        tokens, logprobs = [], []
        for chunk in fleet.complete(prompt, 200, logprobs=0, stream=True):
            chunks.release()
            tokens += chunk.choices[0].token_ids or []
            logprobs += chunk.choices[0].logprobs.token_logprobs if chunk.choices[0].logprobs else []
        return tokens, logprobs

    with served_fleet(target, option) as fleet, ThreadPoolExecutor(1) as thread:
        answer = thread.submit(stream, fleet)
        assert all(chunks.acquire(timeout=60) for _ in range(3))
        urls = urls_of(fleet, "generation")
        doomed = eventually(lambda: next(filter(active_blocks, urls), None), "a worker is busy")
        kill(fleet, doomed)
        assert answer.result() == (plain.tokens, plain.logprobs)
        assert metrics(fleet.url)["failovers_total",] == 1
        [survivor] = set(urls) - {doomed}
        assert all(draft_counts(survivor))
        assert metrics(survivor)["kv_transfer_blocks_total", "draft-full"]


def test_streams_take_turns_with_their_drafts_in_a_pipeline(target, option):
    prompts = [random_prompt(length) for length in (2, 20, 41)]
    plain = Pair(target)
    with served(target, *TINY, "--pipeline-parallel-size=2", option) as service, ThreadPoolExecutor() as threads:
        answers = list(threads.map(lambda prompt: service.answer(prompt, 40), prompts))
        assert answers == [plain.answer(prompt, max_tokens=40) for prompt in prompts]
        accepted, rejected = draft_counts(service.worker_url("generation"))
        assert accepted > 20 and rejected
        assert not service.failures()


@pytest.mark.parametrize("context_has_head", [True, False], ids=["travels", "is zeroed"])
def test_a_heads_kv_between_stages_and_tensor_ranks(target, option, context_has_head):
    layouts = {
        "context": ["--pipeline-parallel-size=2", *[option] * context_has_head],
        "generation": ["--tensor-parallel-size=2", "--tokens-per-block=8", option],
    }
    prompt = random_prompt(41)
    with started_apart(target, *TINY, role_options=layouts) as service:
        assert service.answer(prompt, 40).tokens == Pair(target).answer(prompt, max_tokens=40).tokens
        generation = service.worker_url("generation")
        assert metrics(generation)["kv_transfer_blocks_total", "full"] == 5
        assert metrics(generation)["kv_transfer_blocks_total", "draft-full"] == (5 if context_has_head else 0)
        assert all(draft_counts(generation))
        assert not service.failures()
