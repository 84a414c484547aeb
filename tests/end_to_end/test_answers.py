"""Answers through a real router, context worker and generation worker, against Hugging Face."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from support.checkpoints import ARCHITECTURES, GPT_NEO, SMOLLM, WINDOW, random_prompt
from support.reference import Answer, assert_right
from support.servers import TINY, metrics, served, started_apart


def test_every_prompt_length_is_right(tiny, service):
    before = service.blocks_moved()
    for length in range(1, 3 * WINDOW + 4 + 1):
        prompt = random_prompt(length)
        assert_right(tiny("gemma3"), prompt, service.answer(prompt))
    assert all(count > before[window] for window, count in service.blocks_moved().items())
    assert service.failures() == 0
    service.assert_clean()


# The shared service has covered gemma3. Each architecture meets both backends in tests/services/models/test_decoder.py.
@pytest.mark.wide
@pytest.mark.parametrize(("index", "name"), list(enumerate(ARCHITECTURES))[1:])
def test_each_architecture_is_right(tiny, index, name):
    backend = "torch" if index % 2 else "cpu"
    with started_apart(tiny(name), *TINY, f"--backend={backend}") as service:
        prompt = random_prompt(100)
        assert_right(tiny(name), prompt, service.answer(prompt, max_tokens=16))
        moved = service.blocks_moved()
        assert moved.items() <= {"10": 3, "full": 25}.items()
        assert moved
        assert service.failures() == 0


def test_an_answer_has_the_same_bits_alone_in_a_batch_and_without_a_context_worker(tiny, service):
    def ask(target, length):
        return target.answer(random_prompt(length), max_tokens=40, temperature=length % 2, top_p=0.9, seed=length)

    lengths = range(20, 28)
    alone = [ask(service, length) for length in lengths]
    with served(tiny("gemma3"), *TINY, "--context=0") as local, ThreadPoolExecutor(8) as threads:
        assert list(threads.map(ask, [service] * 8, lengths)) == alone
        assert list(threads.map(ask, [local] * 8, lengths)) == alone
        assert [worker["role"] for worker in local.workers()] == ["generation"]
        assert local.failures() == 0


@pytest.mark.wide
def test_gpt_neo_moves_only_in_window_blocks_and_rests_when_idle(service):
    libraries = service.children["generation"].memory_info().rss
    story = " ".join(f"On day {day} the ferry carried {day * 7 % 31} sheep across the sound." for day in range(150))
    prompt = AutoTokenizer.from_pretrained(GPT_NEO).encode(story)[:1500]
    block_bytes = 6 * 2 * 32 * 768 * 4
    with served(GPT_NEO, "--dtype=float32") as service:
        weight_bytes = 125_198_592 * 4
        for role in ("context", "generation"):
            beyond_libraries = service.children[role].memory_info().rss - libraries
            assert 0.7 * weight_bytes < beyond_libraries < 1.5 * weight_bytes

        answer = service.answer(prompt, max_tokens=16)
        assert len(prompt) == 1500
        assert_right(GPT_NEO, prompt, answer)
        assert service.blocks_moved() == {"full": 47, "256": 9}
        for role in ("context", "generation"):
            values = metrics(service.worker_url(role))
            assert values["kv_transfer_bytes_total", "256"] == 9 * block_bytes
            assert values["kv_transfer_saved_bytes_total", "window"] == (47 - 9) * block_bytes

        processes = service.children.values()
        before = [sum(process.cpu_times()[:2]) for process in processes]
        seconds = 3
        time.sleep(seconds)
        for process, start in zip(processes, before, strict=True):
            assert sum(process.cpu_times()[:2]) - start < 0.03 * seconds

    with served(GPT_NEO, "--dtype=float32", "--transfer-all-blocks") as service:
        assert service.answer(prompt, max_tokens=16) == answer
        assert service.blocks_moved() == {"full": 47, "256": 47}


def test_smollm_chats_as_it_does_in_transformers():
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    with served(SMOLLM, "--dtype=float32") as service:
        reply = service.client.chat.completions.create(
            model=SMOLLM, messages=messages, temperature=0, logprobs=True, extra_body={"return_token_ids": True}
        )
        [choice] = reply.choices
        assert_right(SMOLLM, prompt, Answer(choice.token_ids, [entry.logprob for entry in choice.logprobs.content]))
        assert (choice.finish_reason, choice.token_ids[-1]) == ("stop", tokenizer.eos_token_id)
        assert choice.message.content == tokenizer.decode(choice.token_ids[:-1])
        assert reply.usage.prompt_tokens == len(prompt)
        assert service.blocks_moved() == {"full": 2}
