"""Whole workers whose KV cache has 8 bits: their answers, their tiers, and their size."""

import json
from statistics import median

import pytest
import torch
from transformers import AutoTokenizer, DynamicCache

from support.checkpoints import SMOLLM, random_prompt
from support.pair import Pair, Side
from support.reference import reference_logprobs, reference_model
from support.servers import TINY, served
from transom.kvcache import KvFormat, Layout, Tier
from transom.proto.generate import PromptScores
from transom.services.cli.plan import print_plan
from transom.services.engine.offload.disk import DiskStore
from transom.services.engine.options import WorkerOptions
from transom.services.kernels.quantization import kv_rows
from transom.services.server.options import ServerOptions

PROMPTS = [random_prompt(42, seed) for seed in range(6)]
PAGE_BYTES = 2 * 2 * 4 * (24 + 4)  # of gemma2: heads, K and V, tokens, and a row
PROSE = (
    "The ferry left the island at six, before the bakery had opened, and so the only breakfast on board was what "
    "people had thought to bring. Marta had brought nothing. She sat by the window with her survey maps on her knees "
    "and watched the lighthouse shrink. For three summers she had measured the dunes on the northern shore, and each "
    "year they had moved about four metres to the east. At that rate they would reach the school in her lifetime. The "
    "council wanted a wall, which would cost more than the school had. She wanted grass: its roots hold the sand, it "
    "grows faster the more it is buried, and children can plant it. Nobody had ever won an election with grass, the "
    "mayor had told her, quite kindly. A man across the aisle noticed her looking at his sandwich and offered her "
    "half. He turned out to repair church organs, and he explained for most of the crossing why damp ruins leather "
    "bellows, how a pipe is tuned with a small brass cone, and which of the mainland's priests paid on time. By the "
    "time the harbour cranes came out of the mist, she had rewritten the first page of her report in her head, and it "
    "began with the price of the wall."
)


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


def mean_change(model, prompt, tokens, logprobs):
    """Compare the tokens' log-probabilities with those that wide KV gives them."""
    expected = reference_logprobs(model, prompt, tokens).gather(1, torch.tensor(tokens)[:, None])[:, 0]
    return (expected - torch.tensor(logprobs)).abs().mean().item()


def logprobs_with_rounded_kv(monkeypatch, model, prompt, tokens, kv_format):
    """Run the reference with a cache that rounds. With MLA its two sides are the latent and the rotary part."""

    def rounded(rows):
        return kv_rows.decode(kv_rows.encode(rows, kv_format), kv_format)

    def update(_, keys, values, *_arguments, **_options):
        if kv_format.wide_tail:
            return rounded(torch.cat([keys, values], dim=-1)).tensor_split([kv_format.codes], dim=-1)
        return rounded(keys), rounded(values)

    monkeypatch.setattr(DynamicCache, "update", update)
    with torch.inference_mode():
        logits = reference_model(str(model))(torch.tensor([prompt + tokens[:-1]]), use_cache=True).logits
    return logits[0, len(prompt) - 1 :].log_softmax(-1)[range(len(tokens)), tokens]


def reused_and_answers(pair, prompts):
    clients = []
    for prompt in prompts:
        clients.append(pair.submit(prompt, max_tokens=2, remote=False))
        pair.run()
    pair.assert_clean()
    return [client.outputs[0].reused_tokens for client in clients], [client.answer for client in clients]


