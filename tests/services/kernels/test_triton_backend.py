"""The Triton kernels without a GPU: run by the interpreter, and compiled for real chips."""

from dataclasses import replace

import pytest
import torch

from gpu_check import lora
from gpu_check.kernels import check_flagship_kernels, check_kernels, check_variants
from gpu_check.quantized import check_products
from gpu_check.sampling import check_sampling
from gpu_check.setting import Setting
from gpu_check.stripes import check_dense_stripes
from support import kernel_cases as cases
from support.checkpoints import LARGE, random_prompt
from support.compile_ahead import compiled_kernels
from support.launches import note_launches
from support.pair import Pair
from support.reference import assert_right
from support.servers import TINY, served
from transom import TransomError
from transom.services.engine.startup.devices import choose_backend
from transom.services.kernels.triton import decode
from transom.services.kernels.triton.backend import TritonBackend, chip_of
from transom.services.kernels.triton.tiles import Chip
from transom.services.models.config import read_spec
from transom.services.models.layers.mixers import mla
from transom.transceiver.cache_specs import KvSpec

CPU = torch.device("cpu")
KERNELS = {"norm", "activate", "gate", "add", "store", "prefill", "decode", "combine", "multiply_runs"}
KERNELS |= {"rotate_tails", "gather", "attend_slice", "truncate_rows", "sum_blocks", "draw_tokens"}
KERNELS |= {"multiply_packed", "unpack_rows", "choose_experts", "sort_pairs", "spread_tokens", "sum_outputs"}
KERNELS |= {"expand_and_project", "collapse_streams", "look_up_experts", "sum_squares", "normalize_by"}
KERNELS |= {"merge_stripes", "shrink", "expand"}
FP8_KERNELS = {"multiply_fp8", "round_tokens"}
BUFFERS = {"bfloat16": 2, "float32": 1}  # the fewest tiles of keys that a decode may have in shared memory
# Between them these have windows, norms, a soft cap, sinks, MLA, and sizes that are no power of two.
QUICK_SHAPES = ("uneven-sizes", "sinks", "latent")
QUICK_VARIANTS = ("short-chunks", "small-images")


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


# The interpreter's bfloat16 products are wrong.
@pytest.fixture(params=[wide(torch.float32), torch.float16], ids=str)
def triton(request):
    return TritonBackend(CPU, request.param, chip_of(CPU))


@pytest.mark.parametrize("name", [name if name in QUICK_SHAPES else wide(name) for name in cases.SHAPES])
def test_store_and_attention_match_torch(triton, name):
    cases.check_store_and_attend(triton, cases.SHAPES[name])


@pytest.mark.parametrize("name", [name if name in QUICK_VARIANTS else wide(name) for name in cases.VARIANTS])
def test_the_variants_of_attention_match_torch(name):
    backend = TritonBackend(CPU, torch.float16, chip_of(CPU))
    shape = cases.VARIANTS[name]
    cases.check_store_and_attend(backend, shape, cases.few_spans(shape))


def test_a_long_chunk_is_split_across_programs():
    backend = TritonBackend(CPU, torch.float32, Chip(227 << 10, processors=20))
    cases.check_store_and_attend(backend, cases.Shape(2, 1, 32, 16, 700, is_chunked=True), cases.LOPSIDED)


@pytest.mark.parametrize("window", [wide(None), 700])
def test_a_long_context_is_split_across_programs(window):
    backend = TritonBackend(CPU, torch.float32, Chip(227 << 10, processors=20))
    cases.check_store_and_attend(backend, cases.Shape(20, 1, 32, 16, window, has_sinks=True), cases.LOPSIDED)


@pytest.mark.parametrize("short_ones", [20, wide(300)])
def test_a_long_context_is_split_even_in_a_batch_that_fills_the_chip(monkeypatch, short_ones):
    splits_of = []
    monkeypatch.setattr(decode.combine, "pre_run_hooks", [lambda out, sinks, partial, _: splits_of.append(partial[2])])
    backend = TritonBackend(CPU, torch.float16, Chip(227 << 10, processors=4))
    spans = [(5, 6)] * short_ones + [(4000, 4001), (70, 71)]
    cases.check_store_and_attend(backend, cases.Shape(1, 1, 32, 64, None), spans)
    *short, long, last = splits_of[0][:, 1].tolist()
    assert {*short, last} == {1} and long > 1


def test_deepseeks_mla_is_decoded_in_tiles_of_heads(triton):
    cases.check_store_and_attend(triton, cases.DEEPSEEK, spans=[(40, 41), (3, 4)])


@pytest.mark.parametrize("keys_in_a_slice", [100, wide(2048)])
def test_expanded_mla_matches_the_absorbed_form(triton, monkeypatch, keys_in_a_slice):
    monkeypatch.setattr("transom.services.kernels.triton.backend._KEYS_IN_A_SLICE", keys_in_a_slice)
    cases.check_expanded(triton, cases.SHAPES["latent"], spans=[(70, 71), (0, 140), (8, 9), (95, 125)])


@pytest.mark.parametrize(
    ("spans", "is_expanded"),
    [
        ([], False),
        ([(0, 2048)], True),
        ([(100_000, 100_256)], True),
        ([(0, 100)], False),
        ([(0, 600), (100_000, 100_010)], False),
    ],
)
def test_deepseek_expands_long_chunks_only(tiny, spans, is_expanded):
    spec = replace(
        read_spec(tiny("deepseek-v3")).decoder.attentions[0],
        latent_size=512,
        rope_size=64,
        nope_size=128,
        value_size=128,
    )
    assert mla.is_cheaper_expanded(spec, tuple(spans)) == is_expanded


