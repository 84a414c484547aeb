"""The cpu backend's kernels one by one, against the torch backend's."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from support import kernel_cases as cases
from support.cpu_on_tensors import CpuOnTensors
from support.quantized_cases import FORMATS, random_weight
from transom.services.kernels.batch import flat_batch
from transom.services.kernels.cpu.backend import CpuBackend
from transom.services.kernels.cpu.cores import FixedCores


@pytest.mark.parametrize("name", cases.VARIANTS)
def test_store_and_attention_match_torch(name):
    cases.check_store_and_attend(CpuOnTensors(), cases.VARIANTS[name])


def test_activations_gates_and_sums_match_torch():
    backend = CpuOnTensors()
    for case in cases.ROW_CASES:
        cases.check_activation(backend, *case)
    cases.check_elementwise(backend, 70)


def attended(backend, shape, cuts):
    """Attend to one sequence whose tokens are all stored, in steps that end at the cuts."""
    reference = cases.reference_for(backend)
    layer, batch, pool = cases.paged_inputs(shape, [(0, cuts[-1])], backend)
    queries = reference.store(cases.random(backend, cuts[-1], shape.qkv_width), layer, batch, pool).contiguous()
    rows = []
    for start, end in zip([0, *cuts], cuts, strict=False):
        step = replace(
            batch,
            positions=batch.positions[start:end],
            query_starts=torch.tensor([0, end - start], dtype=torch.int32),
            visible_ends=None if batch.visible_ends is None else batch.visible_ends[start:end],
        )
        rows.append(backend.attend(queries[start:end], layer, step, pool))
    return torch.cat(rows)


@pytest.mark.parametrize("name", ["short-chunks", "long-chunks", "small-images", "images-beyond-the-window"])
def test_attention_has_the_same_bits_in_any_chunks(name):
    shape = cases.VARIANTS[name]
    whole = attended(CpuOnTensors(), shape, [300])
    assert attended(CpuOnTensors(threads=2), shape, [1, 2, 30, 57, 140, 281, 282, 300]).equal(whole)


def test_shapes_that_share_a_backend_do_not_disturb_each_other():
    shapes = [cases.VARIANTS["short-chunks"], cases.VARIANTS["keys-as-values"], cases.Shape(100, 1, 32, 8, None)]
    shared = CpuOnTensors()
    for shape in shapes * 2:
        assert attended(shared, shape, [20, 21]).equal(attended(CpuOnTensors(), shape, [20, 21]))


def test_lookups_gates_and_sums_are_replayed():
    backend = CpuBackend(torch.float32, FixedCores(1))
    wide = backend.matrix([torch.randn(9, 40)], None)
    packed = backend.quantized_matrix(random_weight(FORMATS["int8"], 9, 40), None)
    launched = []

    def layers(residual, _, batch, pools):
        launched.append(batch)
        both = backend.concatenate([wide.rows(batch.tokens), packed.rows(batch.tokens)])
        backend.add(residual, backend.activate_times(residual, "gelu_tanh", both, 0), 0.5)
        return backend.gate(residual, both)

    replayed, pools = backend.replaying(layers), []
    zero, one = np.zeros(1, np.int32), np.ones(1, np.int32)
    for token in range(3):
        batch = flat_batch(zero + token, zero, one, zero, zero[None], zero)
        x = torch.randn(1, 40).numpy()
        np.testing.assert_array_equal(replayed(x.copy(), None, batch, pools), layers(x, None, batch, pools))
    assert len(launched) == 1 + 3
