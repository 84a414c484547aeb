"""Runs trial steps, which compile a rank's kernels and show how much of a GPU is left for the KV cache.

All ranks of a worker must run the same ones, since a step passes through every stage and may visit every replica.
"""

from dataclasses import dataclass, replace

from transom.services.engine.execution.model_runner import ModelRunner
from transom.services.engine.scheduling.limits import Limits
from transom.services.engine.startup import images, memory, sizing
from transom.services.engine.startup.speculation.trials import DraftingTrials
from transom.services.engine.step import Step, in_first_adapter_slot


@dataclass(frozen=True)
class WarmUp:
    runner: ModelRunner
    """Its pool needs only the layout's blank pages."""
    limits: Limits
    at_most: sizing.Capacity
    kv_only: bool
    drafting: DraftingTrials | None = None

    def run_short_steps(self) -> None:
        steps = self.drafting.short_steps() if self.drafting else [self._step_of([1, 2])]
        for step in self._also_adapted(steps):
            self.runner.run(step)

    def run_long_steps(self) -> None:
        """They have kernels of their own. A CPU would take too long over them at every start."""
        for step in self._also_adapted(self._long_steps()):
            self.runner.run(step)

    def measure(self) -> memory.GpuMemory:
        """Run the largest steps that the limits allow, the long ones among them."""
        fullest = self._step_of(memory.fullest_batch(self.limits, self.at_most.max_model_len))
        with_drafts = self.drafting.largest_steps() if self.drafting else []
        return memory.measure(self.runner, self._also_adapted([fullest, *with_drafts, *self._long_steps()]))

    def _long_steps(self) -> list[Step]:
        """A long chunk, and an image if the model takes them."""
        longest = self.at_most.max_model_len
        steps = [self._step_of(memory.longest_chunk(self.limits, longest))]
        encoder = self.runner.tile_encoder
        if encoder is not None and encoder.vision.tokens_per_tile < longest:
            steps.append(images.trial_step(encoder.vision, self.at_most.layout, self.kv_only))
        return steps

    def _also_adapted(self, steps: list[Step]) -> list[Step]:
        """Each again in slot 0, which is still empty, if the worker has been told to expect adapters."""
        if not self.runner.has_adapter_slots:
            return steps
        return steps + [replace(step, batch=step.batch and in_first_adapter_slot(step.batch)) for step in steps]

    def _step_of(self, lengths: list[int]) -> Step:
        if self.drafting is not None:
            return self.drafting.prefilling(lengths)
        return memory.trial_step(lengths, self.at_most.layout, self.kv_only)
