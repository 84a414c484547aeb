"""Trial steps for a worker that speculates, which verify and propose drafts as real ones do."""

from dataclasses import dataclass, replace

import numpy as np

from transom.services.engine.scheduling.limits import Limits
from transom.services.engine.speculation.rows import with_drafts
from transom.services.engine.startup import memory, sizing
from transom.services.engine.step import Drafting, SampledRows, Step
from transom.services.kernels.batch import Indices

# The second takes a drafter's own output, and later ones are like it.
_PROPOSED = 2


@dataclass(frozen=True)
class DraftingTrials:
    limits: Limits
    at_most: sizing.Capacity
    kv_only: bool
    most_drafts: int

    def short_steps(self) -> list[Step]:
        return [self.prefilling([2]), self._decoding(1)]

    def largest_steps(self) -> list[Step]:
        longest = self.at_most.max_model_len
        # A prompt that leaves no room for drafts would spare the drafter its logits.
        fullest = memory.fullest_batch(self.limits, max(1, longest - _PROPOSED))
        return [self.prefilling(fullest), self._decoding(self.limits.sequences)]

    def prefilling(self, lengths: list[int]) -> Step:
        return self._step_of(lengths, np.zeros(len(lengths), np.int32), chunk_tokens=sum(lengths))

    def _decoding(self, sequences: int) -> Step:
        """With as many drafts as a step may have."""
        if self.kv_only:
            return self.prefilling([1] * sequences)
        each = min(self.most_drafts, self.at_most.max_model_len - 1)
        rows_left = self.limits.decode_rows - sequences - each * np.arange(sequences, dtype=np.int32)
        return self._step_of([1] * sequences, rows_left.clip(0, each), chunk_tokens=0)

    def _step_of(self, lengths: list[int], to_verify: Indices, chunk_tokens: int) -> Step:
        layout = self.at_most.layout
        step = memory.trial_step(lengths, layout, self.kv_only)
        assert step.batch is not None
        ends = np.array(lengths, np.int32)
        to_propose = (self.at_most.max_model_len - ends - to_verify).clip(0, min(self.most_drafts, _PROPOSED))
        offsets, page_table = layout.blank_tables(int((ends + to_verify + to_propose).max()))
        batch = replace(
            step.batch,
            table_offsets=np.array(offsets, np.int32)[:, None].repeat(len(lengths), axis=1),
            page_table=np.array(page_table, np.int32),
        )

        sampled = len(batch.output_rows)
        slots = np.arange(sampled)
        setups = [step.setups[0]._replace(slot=slot) for slot in range(sampled)]
        step = replace(step, batch=batch, sampled=SampledRows(slots, ends[:sampled], slots), setups=setups)
        drafting = Drafting(slots, to_verify[:sampled], to_propose[:sampled], np.zeros(chunk_tokens, np.int32))
        return with_drafts(step, drafting, np.zeros((sampled, self.most_drafts), np.int32))
