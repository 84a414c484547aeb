"""The scenarios that every family must pass. Each takes the folder of a tiny checkpoint with 256 positions.

A family's tests run them all with one function:

    @pytest.mark.parametrize(("name", "scenario"), family_cases(MODELS, quick=[("small", "reuse")]))
    def test_a_scenario(checkpoint, name, scenario):
        SCENARIOS[scenario](checkpoint(name))
"""

import warnings
from functools import partial

import pytest
import torch

from support.checkpoints import edited_copy, random_prompt, stored_tensors
from support.packers import quantized_copies, with_tensors
from support.pair import Pair
from support.reference import TOLERANCE, assert_right, reference_logprobs
from support.servers import TINY, started_apart
from transom import TransomError
from transom.proto.generate import PromptScores
from transom.services.kernels.torch import sparse as torch_sparse
from transom.services.models.config import read_spec

# No two of these, nor a tiny model's window or attention chunk, divide each other.
UNEVEN = {"tokens_per_block": 8, "max_num_tokens": 27}


def conversation(ask):
    """Send a cold prompt, then the same again, its next turn, and a branch from its middle. Returns the answers."""
    cold = random_prompt(77)
    answers = {"cold": (cold, ask(cold))}
    later = {
        "repeated": cold,
        "continued": cold + answers["cold"][1].tokens + random_prompt(37),
        "branched": cold[:45] + random_prompt(21),
    }
    return answers | {name: (prompt, ask(prompt)) for name, prompt in later.items()}


def check_reuse(model, backend, **sides):
    """`sides` has the options of `context` or `generation`, where they differ."""
    pair = Pair(model, backend=backend, **UNEVEN, **sides)
    reused = []

    def ask(prompt):
        client = pair.submit(prompt, max_tokens=9)
        pair.run()
        reused.append(client.outputs[0].reused_tokens)
        return client.answer

    for prompt, answer in conversation(ask).values():
        assert_right(model, prompt, answer)
    cold, repeated, continued, _ = reused
    assert cold == 0 and min(repeated, continued) >= 77 - UNEVEN["tokens_per_block"] - 1
    assert all(pair.blocks_moved) and not pair.failures
    pair.assert_clean()


def check_same_bits(model, dtype="float32"):
    """On the cpu backend: alone and batched, local and across the link, in any chunks, reused, and preempted."""
    options = {"backend": "cpu", "dtype": dtype}
    prompts = [random_prompt(length) for length in (1, 2, 17, 40, 65)]

    def together(prompts, **changes):
        pair = Pair(model, **options | changes)
        clients = [pair.submit(prompt, max_tokens=20) for prompt in prompts]
        pair.run()
        assert not pair.failures
        pair.assert_clean()
        return [client.answer for client in clients], pair

    local = Pair(model, **options)
    alone = [local.answer(prompt, max_tokens=20, remote=False) for prompt in prompts]
    assert together(prompts, **UNEVEN)[0] == alone

    layout = local.generation.engine.layout
    for pages in _tight_pools(layout):
        answers, tight = together(prompts, kv_cache_size=pages * layout.page_bytes)
        assert answers == alone
        if tight.generation.engine.scheduler.preemptions:
            break
    else:
        pytest.fail("no pool was tight enough for a preemption")
    if dtype == "float32":
        for prompt, answer in zip(prompts, answers, strict=True):
            assert_right(model, prompt, answer)

    turns = conversation(partial(Pair(model, **options | UNEVEN).answer, max_tokens=9)).values()
    for salt, (prompt, answer) in enumerate(turns):  # which keeps them from reusing each other's KV
        assert local.answer(prompt, max_tokens=9, remote=False, salt=bytes([salt])) == answer


def _tight_pools(layout):
    """Pages for the longest sequence alone, and for three short ones to start but not to finish.

    Where windows take most of the pages, those three do finish. So next come pools that are nearer the least.
    """
    least = layout.peak_pages(86)
    return [max(least, 3 * layout.peak_pages(12)), *range(least, least + 20, 5)]


def check_two_ranks(model, role):
    """Real processes, of which that of `role` has two ranks."""
    options = [*TINY, "--tokens-per-block=8", "--max-num-tokens=27"]
    with started_apart(model, *options, role_options={role: ["--tensor-parallel-size=2"]}) as service:
        for prompt, answer in conversation(partial(service.answer, max_tokens=9)).values():
            assert_right(model, prompt, answer)
        assert all(service.blocks_moved().values()) and not service.failures()


def check_narrow_kv(model):
    """8-bit KV changes an answer, but little, and in the same way on both sides of the link."""
    prompt = random_prompt(70)
    options = {"backend": "cpu", "kv_cache_dtype": "int8"} | UNEVEN
    pair = Pair(model, **options)
    answer = pair.answer(prompt, max_tokens=16)
    assert all(pair.blocks_moved)
    assert pair.answer(prompt, max_tokens=16, remote=False, salt=b"other") == answer
    expected = reference_logprobs(model, prompt, answer.tokens)[range(16), answer.tokens]
    assert 1e-5 < (expected - torch.tensor(answer.logprobs)).abs().median() < 0.05


