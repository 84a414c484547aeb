"""The model runner, and the tensors that hold the KV cache: its pools of pages."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor

from transom import TransomError
from transom.services.engine.execution.graphs import CaptureError, DecodeGraphs, Recorder, Replay
from transom.services.engine.execution.input_buffers import InputBuffers
from transom.services.engine.execution.sampler import read_samples, sample
from transom.services.engine.execution.sampling_metadata import pack_sampling_metadata
from transom.services.engine.offload.block_copier import BlockCopier
from transom.services.engine.step import Sample, Step
from transom.services.kernels.batch import Batch
from transom.services.kvcache.layout import Layout
from transom.services.models.decoder import Decoder

log = logging.getLogger(__name__)


def allocate_pool(layout: Layout, pages: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    try:
        return torch.empty(pages, *layout.page_shape, dtype=dtype, device=device)
    except RuntimeError:
        raise TransomError(
            f"{device} has no room for a KV cache of {pages * layout.page_bytes:,} bytes; lower --kv-cache-size"
        ) from None


def allocate_host_pool(layout: Layout, pages: int, pool: Tensor) -> Tensor | None:
    if not pages:
        return None
    try:
        host = torch.empty(pages, *layout.page_shape, dtype=pool.dtype)
        if pool.is_cuda:
            # pin_memory would round the size up to a power of two.
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0))  # type: ignore[no-untyped-call]
    except RuntimeError:
        raise TransomError(
            f"the host has no room for {pages * layout.page_bytes:,} bytes; lower --host-cache-size"
        ) from None
    return host


class ModelRunner:
    """Runs steps on one rank: the copies of blocks, the forward pass, and the sampler."""

    def __init__(self, decoder: Decoder[Any], pool: Tensor, inputs: InputBuffers, logit_rows: int) -> None:
        """At most `logit_rows` rows of logits exist at once, which bounds the memory that scoring a prompt takes."""
        self.pool = pool
        self.block_copier = BlockCopier(pool, None, decoder.ranks)
        self.graphs: DecodeGraphs | None = None
        self._decoder = decoder
        self._inputs = inputs
        self._logit_rows = logit_rows
        self._pool_array = decoder.backend.array(pool)

    @torch.inference_mode()
    def record_graphs(self, layout: Layout, most_sequences: int, record: Recorder) -> None:
        """Capture CUDA graphs for decode steps. If that fails on any rank, all of them go on without graphs."""

        def record_on_all_ranks(run: Replay) -> Replay:
            # The ranks vote after each capture: the next begins with a real pass, whose all-reduces need them all.
            try:
                replay = record(run)
            except CaptureError:
                self._decoder.ranks.min_over_ranks(0, self.pool.device)
                raise
            if not self._decoder.ranks.min_over_ranks(1, self.pool.device):
                raise CaptureError("it failed on another rank")
            return replay

        try:
            self.graphs = DecodeGraphs(self._forward, self._inputs, layout, most_sequences, record_on_all_ranks)
        except CaptureError as error:
            log.warning("CUDA graphs could not be captured, so decoding will be slower: %s", error)
        self._wait_for_device()

    @torch.inference_mode()
    def run(self, step: Step) -> list[Sample]:
        """When this returns, the step's KV is in the pool, and the device no longer touches the pool."""
        table = self.launch(step)
        if table is not None:
            table = table.to("cpu", non_blocking=True)
        self._wait_for_device()
        return [] if table is None else read_samples(table, step.sample_rows)

    def launch(self, step: Step) -> Tensor | None:
        """Queue the step's work without waiting for any of it. Returns the sampler's table, if there is one."""
        self.block_copier.make(step.moves)
        if step.batch is None:
            return None

        # All inputs go to the device in one copy, so they are all placed before anything is launched.
        forward = self.graphs.prepare(step.batch) if self.graphs else None
        if forward is None:
            forward = partial(self._forward, step.batch.converted(self._inputs.place))
        first_rows = range(0, len(step.batch.output_rows), self._logit_rows)
        row_groups = [slice(first, first + self._logit_rows) for first in first_rows]
        metadata = []
        if step.sample_rows:
            metadata = [pack_sampling_metadata(step.sample_rows[rows], self._inputs.place) for rows in row_groups]
        self._inputs.send()

        hidden = forward()
        if not step.sample_rows:
            # A follower does not sample, but the first rank needs its share of the logits.
            for rows in row_groups:
                self._decoder.logits(hidden[rows])
            return None
        wants_alternatives = any(row.sampling.top_logprobs for row in step.sample_rows)
        tables = [
            sample(self._decoder.logits(hidden[rows]), its_metadata, wants_alternatives)
            for rows, its_metadata in zip(row_groups, metadata, strict=True)
        ]
        return torch.cat(tables)

    def _forward(self, batch: Batch[Tensor]) -> Any:
        return self._decoder.forward(batch.converted(self._decoder.backend.array), self._pool_array)

    def _wait_for_device(self) -> None:
        # For this stream alone: UCX's copies run on others, and a step must not wait for them.
        if self.pool.is_cuda:
            torch.cuda.current_stream(self.pool.device).record_event().synchronize()