@pytest.mark.wide
def test_a_prompt_is_expanded_beside_a_decode(tiny, monkeypatch):
    decodes_beside = []
    attend_expanded = TritonBackend.attend_expanded

    def attend_and_note(*arguments):
        decodes_beside.append(arguments[-2].decodes)
        return attend_expanded(*arguments)

    monkeypatch.setattr(mla, "LEAST_MEAN_CHUNK_TO_EXPAND", 8)
    monkeypatch.setattr(TritonBackend, "attend_expanded", attend_and_note)
    pair = Pair(tiny("deepseek-v3"), backend="triton", max_batch_size=2)
    first = pair.submit(random_prompt(12), max_tokens=5)
    pair.run(until=lambda: first.outputs)
    second = pair.submit(random_prompt(15), max_tokens=1, remote=False)
    pair.run()
    for client in (first, second):
        assert_right(tiny("deepseek-v3"), client.prompt, client.answer)
    assert set(decodes_beside) == {0, 1}


@pytest.mark.parametrize("has_bias", [False, True])
def test_runs_of_rows_meet_their_own_matrices(triton, has_bias):
    cases.check_runs(triton, has_bias)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # for the token of NaN
@pytest.mark.parametrize("name", [wide("gpt-oss"), "deepseek-v2", wide("deepseek-v3"), "llama-4"])
def test_tokens_reach_their_experts_and_come_back(triton, monkeypatch, name):
    monkeypatch.setattr("transom.services.kernels.triton.moe._PAIRS_AT_ONCE", 16)
    cases.check_moe(triton, *cases.ROUTINGS[name], tokens=5)


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_token_has_22_of_512_experts():
    cases.check_moe(TritonBackend(CPU, torch.float16, chip_of(CPU)), *cases.ROUTINGS["nemotron-3"], tokens=2, width=8)


@pytest.mark.wide
@pytest.mark.parametrize("name", LARGE)
def test_moe_sinks_and_mla_are_right_in_a_whole_request(tiny, name):
    pair, prompt = Pair(tiny(name), backend="triton", max_batch_size=1), random_prompt(14)
    assert_right(tiny(name), prompt, pair.answer(prompt, max_tokens=2))
    assert all(pair.blocks_moved)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_norms_and_activations_match_torch(triton):
    for case in cases.ROW_CASES:
        cases.check_norm(triton, *case)
        cases.check_activation(triton, *case)
    cases.check_elementwise(triton, 1100)


@pytest.mark.parametrize(
    ("capability", "dtype", "groups"),
    [
        (90, "bfloat16", ["rows", "sampling", "64"]),
        wide(90, "bfloat16", []),
        wide(80, "bfloat16", []),
        wide(90, "float32", []),
        wide(80, "float32", []),
    ],
    ids=str,
)
def test_every_kernel_compiles_within_the_chips_shared_memory_and_registers(capability, dtype, groups):
    kernels = compiled_kernels("compile_ahead", capability, dtype, groups)
    has_fp8 = (capability, dtype) == (90, "bfloat16")
    assert groups or {kernel["name"] for kernel in kernels} == KERNELS | (FP8_KERNELS if has_fp8 else set())
    assert not [kernel for kernel in kernels if kernel["name"] == "decode" and kernel["buffers"] < BUFFERS[dtype]]
    for kernel in kernels:
        if kernel["name"] in ("multiply_packed", "multiply_fp8") and dtype == "bfloat16":
            assert not (kernel["waits_for_loads"] or kernel["unpacks_through_memory"] or kernel["serializes_wgmma"])
            assert kernel["uses_fp8_wgmma"] == (kernel["name"] == "multiply_fp8")


@pytest.mark.wide
def test_gpu_check_launches_every_kernel(tmp_path, monkeypatch):
    launched = note_launches(monkeypatch)
    check_kernels(Setting(tmp_path, is_small=True))
    check_variants(Setting(tmp_path, is_small=True))
    check_flagship_kernels(Setting(tmp_path, is_small=True))
    check_dense_stripes(Setting(tmp_path, is_small=True))
    check_sampling(Setting(tmp_path, is_small=True))
    check_products(Setting(tmp_path, is_small=True))
    lora.check_kernels(Setting(tmp_path, is_small=True))
    assert launched == KERNELS | FP8_KERNELS


@pytest.mark.wide
def test_a_whole_request_is_right(tiny):
    with served(tiny("gemma2"), *TINY, "--backend=triton", "--device=cpu", "--max-num-tokens=16") as service:
        prompt = random_prompt(30)
        assert_right(tiny("gemma2"), prompt, service.answer(prompt))
        assert service.blocks_moved() == {"10": 3, "full": 8}


@pytest.mark.parametrize(
    ("name", "context", "generation"), [("qwen3", "triton", "cpu"), wide("gpt-neo", "cpu", "triton")]
)
def test_workers_with_different_backends_pair(tiny, name, context, generation):
    pair, prompt = Pair(tiny(name), {"backend": context}, {"backend": generation}), random_prompt(19)
    assert_right(tiny(name), prompt, pair.answer(prompt, max_tokens=2))
    assert all(pair.blocks_moved)


def test_triton_is_the_default_on_a_gpu():
    assert choose_backend("auto", torch.device("cuda", 0), torch.bfloat16, [KvSpec(1, 256)]) == "triton"


@pytest.mark.parametrize(
    ("dtype", "head_size", "cause"), [(torch.bfloat16, 64, "bfloat16"), (torch.float32, 514, "up to 512, not 514")]
)
def test_what_triton_cannot_run_is_refused(dtype, head_size, cause):
    with pytest.raises(TransomError, match=cause):
        choose_backend("triton", CPU, dtype, [None, KvSpec(1, 8), KvSpec(1, head_size)])
