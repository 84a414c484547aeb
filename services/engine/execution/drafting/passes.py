"""Runs a drafter's own network on a step's block tables, with tokens and positions that only the device knows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transom.services.engine.execution.graphs import DecodeGraphs, Recorder
from transom.services.engine.execution.input_buffers import InputBuffers
from transom.services.engine.step import Step
from transom.services.kernels.backend import Backend
from transom.services.kernels.batch import Batch, Indices
from transom.services.kvcache.layout import Layout


@dataclass(frozen=True)
class Network:
    """One rank's part of a drafter's weights. Its arrays are the backend's."""

    backend: Backend[Any]
    forward: Callable[[Batch[Any], Any, Sequence[Any]], Any]
    """Takes a batch, its rows' states and the pools. It writes their KV, and returns the states of the output rows."""
    greedy: Callable[[Any], Tensor]
    """The likeliest token after each state, as an int32 id of the target's."""
    vocab_size: int
    """It can embed the ids below this."""
    state_size: int
    """0 if it takes no states, but only tokens."""


class DraftPasses:
    def __init__(self, network: Network, layout: Layout, views: list[Tensor], inputs: InputBuffers) -> None:
        """`views` has each group's view of the pool. No other user may have the `inputs`."""
        self.network = network
        self.device = views[0].device
        self._layout = layout
        self._pools = [network.backend.array(view) for view in views]
        self._inputs = inputs
        self._own_groups = [number for number, group in enumerate(layout.groups) if group.spec.is_draft]
        self._graphs: DecodeGraphs | None = None

    def record_graphs(self, most_rows: int, record: Recorder) -> None:
        """A graph's batch has row numbers for tokens, by which it finds its own in buffers that never move."""
        self._tokens = torch.zeros(most_rows, dtype=torch.int32, device=self.device)
        self._positions = torch.zeros_like(self._tokens)

        def forward(batch: Batch[Tensor], states: Tensor | None) -> Any:
            rows = batch.tokens
            return self._forward(batch, self._tokens[rows], self._positions[rows], states)

        states = None
        if self.network.state_size:
            dtype = self.network.backend.activation_dtype
            states = torch.zeros(most_rows, self.network.state_size, dtype=dtype, device=self.device)
        self._graphs = DecodeGraphs(forward, self._inputs, states, self._layout, most_rows, record)

    def decode(
        self, step: Step, sequences: Indices, tokens: Tensor, positions: Tensor, states: Tensor | None = None
    ) -> Tensor:
        """Run single tokens, each on the table of one of the step's `sequences`, and return their states.

        The next pass may overwrite the result.
        """
        assert step.batch is not None
        batch = self._with_own_tables(_as_decodes(step.batch, sequences))
        replay = None if self._graphs is None else self._graphs.prepare(replace(step, batch=batch, tiles=()))
        if replay is None:
            return self.network.backend.tensor(self._forward(self._upload(batch), tokens, positions, states))
        self._inputs.send()
        self._tokens[: len(tokens)] = tokens
        self._positions[: len(tokens)] = positions
        hidden: Tensor = replay(states)
        return hidden

    def run(
        self,
        batch: Batch[Indices],
        tokens: Tensor,
        positions: Tensor | None = None,
        states: Tensor | None = None,
        output_rows: Tensor | None = None,
    ) -> Tensor | None:
        """Run a batch of any shape, without a graph. The tensors replace its arrays. By default it only writes KV."""
        batch = replace(batch, output_rows=batch.output_rows[:0], draft_depths=None, adapter_slots=None)
        placed = self._upload(self._with_own_tables(batch))
        if output_rows is not None:
            placed = replace(placed, output_rows=output_rows)
        hidden = self._forward(placed, tokens, placed.positions if positions is None else positions, states)
        return None if output_rows is None else self.network.backend.tensor(hidden)

    def _forward(self, batch: Batch[Tensor], tokens: Tensor, positions: Tensor, states: Tensor | None) -> Any:
        array = self.network.backend.array
        # The target may have more tokens, such as an image's placeholder. Any stand-in costs only some acceptance.
        tokens = tokens.where(tokens < self.network.vocab_size, 0)
        arrays = replace(batch, tokens=tokens, positions=positions).converted(array)
        return self.network.forward(arrays, None if states is None else array(states), self._pools)

    def _with_own_tables(self, batch: Batch[Indices]) -> Batch[Indices]:
        """Cut the target's groups off the page table. They come first, and are most of it."""
        first_entry = max(0, int(batch.table_offsets[self._own_groups].min()))
        return replace(
            batch, table_offsets=batch.table_offsets - first_entry, page_table=batch.page_table[first_entry:]
        )

    def _upload(self, batch: Batch[Indices]) -> Batch[Tensor]:
        placed = batch.converted(self._inputs.lend)
        self._inputs.send()
        return placed


def _as_decodes(batch: Batch[Indices], sequences: Indices) -> Batch[Indices]:
    """A row for each of `sequences`. Its position is only near the true one, which is enough to choose the padding."""
    query_starts = np.arange(len(sequences) + 1, dtype=np.int32)
    rows = query_starts[:-1]
    return Batch(
        tokens=rows,
        positions=batch.positions[batch.query_starts[sequences + 1] - 1],
        sequence_of_token=rows,
        query_starts=query_starts,
        output_rows=rows,
        table_offsets=batch.table_offsets.take(sequences, axis=1),
        page_table=batch.page_table,
        decodes=len(rows),
    )
