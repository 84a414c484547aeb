"""The drafters that run a network: a small model, or a head on the target's states. They differ in the first pass.

Say that a step has verified a b c for a slot, has kept a and b, and has sampled X in c's place. Three drafts take:

                     position     p-1       p        p+1       p+2       p+3
    the target's rows              a        b        (c)
    a draft model    pass 1                 b         X  > d1
                     passes 2, 3                               d1 > d2   d2 > d3
    a head           pass 1      a, b      b, X > d1
                     passes 2, 3                    d1 > d2    d2 > d3

A head's row has the target's state at its position, and the token after. Further rows have the head's own state
instead, so pass 1 writes those that were kept again. A draft model's kept rows are right as they are, but b has none
if it was the last draft.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from transom.services.engine.execution.drafting.drafter import VerifiedStep
from transom.services.engine.execution.drafting.passes import DraftPasses
from transom.services.engine.execution.graphs import Recorder
from transom.services.engine.execution.input_buffers import InputBuffers
from transom.services.engine.scheduling.limits import Limits
from transom.services.engine.step import NO_DRAFT, Drafting, Step
from transom.services.kernels.batch import Batch, Indices, flat_batch

_INDEX_BYTES = 1 << 20


class _Slots(NamedTuple):
    """A step's slots as the host knows them, in the order of `Drafting.slots`."""

    sequences: Indices
    """That of the batch whose block table each has."""
    decodes: int
    """How many of the first are decodes. The others' prompts end in this step."""
    wanting: Indices
    """Those that want drafts, the most first. So each pass runs the first rows of the pass before."""


class _Tips(NamedTuple):
    """The row from which each of the wanting slots gets its first draft."""

    states: Tensor
    positions: Tensor


class NetworkDrafter(ABC):
    def __init__(self, passes: DraftPasses, limits: Limits) -> None:
        self._limits = limits
        self._passes = passes
        self._network = passes.network
        self._indices = InputBuffers(passes.device, _INDEX_BYTES)

    def record_graphs(self, record: Recorder) -> None:
        self._passes.record_graphs(self._most_rows(), record)

    def propose(self, verified: VerifiedStep) -> Tensor | None:
        batch, drafting = _parts_of(verified.step)
        slots = _slots_of(batch, drafting)
        wanting = self._upload(slots.wanting)
        tips = self._first_pass(verified, slots, wanting)
        if tips is None:
            return None

        counts = drafting.to_propose[slots.wanting]
        sequences = slots.sequences[slots.wanting]
        drafts = torch.full((len(drafting.slots), counts[0]), NO_DRAFT, dtype=torch.int32, device=wanting.device)
        states, positions = tips
        for made in range(1, counts[0] + 1):
            tokens = self._network.greedy(self._network.backend.array(states))
            drafts[wanting[: len(tokens)], made - 1] = tokens
            if rows := int(np.count_nonzero(counts > made)):
                positions = positions[:rows] + 1
                fed_back = states[:rows] if self._network.state_size else None
                states = self._passes.decode(verified.step, sequences[:rows], tokens[:rows], positions, fed_back)
        return drafts

    @abstractmethod
    def _most_rows(self) -> int:
        """Of a pass that only decodes."""

    @abstractmethod
    def _first_pass(self, verified: VerifiedStep, slots: _Slots, wanting: Tensor) -> _Tips | None:
        """Write the KV of all that the step has kept. `wanting` is that of `slots`, on the device."""

    def _upload(self, array: Indices) -> Tensor:
        """The tensor lasts until the next call."""
        placed = self._indices.lend(array)
        self._indices.send()
        return placed


class HeadDrafter(NetworkDrafter):
    """EAGLE-3, or multi-token prediction."""

    def __init__(self, passes: DraftPasses, limits: Limits, target_states: Callable[[int], Any]) -> None:
        """`target_states` gives what the head makes of the target's latest pass, which has had that many rows."""
        super().__init__(passes, limits)
        self._target_states = target_states

    def _most_rows(self) -> int:
        return self._limits.decode_rows

    def _first_pass(self, verified: VerifiedStep, slots: _Slots, wanting: Tensor) -> _Tips | None:
        step, _, positions, following, last_rows = verified
        batch, drafting = _parts_of(step)
        states = self._network.backend.tensor(self._target_states(step.tokens))
        if not len(wanting):
            self._passes.run(batch, following, positions, states)
            return None

        rows = last_rows[wanting]
        if len(drafting.chunk_following):
            # The last rows, unlike these, are in order, as a batch's output rows must be.
            hidden = self._passes.run(batch, following, positions, states, last_rows)
            assert hidden is not None
            return _Tips(hidden[wanting], positions[rows])
        hidden = self._passes.decode(step, batch.sequence_of_token, following, positions, states)
        return _Tips(hidden[rows], positions[rows])


class ModelDrafter(NetworkDrafter):
    """A small model with the target's vocabulary."""

    def _most_rows(self) -> int:
        return 2 * self._limits.sequences

    def _first_pass(self, verified: VerifiedStep, slots: _Slots, wanting: Tensor) -> _Tips | None:
        step, tokens, positions, following, last_rows = verified
        batch, drafting = _parts_of(step)
        decode_rows = step.tokens - len(drafting.chunk_following)
        if decode_rows < step.tokens:
            self._passes.run(_chunks_of(batch, decode_rows), tokens[decode_rows:])

        # A prompt's last row was among the chunks. It cannot run again, since its window may have been in scratch.
        kept_rows = last_rows[: slots.decodes]
        sequences = np.concatenate([slots.sequences[slots.wanting], slots.sequences[: slots.decodes]])
        if not len(sequences):
            return None
        rows = last_rows[wanting]
        newest_positions = positions[rows] + 1
        # A layer writes all rows' KV before any attends, so their order does not matter.
        hidden = self._passes.decode(
            step,
            sequences,
            torch.cat([following[rows], tokens[kept_rows]]),
            torch.cat([newest_positions, positions[kept_rows]]),
        )
        return _Tips(hidden[: len(rows)], newest_positions) if len(rows) else None


def _parts_of(step: Step) -> tuple[Batch[Indices], Drafting]:
    assert step.batch is not None and step.drafting is not None
    return step.batch, step.drafting


def _slots_of(batch: Batch[Indices], drafting: Drafting) -> _Slots:
    sampled_rows = 1 + drafting.to_verify
    rows = batch.output_rows[sampled_rows.cumsum() - sampled_rows]
    decode_rows = len(batch.tokens) - len(drafting.chunk_following)
    most_first = np.argsort(-drafting.to_propose, kind="stable").astype(np.int32)
    return _Slots(
        sequences=batch.sequence_of_token[rows],
        decodes=int(np.count_nonzero(rows < decode_rows)),
        wanting=most_first[: np.count_nonzero(drafting.to_propose)],
    )


def _chunks_of(batch: Batch[Indices], decode_rows: int) -> Batch[Indices]:
    query_starts = batch.query_starts[decode_rows:]
    return flat_batch(
        tokens=batch.tokens[decode_rows:],
        starts=batch.positions[query_starts[:-1]],
        lengths=np.diff(query_starts),
        output_rows=batch.output_rows[:0],
        table_offsets=np.ascontiguousarray(batch.table_offsets[:, decode_rows:]),
        page_table=batch.page_table,
    )
