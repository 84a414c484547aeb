"""Reads a step as a list of spans, whether they are decodes or chunks of prompts."""

from typing import NamedTuple

from transom.services.engine.sequence import Sequence


class Span(NamedTuple):
    sequence: Sequence
    start: int
    end: int


def spans_of(step, scheduler):
    """In the order of the batch. Call it as the step is launched, while its slots still have their sequences."""
    decodes = step.tokens - step.prefill_tokens
    sequences = scheduler.decoding.sequences[step.sampled.slots[:decodes]]
    ends = step.sampled.positions[:decodes].tolist()
    spans = [Span(sequence, end - 1, end) for sequence, end in zip(sequences, ends, strict=True)]
    return spans + [Span(chunk.sequence, chunk.start, chunk.end) for chunk in step.chunks]
