"""Passes a step's plain tokens to their sequences and outlets as arrays, without any Python for each stream.

A token is plain if nothing has to be decided about it. That leaves out a stream's first and last, a possible stop
token, and all tokens of a stream that has a grammar or wants alternatives.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from transom.services.engine.scheduling.decode_batch import DecodeBatch, Slots
from transom.services.engine.step import Samples
from transom.services.generation.outlet import PlainTokens
from transom.services.generation.stream import Stream


class PlainStreams:
    def __init__(self, decoding: DecodeBatch, vocab_size: int) -> None:
        self._decoding = decoding
        self._streams_that_stop_at = np.zeros(vocab_size, np.int32)
        # By slot. An entry holds only for that tenancy of the slot.
        self._tenancies = np.zeros(decoding.capacity, np.int64)
        self._stream_ids = np.zeros(decoding.capacity, np.int64)
        self._outlets = np.empty(decoding.capacity, object)
        self._outlet_ids = np.zeros(decoding.capacity, np.uint64)

    def watch_stop_tokens(self, stream: Stream) -> None:
        self._streams_that_stop_at[list(stream.request.sampling.stop_tokens)] += 1

    def enrol(self, stream: Stream) -> None:
        """Let a stream's later tokens be plain, if they can be, for as long as it keeps its slot."""
        sequence = stream.sequence
        if sequence.constraint is None and not stream.request.sampling.top_logprobs:
            self._tenancies[sequence.slot] = self._decoding.tenancies[sequence.slot]
            self._stream_ids[sequence.slot] = stream.id
            self._outlets[sequence.slot] = stream.outlet
            self._outlet_ids[sequence.slot] = id(stream.outlet)

    def forget(self, stream: Stream) -> None:
        self._streams_that_stop_at[list(stream.request.sampling.stop_tokens)] -= 1
        if stream.sequence.slot is not None:
            self._outlets[stream.sequence.slot] = None

    def which_are_plain(self, slots: Slots, samples: Samples) -> NDArray[np.bool_]:
        decoding = self._decoding
        is_enrolled = self._tenancies[slots] == decoding.tenancies[slots]
        is_last = decoding.accepted[slots] + 1 >= decoding.final_lengths[slots]
        may_stop = self._streams_that_stop_at[samples.ids[:, 0]] > 0
        is_plain: NDArray[np.bool_] = is_enrolled & ~is_last & ~may_stop & np.isfinite(samples.logprobs[:, 0])
        return is_plain

    def deliver(self, slots: Slots, samples: Samples) -> None:
        """Append plain tokens to their sequences, and give each outlet those of its streams."""
        self._decoding.append_tokens(slots, samples.ids[:, 0])

        by_outlet = self._outlet_ids[slots].argsort(kind="stable")
        slots = slots[by_outlet]
        stream_ids = self._stream_ids[slots]
        ids = samples.ids[by_outlet, 0]
        logprobs = samples.logprobs[by_outlet, 0]

        _, starts = np.unique(self._outlet_ids[slots], return_index=True)
        outlets = self._outlets[slots[starts]]
        for outlet, (start, end) in zip(outlets, pairwise([*starts.tolist(), len(slots)]), strict=True):
            outlet.send_plain(PlainTokens(stream_ids[start:end], ids[start:end], logprobs[start:end]))
