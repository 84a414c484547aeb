"""The model runner of a worker that speculates. All of a step is still queued without waiting for the device:

│ forward pass, with the drafts │ sample, and verify │ take states through the kept drafts │ propose │
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transom.services.engine.execution.device_timer import DeviceTimer
from transom.services.engine.execution.drafting.drafter import Drafter, VerifiedStep
from transom.services.engine.execution.drafting.networks import NetworkDrafter
from transom.services.engine.execution.drafting.pending import PendingOnHost, PendingTokens
from transom.services.engine.execution.graphs import Recorder
from transom.services.engine.execution.input_buffers import InputBuffers
from transom.services.engine.execution.model_runner import LaunchedForward, LaunchedStep, ModelRunner, copy_to_host
from transom.services.engine.speculation.rows import first_rows
from transom.services.engine.step import Drafting, Step
from transom.services.kernels.batch import Batch
from transom.services.kvcache.layout import Layout

_INPUT_BYTES = 1 << 20


class SpeculativeRunner(ModelRunner):
    _has_drafts = True

    def __init__(self, *runner_arguments: Any, most_drafts: int) -> None:
        super().__init__(*runner_arguments)
        self.drafter: Drafter | None = None
        """A follower has none if it runs no model, and nor has a stage before the last."""
        self._pending = PendingTokens(len(self._last_samples), most_drafts, self.pool.device)
        self._last_samples = self._pending.table[0]
        self._on_host = PendingOnHost(self._pending)
        # The sampler's inputs take the place of the forward pass's, and these have to outlast both.
        self._own_inputs = InputBuffers(self.pool.device, _INPUT_BYTES)

    def _record_graphs(self, layout: Layout, most_rows: int, record: Recorder) -> None:
        super()._record_graphs(layout, most_rows, record)
        if isinstance(self.drafter, NetworkDrafter):
            self.drafter.record_graphs(record)

    @torch.inference_mode()
    def launch_sampling(self, forward: LaunchedForward) -> LaunchedStep:
        step, _, timer = forward
        batch, drafting = step.batch, step.drafting
        if batch is None or drafting is None:
            self._follow_plain_step(step, timer)
            return super().launch_sampling(forward)

        place = self._own_inputs.lend
        own_rows = batch.output_rows[first_rows(drafting.to_verify)]
        tokens, positions, slots = place(batch.tokens), place(batch.positions), place(drafting.slots)
        first, chunk_following = place(own_rows), place(drafting.chunk_following)
        states = self._decoder.draft_states
        runs = states.runs_of(batch) if states else None
        placed_runs = runs.converted(place) if runs else None
        self._own_inputs.send()
        with timer.timing():
            # Sampling overwrites what they stand for.
            tokens, positions = self._pending.resolve(tokens, positions)
        launched = super().launch_sampling(forward)

        with timer.timing():
            newest_tokens, kept_rows = self._pending.newest(slots)
            last_rows = first + kept_rows - 1
            if states and placed_runs:
                states.keep(placed_runs, last_rows, self._pools)
            # A kept row is followed by the draft in the next row, unless it is its slot's last.
            following = torch.cat([tokens.roll(-1)[: len(tokens) - len(chunk_following)], chunk_following])
            following[last_rows] = newest_tokens
            self._propose(VerifiedStep(step, tokens, positions, following, last_rows), drafting, slots)
            on_host = self._on_host = PendingOnHost(self._pending)
        return launched._replace(read_verdicts=lambda: on_host.verdicts(drafting.slots))

    def _follow_plain_step(self, step: Step, timer: DeviceTimer) -> None:
        """The next step takes its positions from the table, whether or not it has drafts."""
        slots = self._own_inputs.lend(step.sampled.slots)
        positions = self._own_inputs.lend(step.sampled.positions)
        self._own_inputs.send()
        with timer.timing():
            self._pending.set_positions(slots, positions)
            self._on_host = PendingOnHost(self._pending)

    def _propose(self, verified: VerifiedStep, drafting: Drafting, slots: Tensor) -> None:
        drafts = None if self.drafter is None else self.drafter.propose(verified)
        if drafts is not None:
            self._pending.set_drafts(slots, drafts)
        if drafting.to_propose.any():
            self._mesh.stage.broadcast(self._pending.table)

    def _sample(self, step: Step, hidden: Any, timer: DeviceTimer) -> Tensor | None:
        batch, drafting = step.batch, step.drafting
        if batch is None or drafting is None:
            return super()._sample(step, hidden, timer)
        if self._sampler is None:
            with timer.timing():
                self._logits(step, hidden)
                self._mesh.stage.broadcast(self._pending.table)
            return None

        # The step before this one has ended by now, so the host knows what this one has run.
        output_rows = batch.output_rows[: len(step.sampled.slots)]
        drafts, positions = self._on_host.resolve(batch.tokens[output_rows], batch.positions[output_rows])
        has_drafts = len(output_rows) > len(drafting.slots)
        rows = step.sampled._replace(positions=positions + 1, drafts=drafts if has_drafts else None)
        inputs = self._sampler.prepare(step.setups, rows, self._place)
        own_rows = first_rows(drafting.to_verify)
        slots = self._place(drafting.slots)
        first, last, first_positions = self._place(
            np.stack([own_rows, own_rows + drafting.to_verify, rows.positions[own_rows]])
        )
        self._inputs.send()

        with timer.timing():
            logits = self._logits(step, hidden)
            if has_drafts:
                tokens, table, is_kept = self._sampler.verify(logits, inputs)
                kept_so_far = is_kept.cumsum(0, dtype=torch.int32)
                accepted = kept_so_far[last] - kept_so_far[first]
                self._pending.set_newest(
                    slots, tokens[first + accepted].int(), first_positions + accepted, accepted + 1
                )
            else:
                tokens, table = self._sampler.sample(logits, inputs)
                self._pending.set_newest(slots, tokens.int(), first_positions, torch.ones_like(first))
            self._mesh.stage.broadcast(self._pending.table)
            return copy_to_host(table)

    def _resolved(self, batch: Batch[Tensor]) -> Batch[Tensor]:
        tokens, positions = self._pending.resolve(batch.tokens, batch.positions)
        # The host has worked these out from its own positions, so a row would see the KV of rejected drafts.
        ends = None if batch.visible_ends is None else batch.visible_ends + (positions - batch.positions)
        return replace(batch, tokens=tokens, positions=positions, visible_ends=ends)
