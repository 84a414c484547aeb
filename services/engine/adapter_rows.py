"""Adds to a step what its sequences' adapters need."""

from dataclasses import replace

import numpy as np

from transom.services.engine.scheduling.scheduler import Scheduler
from transom.services.engine.sequence import Sequence
from transom.services.engine.step import Step, filler_step
from transom.services.kernels.batch import NO_ADAPTER, Indices


def with_adapters(step: Step | None, scheduler: Scheduler) -> Step | None:
    """A copy does not wait for tokens, so on a generation worker it overlaps the transfer."""
    page_ins = scheduler.adapters.take_page_ins()
    if page_ins:
        step = replace(step or replace(filler_step(), is_filler=False), page_ins=page_ins)
    if step is None or step.batch is None:
        return step
    row_slots = _row_slots(step, scheduler)
    if (row_slots == NO_ADAPTER).all():
        return step
    return replace(step, batch=replace(step.batch, adapter_slots=row_slots))


def _row_slots(step: Step, scheduler: Scheduler) -> Indices:
    def slot_of(sequence: Sequence) -> int:
        return NO_ADAPTER if sequence.adapter is None else scheduler.adapters.slot_of(sequence.adapter)

    # Each row before the chunks is sampled, even that of a draft.
    decodes = step.tokens - step.prefill_tokens
    decoding = scheduler.decoding.sequences[step.sampled.slots[:decodes]].tolist()
    slots = [slot_of(sequence) for sequence in (*decoding, *(chunk.sequence for chunk in step.chunks))]
    lengths = [1] * decodes + [chunk.end - chunk.start for chunk in step.chunks]
    return np.array(slots, np.int32).repeat(lengths)
