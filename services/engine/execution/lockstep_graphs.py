"""CUDA graphs for replicas that exchange tokens in their MoE layers.

A graph's all-to-alls have fixed sizes, so all replicas must replay graphs of one size, or none of them any. They agree
before each pass, on the host, while the device still works on the pass before:

    replica 0     3 decodes     3 decodes      filler
    replica 1     7 decodes     a prefill      1 decode
    both run      graphs of 8   no graphs      graphs of 1
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from transom.services.engine.execution.graphs import DecodeGraphs, Recorder, blank_decodes, bucket_sizes
from transom.services.engine.execution.handover import StagePass
from transom.services.engine.execution.input_buffers import InputBuffers
from transom.services.engine.step import Step
from transom.services.kernels.batch import Batch
from transom.services.kvcache.layout import Layout
from transom.services.models.expert_exchange import ExpertExchange
from transom.services.models.ranks import Ranks


class LockstepGraphs:
    """`DecodeGraphs`, and a filler's graph of each size. All replicas make it together, and ask it for every pass."""

    def __init__(
        self,
        exchange: ExpertExchange,
        replicas: Ranks,
        forward: Callable[[Batch[Tensor], Tensor | None], Tensor],
        inputs: InputBuffers,
        received: Tensor | None,
        layout: Layout,
        most_sequences: int,
        record: Recorder,
        has_drafts: bool = False,
        has_adapters: bool = False,
    ) -> None:
        def padded_forward(batch: Batch[Tensor], activations: Tensor | None) -> Tensor:
            with exchange.padded_to(len(batch.tokens)):
                return forward(batch, activations)

        def padded_filler(size: int) -> None:
            with exchange.padded_to(size):
                exchange.finish_pass()

        self._replicas = replicas
        self._inputs = inputs
        self._sizes = bucket_sizes(most_sequences)
        self._largest_batch = blank_decodes(most_sequences, layout, has_drafts, has_adapters)
        self._decodes = DecodeGraphs(
            padded_forward, inputs, received, layout, most_sequences, record, has_drafts, has_adapters
        )
        # Also in a stage without MoE layers, since all ranks vote after each capture.
        self._fillers = {size: record(partial(padded_filler, size)) for size in reversed(self._sizes)}

    def prepare(self, step: Step) -> StagePass | None:
        """Wait for the other replicas to reach this pass, and then do as `DecodeGraphs.prepare` does."""
        most_rows = int(self._replicas.all_gather(torch.tensor([self._rows_needed(step)])).max())
        size = next((size for size in self._sizes if size >= most_rows), None)
        if size is None:
            return None
        if step.is_filler:
            return lambda _: self._fillers[size]()
        return self._decodes.prepare(step, size)

    def _rows_needed(self, step: Step) -> int:
        """More than any graph has, if none can run the step."""
        if step.batch is None:
            return 0
        # It cannot back out once the size is agreed, so there must be room for any.
        largest = replace(self._largest_batch, page_table=step.batch.page_table)
        has_room = self._inputs.has_room(list(largest.arrays().values()))
        return step.tokens if has_room and self._decodes.can_run(step) else self._sizes[-1] + 1
