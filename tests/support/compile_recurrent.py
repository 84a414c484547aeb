"""Does what `compile_ahead` does, for the recurrent kernels. Its groups are the published shapes."""

import sys
from dataclasses import replace
from functools import partial

import torch

from support import compile_ahead, draft_cases
from support import recurrent_cases as cases
from transom.services.kernels.recurrent import DraftRuns


def recurrent(shape, backend):
    (projected, layer, batch, pool), _ = cases.scan_inputs(shape, [(0, 1), (0, 2)], backend.dtype)
    backend.recurrent.scan(projected, layer, batch, pool)

    other_layer = replace(layer, slot=layer.slot._replace(group=0, first_matrix=16, first_tail=1))
    other_batch = cases.batch_of([(3, 4)] * 16 + [(0, 16)], torch.zeros(17, 1, dtype=torch.int32).numpy())
    with compile_ahead.refusing_to_compile():
        backend.recurrent.scan(projected[:1].repeat(32, 1), other_layer, other_batch, pool)
    drafts(shape, backend, projected[:1], pool)


def drafts(shape, backend, projected, pool):
    first_layer, later_layer = draft_cases.drafting_layers(shape, 1, backend.dtype)

    def verify(layer, streams):
        rows = torch.zeros(streams, dtype=torch.int32)
        batch = cases.batch_of([(3, 4)] * streams, rows[:, None].numpy())
        backend.recurrent.scan(projected.repeat(streams, 1), layer, replace(batch, draft_depths=rows), pool)
        backend.recurrent.keep_drafts(layer.drafts, DraftRuns(rows, rows[:, None]), rows, pool)

    verify(first_layer, 1)
    with compile_ahead.refusing_to_compile():
        verify(later_layer, 16)


if __name__ == "__main__":
    compile_ahead.GROUPS = {name: partial(recurrent, shape) for name, shape in cases.PUBLISHED.items()}
    compile_ahead.main(*sys.argv[1:])