@pytest.mark.parametrize(
    ("name", "element", "backend"),
    [
        ("gpt-oss", "fp8", "torch"),
        ("deepseek-v3", "int8", "cpu"),
        wide("gemma2", "int8", "torch"),
        wide("qwen3", "fp8", "cpu"),
        wide("deepseek-v3", "fp8", "triton"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")  # The interpreter meets unseen slots' NaN.
def test_an_answer_is_the_references_with_its_kv_rounded(tiny, monkeypatch, name, element, backend):
    """Sums in another order now and then move an element to the next code, so most answers agree but not all."""
    model = tiny(name)
    pair = Pair(model, backend=backend, kv_cache_dtype=element, max_batch_size=1)
    kv_format = pair.generation.engine.layout.groups[0].kv_format
    errors, changes = [], []
    for seed in range(3 if backend == "triton" else 9):
        prompt = random_prompt(4, seed)
        answer = pair.answer(prompt, max_tokens=2)
        expected = logprobs_with_rounded_kv(monkeypatch, model, prompt, answer.tokens, kv_format)
        errors.append((expected - torch.tensor(answer.logprobs)).abs().max().item())
        changes.append(mean_change(model, prompt, *answer))
    assert all(pair.blocks_moved)
    assert median(errors) < 1e-4 < median(changes)


@pytest.mark.parametrize(("name", "element"), [("gemma3", "fp8"), wide("deepseek-v3", "int8")])
def test_the_cpu_backends_answer_has_the_same_bits_however_it_was_computed(tiny, name, element):
    requests = [{"prompt": random_prompt(length), "max_tokens": 12} for length in (1, 17, 65, 130)]
    common = {"backend": "cpu", "kv_cache_dtype": element}

    def together(remote, **options):
        pair = Pair(tiny(name), **common, **options)
        clients = [pair.submit(**request, remote=remote) for request in requests]
        pair.run()
        return [client.answer for client in clients], pair

    pair = Pair(tiny(name), **common)
    alone = [pair.answer(**request, remote=False) for request in requests]
    assert together(remote=True, max_num_tokens=13, tokens_per_block=16, threads=2)[0] == alone
    layout = pair.generation.engine.layout
    answers, tight = together(remote=False, kv_cache_size=layout.peak_pages(160) * layout.page_bytes)
    assert answers == alone
    has_used_scratch = any((step.batch.page_table < 0).any() for step in tight.generation.steps)
    assert has_used_scratch == (name == "gemma3")


def with_disk(model, folder, element, **options):
    sizes = {"kv_cache_size": 30 * PAGE_BYTES, "disk_cache_size": "1MiB"}
    return Pair(model, backend="cpu", kv_cache_dtype=element, disk_cache_path=folder, **sizes | options)


@pytest.mark.parametrize("element", ["fp8", wide("int8")])
def test_blocks_come_back_from_the_host_and_the_disk_unchanged(tiny, tmp_path, element):
    pair = with_disk(tiny("gemma2"), tmp_path, element, host_cache_size=40 * PAGE_BYTES)
    assert pair.generation.engine.layout.page_bytes == PAGE_BYTES
    reused, answers = reused_and_answers(pair, PROMPTS)
    assert not any(reused)
    assert reused_and_answers(pair, PROMPTS[::-1]) == ([41] * len(PROMPTS), answers[::-1])
    assert all(pair.generation.engine.cache.reused_blocks[tier] for tier in (Tier.HOST, Tier.DISK))


def test_a_disk_cache_serves_a_restart_with_its_own_format_and_no_other(tiny, tmp_path):
    def reused_after_start(element, prompts, **options):
        pair = with_disk(tiny("gemma2"), tmp_path, element, **options)
        reused, _ = reused_and_answers(pair, prompts)
        for side in (pair.context, pair.generation):
            side.runner.block_copier.disk._lock.close()
        return reused[0]

    assert reused_after_start("fp8", PROMPTS) == 0
    assert reused_after_start("int8", PROMPTS[:1]) == 0
    assert reused_after_start("auto", PROMPTS[:1], kv_cache_size="1MiB") == 0
    assert reused_after_start("fp8", PROMPTS[:1]) == 41


def test_pages_of_one_shape_and_different_formats_have_folders_of_their_own(tmp_path):
    layouts = [Layout([None], 1, 8, 2, 4, kv_format=KvFormat(element, 8)) for element in ("fp8", "int8")]
    layouts.append(Layout([None], 1, 12, 1, 4))
    assert len({layout.page_shape for layout in layouts}) == 1
    assert len({DiskStore(tmp_path, "context", b"model", layout).folder.parent for layout in layouts}) == 3


@pytest.mark.parametrize(
    ("fields", "cause"),
    [(("fp8", 64), "heads of 64, not 128"), (("int4", 128), "not 'int4'"), (("fp8", 128, 128), "wide tail of 128")],
)
def test_a_format_that_cannot_be_is_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        Layout([None], 1, 128, 2, 4, kv_format=KvFormat(*fields))


@pytest.mark.parametrize(("name", "token_bytes"), [("gemma2", 3 * 2 * 2 * 28), ("deepseek-v3", 3 * (40 + 2 * 8 + 4))])
def test_plan_gives_the_pool_that_a_worker_allocates(tiny, capsys, name, token_bytes):
    options = {"kv_cache_dtype": "int8", "kv_cache_size": 100_000, "tokens_per_block": 4, "backend": "torch"}
    print_plan(str(tiny(name)), ServerOptions(), WorkerOptions(**options), lengths=(9,), as_json=True)
    plan = json.loads(capsys.readouterr().out)
    assert plan["lengths"][0]["transfer_bytes"] == 8 * token_bytes
    assert plan["kv_cache_bytes"] == Side(None, "generation", tiny(name), **options).runner.pool.nbytes


@pytest.mark.wide
def test_two_ranks_answer_as_one_does(tiny):
    name, element = "gemma2", "int8"
    prompt = random_prompt(30)
    alone = Pair(tiny(name), kv_cache_dtype=element).answer(prompt)
    with served(tiny(name), *TINY, f"--kv-cache-dtype={element}", "--tensor-parallel-size=2") as service:
        answer = service.answer(prompt)
        assert all(service.blocks_moved().values())
    assert answer.tokens == alone.tokens
    difference = (torch.tensor(answer.logprobs) - torch.tensor(alone.logprobs)).abs().mean()
    assert difference < mean_change(tiny(name), prompt, *alone) / 2


@pytest.mark.wide
@pytest.mark.parametrize("element", ["fp8", "int8"])
def test_smollms_logprobs_change_by_under_a_tenth(element):
    tokens = AutoTokenizer.from_pretrained(SMOLLM).encode(PROSE)
    pair = Pair(SMOLLM, kv_cache_dtype=element, kv_cache_size="8MiB")
    client = pair.submit(tokens, max_tokens=1, score_prompt=True)
    pair.run()
    scores = [token.logprob for each in client.outputs if isinstance(each, PromptScores) for token in each.tokens]
    assert mean_change(SMOLLM, tokens[:1], tokens[1:], scores) < 0.1