def check_narrow_kv_with_an_indexer(model, folder, monkeypatch):
    """Rounding can swap tokens at the edge of the top-k, which changes a random model's answer by any amount.

    So the answer is compared where all tokens are chosen, and the choices by themselves.
    """
    check_narrow_kv(edited_copy(model, folder / "dense", index_topk=256))

    prompt = random_prompt(70)
    pair = Pair(model, backend="cpu", kv_cache_dtype="int8", **UNEVEN)
    assert pair.answer(prompt, max_tokens=16) == pair.answer(prompt, max_tokens=16, remote=False, salt=b"other")

    select = torch_sparse.select
    choices = []
    monkeypatch.setattr(torch_sparse, "select", lambda *arguments: choices.append(select(*arguments)) or choices[-1])

    def first_layers_choice(**options):
        pair = Pair(model, backend="torch", max_num_tokens=256, **options)
        choices.clear()
        pair.answer(prompt, max_tokens=1, remote=False)
        return {(token, entry) for token, row in enumerate(choices[0].tolist()) for entry in row if entry >= 0}

    wide = first_layers_choice()
    for element, most_swapped in (("int8", 0.02), ("fp8", 0.05)):
        assert 0 < len(wide - first_layers_choice(kv_cache_dtype=element)) < most_swapped * len(wide)


def check_triton(model):
    """Under the interpreter, which is slow. The last chunk is prefilled on the generation worker."""
    pair = Pair(model, backend="triton", max_batch_size=1, tokens_per_block=16, max_num_tokens=27)
    prompt = random_prompt(25)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # It meets unseen slots' NaN.
        assert_right(model, prompt, pair.answer(prompt, max_tokens=1))
        assert all(pair.blocks_moved)
        prompt += [5, 6, 7]
        assert_right(model, prompt, pair.answer(prompt, max_tokens=1, remote=False))


def check_scores(model):
    """Scoring a prompt needs every row of every layer, also while another sequence decodes."""
    pair = Pair(model, **UNEVEN)
    prompt = random_prompt(40)
    other = pair.submit(random_prompt(5), max_tokens=12, remote=False)
    scored = pair.submit(prompt, max_tokens=1, remote=False, score_prompt=True)
    pair.run()
    scores = [output for output in scored.outputs if isinstance(output, PromptScores)]
    logprobs = [token.logprob for output in scores for token in output.tokens]
    expected = reference_logprobs(model, prompt[:1], prompt[1:])[range(len(prompt) - 1), prompt[1:]]
    assert logprobs == pytest.approx(expected.tolist(), abs=TOLERANCE)
    assert_right(model, other.prompt, other.answer)


def check_twins(quantized, twin, backend):
    """A quantized checkpoint answers as its dequantized twin does. `support.packers` makes both."""
    prompt = random_prompt(40)
    assert_right(twin, prompt, Pair(quantized, backend=backend).answer(prompt))


def check_draft_layers_are_skipped(model, folder, **config_fields):
    """Layers for multi-token prediction follow the last one, and the config says how many."""
    layers = len(read_spec(model).decoder.layers)
    tensors = stored_tensors(model)
    drafts = {name.replace("layers.1.", f"layers.{layers}."): tensors[name] for name in tensors if "layers.1." in name}
    drafts = {name: torch.full_like(tensor, torch.nan) for name, tensor in drafts.items()}
    undeclared = with_tensors(model, folder / "undeclared", tensors | drafts)
    with pytest.raises(TransomError, match=rf"layers\.{layers}\..* has no place"):
        Pair(undeclared, backend="torch")
    declared = edited_copy(undeclared, folder / "declared", **config_fields)
    check_twins(declared, model, "torch")


def check_split_experts(model, folder, packer, backend, has_inputs_first=False):
    """Quantizers store stacked experts one by one. transformers reads no such files, so their twin is run here."""
    tensors = stored_tensors(model)
    for name in [name for name in tensors if ".experts." in name]:
        prefix, _, kind = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        stack = tensors.pop(name)
        for expert, matrix in enumerate(stack.mT if has_inputs_first else stack):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{prefix}.{expert}.{part}.weight"] = rows
    split = with_tensors(model, folder / "split", tensors)
    check_twins(split, model, backend)

    copies = quantized_copies(split, folder, packer)
    answer, expected = (Pair(copy, backend=backend).answer(random_prompt(40)) for copy in copies)
    assert answer.tokens == expected.tokens
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=TOLERANCE)


SCENARIOS = {
    "reuse": partial(check_reuse, backend="cpu"),
    "reuse-torch": partial(check_reuse, backend="torch"),
    "same-bits": check_same_bits,
    "context-ranks": partial(check_two_ranks, role="context"),
    "generation-ranks": partial(check_two_ranks, role="generation"),
    "scores": check_scores,
    "narrow-kv": check_narrow_kv,
    "triton": check_triton,
}


def family_cases(names, quick, without=()):
    """Every scenario for each of `names`, but for the pairs in `without`. Only the pairs in `quick` are not wide."""
    cases = [(name, scenario) for name in names for scenario in SCENARIOS]
    assert {*quick, *without} <= set(cases)
    wide = pytest.mark.wide
    return [pytest.param(*case, marks=[] if case in quick else wide) for case in cases if case not in without]
