"""The sparse Triton kernels without a GPU: run by the interpreter, and compiled for real chips."""

from dataclasses import replace

import pytest
import torch

from gpu_check.setting import Setting
from gpu_check.sparse import check_kernels
from support import kernel_cases
from support import sparse_cases as cases
from support.compile_ahead import compiled_kernels
from support.interpreted_bfloat16 import teach_bfloat16
from support.launches import note_launches
from transom.services.kernels.triton import decode
from transom.services.kernels.triton.backend import TritonBackend, chip_of
from transom.services.kernels.triton.sparse import launch, top_k
from transom.services.kernels.triton.tiles import Chip

CPU = torch.device("cpu")
LARGE_CHIP = Chip(227 << 10, processors=20, has_wgmma=True)
PIPELINED = {"score_decodes", "score_chunks", "decode_sparse", "prefill_sparse"}
KERNELS = PIPELINED | {"store", "rotate_tails", "compress", "choose_entries", "combine"}


def names(all_cases, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.wide) for name in all_cases]


def triton(dtype=torch.float16, chip=None):
    return TritonBackend(CPU, dtype, chip or chip_of(CPU))


@pytest.fixture
def few_lanes(monkeypatch):
    """Then short contexts fill the top-k's lanes several times over, as long ones do on a GPU."""
    monkeypatch.setattr(launch, "_LANES", 32)


def test_rotations_match_torch():
    cases.check_rotations(triton(), spans=[(7, 9)])


@pytest.mark.parametrize("name", names(kernel_cases.LATENT_VARIANTS, "normed-window", "indexer-int8"))
def test_windows_and_indexer_keys_are_stored_as_torch_does(name):
    kernel_cases.check_store(triton(), kernel_cases.LATENT_VARIANTS[name], [(20, 21), (7, 9)])


@pytest.mark.parametrize("name", names(cases.COMPRESSIONS, "rate-3-in-blocks-of-4"))
def test_compressors_match_torch(name):
    cases.check_compress(triton(), cases.COMPRESSIONS[name], cases.FEW)


@pytest.mark.wide
@pytest.mark.parametrize("has_drafts", [False, True])
def test_a_compressor_keeps_nothing_in_scratch(has_drafts):
    """So drafts pass only if they read the rows before them from the step, as they must where programs run at once."""
    cases.check_compress(triton(torch.float32), cases.COMPRESSIONS["overlap"], [(6, 29)], has_drafts)


@pytest.mark.parametrize("name", names(cases.SELECTIONS, "ties"))
def test_indexers_choose_as_torch_does(few_lanes, name):
    cases.check_select(triton(), cases.SELECTIONS[name], [(71, 72), (198, 199), (0, 2), (142, 145)])


@pytest.mark.wide
@pytest.mark.parametrize("count", [13, 16, 37])
def test_a_top_k_may_fill_the_lanes_or_outnumber_them(monkeypatch, count):
    monkeypatch.setattr(launch, "_LANES", 16)
    cases.check_select(triton(), replace(cases.SELECTIONS["ties"], top_k=count), [(19, 20), (37, 38), (99, 100)])


@pytest.mark.wide
def test_a_step_is_scored_in_bands_that_fit_the_scratch(few_lanes, monkeypatch):
    bands = []
    monkeypatch.setattr(launch, "SCRATCH_BYTES", 2 * 8 * 80)
    monkeypatch.setattr(top_k.choose_entries, "pre_run_hooks", [lambda *arguments, **_: bands.append(arguments[4])])
    spans = [(70, 71), (3, 4), (40, 41), (15, 18), (60, 62)]
    cases.check_select(triton(torch.float32), cases.SELECTIONS["every-token"], spans)
    assert bands == [0, 2, 3, 5, 7]


@pytest.mark.wide
def test_long_contexts_are_scored_by_several_programs():
    cases.check_select(triton(chip=LARGE_CHIP), cases.SELECTIONS["ties"], [*cases.LOPSIDED, (600, 602)])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scores_that_are_not_numbers_still_choose_entries_that_exist(few_lanes):
    """A worker warms up on a pool that holds anything, and attention does not check the numbers that it is given."""
    backend, case = triton(), cases.SELECTIONS["every-token"]
    arguments, _ = cases.select_inputs(backend, case, [(39, 40)])
    arguments[1].fill_(torch.nan)
    [chosen] = backend.sparse.select(*arguments).tolist()
    assert len(set(chosen) & set(range(40))) == case.top_k


@pytest.mark.parametrize("name", names(cases.ATTENDINGS, "chosen-and-window"))
def test_attention_matches_torch(name):
    cases.check_attend(triton(), cases.ATTENDINGS[name], [(0, 1), (198, 199), (0, 3), (142, 145)])


@pytest.mark.wide
@pytest.mark.parametrize(("name", "dtype"), [("all-and-window", torch.float32), ("fp8-all", torch.bfloat16)], ids=str)
def test_tokens_that_see_the_same_rows_share_a_tile(monkeypatch, name, dtype):
    teach_bfloat16(monkeypatch)
    cases.check_attend(triton(dtype, LARGE_CHIP), cases.ATTENDINGS[name], [(3, 4), (5, 42)])


@pytest.mark.wide
@pytest.mark.parametrize("top_k", [None, 200])
def test_a_decodes_rows_are_split_across_programs(monkeypatch, top_k):
    splits_of = []
    monkeypatch.setattr(decode.combine, "pre_run_hooks", [lambda out, sinks, partial, _: splits_of.append(partial[2])])
    case = replace(cases.ATTENDINGS["chosen-and-window"], top_k=top_k, window=100)
    cases.check_attend(triton(chip=LARGE_CHIP), case, [(3, 4), (900, 901)])
    short, long = splits_of[0][:, 1].tolist()
    assert short == 1 and long > 2


@pytest.mark.wide
def test_gpu_check_launches_every_kernel(tmp_path, monkeypatch):
    launched = note_launches(monkeypatch)
    check_kernels(Setting(tmp_path, is_small=True))
    assert launched == KERNELS


@pytest.mark.wide
@pytest.mark.parametrize(
    ("capability", "dtype", "groups"),
    [
        (90, "bfloat16", ["attend:v3.2:16", "attend:v4-rate-4:8", "attend:v4-rate-128:8:int8"]),
        (80, "bfloat16", ["attend:v3.2", "attend:v4-rate-4", "select:v4:fp8", "compress:v4-rate-4:fp8"]),
        (90, "float32", ["attend:v4-rate-4", "attend:v4-rate-128:8:fp8", "select:v3.2:top-20000"]),
        (90, "bfloat16", ["attend:v3.2:stripes-2", "attend:v4-rate-128:8:stripes-32"]),
    ],
    ids=str,
)
def test_the_kernels_compile_once_and_without_spills(capability, dtype, groups):
    """`test_real_widths` compiles the whole heads of each family for sm_90."""
    kernels = compiled_kernels("compile_sparse", capability, dtype, groups)
    if dtype == "bfloat16":
        assert min(kernel["buffers"] for kernel in kernels if kernel["name"] in PIPELINED) >= 2
