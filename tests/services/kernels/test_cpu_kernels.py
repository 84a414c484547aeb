"""The cpu backend's kernels one by one, against the torch backend's."""

from dataclasses import replace

import pytest
import torch

from support import kernel_cases as cases
from support.cpu_on_tensors import CpuOnTensors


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
