"""CUDA graphs for steps that only decode. A batch is padded to the next of a few sizes, each of which has a graph."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transom.services.engine.execution.handover import StagePass
from transom.services.engine.execution.input_buffers import InputBuffers
from transom.services.engine.step import Step, blank_batch, in_first_adapter_slot
from transom.services.kernels.batch import Batch, Indices
from transom.services.kvcache.layout import Layout

Replay = Callable[[], Any]
Recorder = Callable[[Replay], Replay]

_BUCKET_STEP = 16


class CaptureError(Exception):
    """A pass that runs could not be recorded."""


def bucket_sizes(most_sequences: int) -> list[int]:
    sizes = [1, 2, 4, 8, *range(_BUCKET_STEP, most_sequences, _BUCKET_STEP)]
    return [*(size for size in sizes if size < most_sequences), most_sequences]


def only_decodes(step: Step) -> bool:
    """Whether a step is of the kind that graphs are recorded for."""
    batch = step.batch
    return batch is not None and not step.tiles and batch.decodes == len(batch.tokens) == len(batch.output_rows)


def blank_decodes(rows: int, layout: Layout, has_drafts: bool, has_adapters: bool) -> Batch[Indices]:
    """A batch with the arrays that all steps of this many decodes have."""
    batch = blank_batch([1] * rows, layout)
    if has_adapters:
        batch = in_first_adapter_slot(batch)
    return replace(batch, draft_depths=np.zeros(rows, np.int32)) if has_drafts else batch


def recorder_for(device: torch.device) -> Recorder:
    """Without CUDA, a replay runs the pass again on the same fixed buffers."""
    if device.type == "cuda":
        return partial(_capture, torch.cuda.graph_pool_handle())
    return lambda run: run


def _capture(memory: "torch.cuda._POOL_HANDLE", run: Replay) -> Replay:
    run()  # kernels are compiled and loaded on first use, which a capture forbids
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph, memory, capture_error_mode="thread_local"):
            output = run()
    except RuntimeError as error:
        raise CaptureError(str(error)) from None
    finally:
        torch.cuda.set_stream(stream)  # a failed capture leaves its own stream current

    def replay() -> Any:
        graph.replay()
        return output

    return replay


class DecodeGraphs:
    def __init__(
        self,
        forward: Callable[[Batch[Tensor], Tensor | None], Tensor],
        inputs: InputBuffers,
        received: Tensor | None,
        layout: Layout,
        most_sequences: int,
        record: Recorder,
        has_drafts: bool = False,
        has_adapters: bool = False,
    ) -> None:
        """Record a graph for each batch size. That writes to the pool, so no sequence may have been admitted yet.

        In a later stage, the graphs read their activations from `received`, which has a row for each sequence.
        With `has_adapters` each size gets a second graph, for the steps in which some row has one.
        """
        self._inputs = inputs
        self._received = received
        self._state_groups = [number for number, group in enumerate(layout.groups) if not group.spec.can_rewind]
        self._sizes = bucket_sizes(most_sequences)
        self._has_adapters = has_adapters
        self._replays: dict[tuple[int, bool], Replay] = {}
        # Largest first, so that the others fit in its memory.
        for size, is_adapted in product(reversed(self._sizes), [True, False] if has_adapters else [False]):
            batch = blank_decodes(size, layout, has_drafts, is_adapted).converted(inputs.place)
            inputs.send()
            batch = replace(batch, page_table=inputs.to_the_end(batch.page_table))
            own_rows = None if received is None else received[:size]
            self._replays[size, is_adapted] = record(partial(forward, batch, own_rows))

    def can_run(self, step: Step) -> bool:
        is_adapted = step.batch is not None and step.batch.adapter_slots is not None
        return only_decodes(step) and (self._has_adapters or not is_adapted)

    def prepare(self, step: Step, least_size: int = 1) -> StagePass | None:
        """Write the batch into the input buffers and return its replay, or None if no graph can run it.

        A graph reads from the start of the buffers, so nothing else may have been placed in them yet.
        """
        batch = step.batch
        if batch is None or not self.can_run(step):
            return None
        count = batch.decodes
        size = self._sizes[bisect_left(self._sizes, max(count, least_size))]
        shortest = 0
        if size > count:
            shortest = int(batch.positions.argmin())
            batch = _padded(batch, size, shortest, self._state_groups)
        arrays = list(batch.arrays().values())
        if not self._inputs.has_room(arrays):
            return None
        for array in arrays:
            self._inputs.write(array)
        return partial(self._replay, self._replays[size, batch.adapter_slots is not None], size, count, shortest)

    def _replay(self, replay: Replay, size: int, count: int, shortest: int, received: Tensor | None) -> Any:
        if received is not None:
            assert self._received is not None
            self._received[:count] = received
            self._received[count:size] = received[shortest]
        return replay()[:count]


def _padded(batch: Batch[Indices], size: int, shortest: int, state_groups: list[int]) -> Batch[Indices]:
    """Extra rows repeat the shortest sequence. They write the KV that it writes, so they need no page of their own.

    That is never a draft, which comes after a shorter row.
    A state must advance only once, so in its group they point to that sequence instead, as `kernels.recurrent` says.
    """
    query_starts = np.arange(size + 1, dtype=np.int32)
    rows = query_starts[:-1]
    sources = np.where(rows < batch.decodes, rows, shortest)
    table_offsets = batch.table_offsets.take(sources, axis=1)
    for group in state_groups:
        table_offsets[group, batch.decodes :] = ~shortest
    return Batch(
        tokens=batch.tokens[sources],
        positions=batch.positions[sources],
        sequence_of_token=rows,
        query_starts=query_starts,
        output_rows=rows,
        table_offsets=table_offsets,
        page_table=batch.page_table,
        decodes=size,
        draft_depths=None if batch.draft_depths is None else batch.draft_depths[sources],
        adapter_slots=None if batch.adapter_slots is None else batch.adapter_slots[sources],
    )
