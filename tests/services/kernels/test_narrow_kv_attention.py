"""`store` and attention on pools of 8-bit KV: each backend against the torch backend."""

from dataclasses import replace

import pytest
import torch

from support import kernel_cases as cases
from support.cpu_on_tensors import CpuOnTensors
from support.interpreted_bfloat16 import teach_bfloat16
from transom.services.kernels.quantization import kv_rows
from transom.services.kernels.torch.backend import TorchBackend
from transom.services.kernels.triton.backend import TritonBackend, chip_of

CPU = torch.device("cpu")
ELEMENTS = ("fp8", "int8")
STATIC_SCALES = (0.004, 0.03)  # The keys' is so small that some saturate.


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


def narrow(name, element, scales=None):
    return replace((cases.SHAPES | cases.VARIANTS)[name], kv_element=element, kv_scales=scales)


@pytest.mark.parametrize("name", ["uneven-sizes", "latent"])
@pytest.mark.parametrize(("element", "scales"), [("int8", None), ("fp8", None), ("fp8", STATIC_SCALES)])
def test_the_reference_stores_the_encoded_rows_of_a_wide_pool_and_attends_to_their_values(name, element, scales):
    backend = TorchBackend(CPU, torch.float32)
    shape = narrow(name, element, scales)
    layer, batch, pool = cases.paged_inputs(shape, [(0, 9)], backend)
    wide_layer = replace(layer, kv_format=None, kv_scales=None)
    wide_pool = kv_rows.decode(pool, layer.kv_format)
    qkv = cases.random(backend, 9, (shape.query_heads + shape.sides * shape.kv_heads) * shape.head_size)
    queries = backend.store(qkv, layer, batch, pool)
    assert backend.store(qkv, wide_layer, batch, wide_pool).equal(queries)
    for side in range(shape.sides):
        values, rows = wide_pool[:, :, :, side], pool[:, :, :, side]
        is_written = ~values[..., 0].isnan()
        assert is_written.sum() == 9 * shape.kv_heads
        assert rows[is_written].equal(kv_rows.encode(values[is_written], layer.kv_format, scales and scales[side]))
    expected = backend.attend(queries, wide_layer, batch, kv_rows.decode(pool, layer.kv_format))
    cases.assert_close(backend.attend(queries, layer, batch, pool), expected)


@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("name", cases.SHAPES | cases.VARIANTS)
def test_the_cpu_backend_matches_torch(name, element):
    cases.check_store_and_attend(CpuOnTensors(), narrow(name, element))


@pytest.mark.parametrize("name", ["sinks", "latent"])
def test_the_cpu_backend_uses_a_checkpoints_scales(name):
    cases.check_store_and_attend(CpuOnTensors(), narrow(name, "fp8", STATIC_SCALES))


def triton(dtype):
    return TritonBackend(CPU, dtype, chip_of(CPU))


@pytest.mark.parametrize(
    ("name", "element", "dtype", "scales"),
    [
        ("sinks", "fp8", torch.bfloat16, None),
        ("latent", "int8", torch.float16, None),
        wide("uneven-sizes", "fp8", torch.float16, STATIC_SCALES),
        wide("full", "int8", torch.bfloat16, None),
        wide("narrow-window", "fp8", torch.float16, None),
        wide("wide-window", "int8", torch.float32, None),
        wide("latent", "fp8", torch.float32, None),
        wide("partial-rope", "int8", torch.float16, None),
        wide("long-chunks", "fp8", torch.float16, None),
        wide("keys-as-values", "int8", torch.float16, None),
        wide("shared-kv", "fp8", torch.float16, None),
        wide("small-images", "int8", torch.float16, None),
    ],
    ids=str,
)
def test_triton_matches_torch(monkeypatch, name, element, dtype, scales):
    """Each dtype widens the codes in its own way. The chunk's keys fill tiles with a mask and without."""
    teach_bfloat16(monkeypatch)
    spans = [(0, 1), (299, 300), (190, 195)]
    cases.check_store_and_attend(triton(dtype), narrow(name, element, scales), spans)


@pytest.mark.parametrize("element", ["int8", wide("fp8")])
def test_triton_expands_narrow_latents(element):
    cases.check_expanded(triton(torch.float16), narrow("latent", element), spans=[(7, 8), (20, 24)])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("shape", [cases.Shape(1, 8, 22, 4, None), cases.Shape(1, 1, 30, 4, None, latent_size=22)])
@pytest.mark.parametrize(("element", "scales"), [wide("int8", None), ("fp8", None), wide("fp8", STATIC_SCALES)])
def test_triton_writes_the_references_bytes(shape, element, scales):
    """Without RoPE, whose rounding differs. The rows have padding, and include zeros, huge values and NaN."""
    backend = triton(torch.float32)
    shape = replace(shape, rotary=False, kv_element=element, kv_scales=scales)
    layer, batch, pool = cases.paged_inputs(shape, [(0, 5)], backend)
    qkv = cases.random(backend, 5, (1 + shape.sides * shape.kv_heads) * shape.head_size)
    qkv[1] = 0
    qkv[2:, -20] = torch.tensor([-3e38, torch.nan, torch.inf])
    expected = pool.clone()
    cases.reference_for(backend).store(qkv, layer, batch, expected)
    backend.store(qkv, layer, batch, pool)
    assert pool.equal(expected)
