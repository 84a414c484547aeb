"""The Triton kernels of a context rank, run by the interpreter. The tests of the other kernels compile them."""

from dataclasses import replace

import pytest
import torch

from gpu_check.setting import Setting
from gpu_check.sparse import SHORT_GLM
from gpu_check.stripes import check_sparse_stripes
from support import stripe_cases as cases
from support.checkpoints import build_checkpoint, random_prompt
from support.forked_ranks import answers_of
from support.kernel_cases import Shape, few_spans, reference_for
from support.launches import note_launches
from support.reference import assert_right
from support.sparse_cases import ATTENDINGS, attend_inputs
from transom.services.kernels.triton import decode
from transom.services.kernels.triton.backend import TritonBackend, chip_of
from transom.services.kernels.triton.sparse import attention_launch
from transom.services.kernels.triton.tiles import Chip

CPU = torch.device("cpu")
LARGE_CHIP = Chip(227 << 10, processors=20, has_wgmma=True)
# All but the first rank have no key of these.
FIRST_DECODE, FIRST_CHUNK = (0, 1), (0, 2)


def names(all_cases, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.wide) for name in all_cases]


def triton(chip=None):
    return TritonBackend(CPU, torch.float16, chip or chip_of(CPU))


@pytest.fixture
def splits(monkeypatch):
    """Gains each decode's first split and number of splits."""
    noted = []
    monkeypatch.setattr(decode.combine, "pre_run_hooks", [lambda out, sinks, partial, _: noted.append(partial[2])])
    return noted


@pytest.mark.parametrize("name", names(cases.STRIPED_SHAPES, "single-tokens", "sinks"))
def test_a_stripe_is_stored_and_attended_to_as_torch_does(name):
    shape, ranks = cases.STRIPED_SHAPES[name]
    spans = [FIRST_DECODE, *few_spans(shape), FIRST_CHUNK]
    cases.check_striped_attention(triton(), shape, ranks, spans, only_rank=ranks // 2)


@pytest.mark.parametrize("name", names(cases.STRIPED_ATTENDINGS, "chosen-latents", "all-and-window"))
def test_sparse_attention_to_a_stripe_matches_torch(monkeypatch, name):
    monkeypatch.setattr(attention_launch, "_CHOSEN_AT_ONCE", 16)
    case, ranks = cases.STRIPED_ATTENDINGS[name]
    spans = [FIRST_DECODE, (198, 199), FIRST_CHUNK, (142, 145)]
    cases.check_striped_sparse_attention(triton(), case, ranks, spans, only_rank=ranks // 2)


def test_the_merge_matches_torch():
    cases.check_merge(triton())
    cases.check_merge(triton(), ranks=2, heads=5, value_size=300)


@pytest.mark.wide
def test_a_long_stripe_is_split_across_programs(splits):
    shape = Shape(2, 1, 32, 16, 700, has_sinks=True)
    cases.check_striped_attention(triton(LARGE_CHIP), shape, 2, [FIRST_DECODE, (900, 901)], only_rank=1)
    short, long = splits[0][:, 1].tolist()
    assert short == 1 and long > 2


@pytest.mark.wide
@pytest.mark.parametrize("top_k", [None, 400])
def test_a_share_of_the_entries_is_split_across_programs(splits, top_k):
    case = replace(ATTENDINGS["chosen-and-window"], top_k=top_k, window=100)
    spans = [FIRST_DECODE, (1300, 1301), (5, 30)]
    cases.check_striped_sparse_attention(triton(LARGE_CHIP), case, 2, spans, only_rank=1)
    assert splits[0][1, 1] > 2


@pytest.mark.wide
@pytest.mark.parametrize("own", [0, 1, 300])
def test_a_rank_may_have_any_number_of_the_chosen_entries(splits, own):
    """Its splits are made for half of them."""
    backend, case = triton(LARGE_CHIP), replace(ATTENDINGS["chosen-latents"], top_k=300)
    stripe = cases.stripes_of(case.tokens_per_block, 2)[1]
    whole = attend_inputs(backend, case, [(899, 900)])
    queries, layer, chosen, batch, pools = cases.striped_sparse_inputs(whole, stripe)
    pools[-1].normal_()
    positions = torch.arange(900)
    is_own = positions % case.tokens_per_block >= stripe.tokens
    chosen[0] = torch.cat([positions[is_own][:own], positions[~is_own][: 300 - own]]).sort().values
    arguments = (queries, layer, chosen, batch, pools)
    expected = reference_for(backend).sparse.attend(*arguments)
    cases.assert_same_partial(backend.sparse.attend(*arguments), expected, backend.dtype)
    assert splits[0][0, 1] > 1


@pytest.mark.wide
def test_two_context_ranks_answer_rightly(tmp_path):
    model, prompt = build_checkpoint("glm-5", tmp_path, **SHORT_GLM), random_prompt(3)
    [answer] = answers_of(model, [prompt], 2, backend="triton", context_parallel_size=2, max_batch_size=1)
    assert_right(model, prompt, answer)


@pytest.mark.wide
def test_gpu_check_launches_every_sparse_kernel(tmp_path, monkeypatch):
    launched = note_launches(monkeypatch)
    check_sparse_stripes(Setting(tmp_path, is_small=True))
    assert launched == {"keep_own_entries", "decode_sparse", "combine", "prefill_sparse", "merge_stripes"}
