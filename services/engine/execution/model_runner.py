"""The model runner, and the tensors that hold the KV cache: its pools of pages."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from transom import TransomError
from transom.services.engine.execution.device_timer import DeviceTimer, timer_for
from transom.services.engine.execution.graphs import CaptureError, DecodeGraphs, Recorder, Replay
from transom.services.engine.execution.handover import Handover, StagePass
from transom.services.engine.execution.input_buffers import InputBuffers
from transom.services.engine.execution.lockstep_graphs import LockstepGraphs
from transom.services.engine.execution.sampling.sampler import Sampler, read_scores, read_table, score
from transom.services.engine.execution.tile_encoder import TileEncoder
from transom.services.engine.offload.block_copier import BlockCopier
from transom.services.engine.step import Step, StepResult, Verdicts
from transom.services.engine.tiles import TileRows
from transom.services.kernels.batch import Batch, Indices
from transom.services.kvcache.groups import Group
from transom.services.kvcache.layout import Layout
from transom.services.models.decoder import Decoder
from transom.services.models.mesh import Mesh

log = logging.getLogger(__name__)

FEWEST_LOGIT_ROWS = 32


def allocate_pool(layout: Layout, pages: int, device: torch.device) -> Tensor:
    try:
        return torch.empty(pages, layout.page_bytes, dtype=torch.uint8, device=device)
    except RuntimeError:
        raise TransomError(
            f"{device} has no room for a KV cache of {pages * layout.page_bytes:,} bytes; lower --kv-cache-size"
        ) from None


def allocate_host_pool(layout: Layout, pages: int, pool: Tensor) -> Tensor | None:
    if not pages:
        return None
    try:
        host = torch.empty(pages, layout.page_bytes, dtype=torch.uint8)
        if pool.is_cuda:
            # pin_memory would round the size up to a power of two.
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0))  # type: ignore[no-untyped-call]
    except RuntimeError:
        raise TransomError(
            f"the host has no room for {pages * layout.page_bytes:,} bytes; lower --host-cache-size"
        ) from None
    return host


def view_of(pool: Tensor, group: Group, dtype: torch.dtype) -> Tensor:
    """A pool of bytes as one group's kernels see it. `dtype` is the model's."""
    used_bytes = prod(group.page_shape) * group.item_bytes
    items = pool[:, :used_bytes].view(torch.uint8 if group.item_bytes == 1 else dtype)
    return items.unflatten(1, group.page_shape)  # type: ignore[no-any-return, no-untyped-call]


class LaunchedForward(NamedTuple):
    """A step whose forward pass is queued. Its sampling must be launched before the next forward pass."""

    step: Step
    hidden: Any
    timer: DeviceTimer


class LaunchedStep(NamedTuple):
    """A step that is all queued, down to the copies of the sampler's tables to the host."""

    sampled: Tensor | None
    scored: Tensor | None
    timer: DeviceTimer
    read_verdicts: Callable[[], Verdicts | None] = lambda: None

    def wait(self) -> StepResult:
        """When this returns, the step's KV is in the pool. Any thread may call it."""
        seconds = self.timer.wait()
        return StepResult(read_table(self.sampled), read_scores(self.scored), seconds, self.read_verdicts())


class ModelRunner:
    """Runs steps on one rank: the copies of blocks, its stage of the forward pass, and the sampler."""

    _has_drafts = False
    """Whether its batches have `draft_depths`."""

    def __init__(
        self,
        decoder: Decoder[Any],
        mesh: Mesh,
        handover: Handover,
        layout: Layout,
        pool: Tensor,
        dtype: torch.dtype,
        inputs: InputBuffers,
        sampler: Sampler | None,
        most_sequences: int,
    ) -> None:
        """Only the first rank has a `sampler`, and not in a worker that only makes KV."""
        self.pool = pool
        """(pages, bytes of a page)"""
        self.views = [view_of(pool, group, dtype) for group in layout.groups]
        self.block_copier = BlockCopier(pool, None, mesh.replica)
        self.graphs: DecodeGraphs | LockstepGraphs | None = None
        self.tile_encoder: TileEncoder | None = None
        self.adapters = decoder.adapters
        self._decoder = decoder
        self._mesh = mesh
        self._handover = handover
        self._inputs = inputs
        self._sampler = sampler
        # Scoring a prompt takes no more memory for logits than sampling for a full batch does.
        self._logit_rows = max(most_sequences, FEWEST_LOGIT_ROWS)
        self._last_samples = torch.zeros(most_sequences, dtype=torch.int32, device=pool.device)
        self._pools = [decoder.backend.array(view) for view in self.views]

    @property
    def has_adapter_slots(self) -> bool:
        return self.adapters is not None and self.adapters.is_allocated

    @torch.inference_mode()
    def record_graphs(self, layout: Layout, most_rows: int, record: Recorder) -> None:
        """Capture CUDA graphs for decode steps. If that fails on any rank, all of them go on without graphs."""

        def record_on_all_ranks(run: Replay) -> Replay:
            # The ranks vote after each capture: the next begins with a real pass, whose all-reduces need them all.
            try:
                replay = record(run)
            except CaptureError:
                self._mesh.worker.min_over_ranks(0, self.pool.device)
                raise
            if not self._mesh.worker.min_over_ranks(1, self.pool.device):
                raise CaptureError("it failed on another rank")
            return replay

        timer = timer_for(self.pool.device)
        with timer.timing():
            try:
                self._record_graphs(layout, most_rows, record_on_all_ranks)
            except CaptureError as error:
                log.warning("CUDA graphs could not be captured, so decoding will be slower: %s", error)
        timer.wait()

    def _record_graphs(self, layout: Layout, most_rows: int, record: Recorder) -> None:
        received = self._handover.blank_input(most_rows)
        exchange = self._decoder.exchange
        make_graphs = DecodeGraphs if exchange is None else partial(LockstepGraphs, exchange, self._mesh.data)
        self.graphs = make_graphs(
            self._forward, self._inputs, received, layout, most_rows, record, self._has_drafts, self.has_adapter_slots
        )

    def run(self, step: Step) -> StepResult:
        """Run a step from start to end, with no other in flight."""
        return self.launch_sampling(self.launch_forward(step)).wait()

    @torch.inference_mode()
    def launch_forward(self, step: Step) -> LaunchedForward:
        """Queue the step's moves and its forward pass, without waiting for a GPU or for the next stage."""
        timer = timer_for(self.pool.device)
        forward = self._prepare_pass(step)
        with timer.timing():
            # A move to the disk needs all stages, so it must not wait for this step's activations.
            self.block_copier.make(step.moves)
            for slot, adapter in step.page_ins:
                assert self.adapters is not None
                self.adapters.write(slot, adapter)
            hidden = forward()
        return LaunchedForward(step, hidden, timer)

    @torch.inference_mode()
    def launch_sampling(self, forward: LaunchedForward) -> LaunchedStep:
        """Queue the rest of a step, without waiting for the device."""
        step, hidden, timer = forward
        if hidden is None:
            return LaunchedStep(None, None, timer)
        sampled_rows = len(step.sampled.slots)
        sampled = self._sample(step, hidden[:sampled_rows], timer) if sampled_rows else None
        scored = self._score(step, hidden[sampled_rows:], timer) if len(step.scored_tokens) else None
        return LaunchedStep(sampled, scored, timer)

    def _place(self, array: NDArray[Any]) -> Tensor:
        # A CPU can read the array where it is.
        needs_copy = not self.pool.is_cpu or self.graphs is not None
        return self._inputs.place(array) if needs_copy else torch.from_numpy(array)

    def _prepare_pass(self, step: Step) -> Callable[[], Any]:
        """Send the step's batch to the device, and return what runs it."""
        if not step.is_forward_pass:
            return lambda: None
        replay = None if self.graphs is None else self.graphs.prepare(step)
        if step.batch is None:
            return self._decoder.serve_other_replicas if replay is None else partial(replay, None)
        forward = replay or self._place_batch(step.batch, step.tiles)
        self._inputs.send()
        return partial(self._handover.run, forward, step.tokens)

    def _place_batch(self, batch: Batch[Indices], tiles: tuple[TileRows, ...]) -> StagePass:
        if not tiles:
            return partial(self._forward, batch.converted(self._place))
        assert self.tile_encoder is not None
        placed = self.tile_encoder.masked(batch, tiles).converted(self._place)
        return partial(self._forward, placed, images=self.tile_encoder.embeddings(tiles))

    def _forward(
        self, batch: Batch[Tensor], received: Tensor | None, images: Iterable[tuple[slice, Tensor]] = ()
    ) -> Any:
        on_backend = self._resolved(batch).converted(self._decoder.backend.array)
        return self._decoder.forward(on_backend, self._pools, images, received)

    def _resolved(self, batch: Batch[Tensor]) -> Batch[Tensor]:
        """A negative token names the slot whose last sample it stands for: see `last_sample_of`."""
        slots = (~batch.tokens).clamp(min=0)
        return replace(batch, tokens=torch.where(batch.tokens < 0, self._last_samples[slots], batch.tokens))

    def _sample(self, step: Step, hidden: Any, timer: DeviceTimer) -> Tensor | None:
        """Return the sampler's table. A follower only gives its share of the logits, and gets the tokens."""
        if self._sampler is None:
            with timer.timing():
                self._logits(step, hidden)
                self._mesh.stage.broadcast(self._last_samples)
            return None

        inputs = self._sampler.prepare(step.setups, step.sampled, self._place)
        self._inputs.send()
        with timer.timing():
            tokens, table = self._sampler.sample(self._logits(step, hidden), inputs)
            self._last_samples[inputs.metadata.slots] = tokens.int()
            self._mesh.stage.broadcast(self._last_samples)
            return copy_to_host(table)

    def _score(self, step: Step, hidden: Any, timer: DeviceTimer) -> Tensor | None:
        """As `_sample`, for the tokens of prompts."""
        first_row = len(step.sampled.slots)
        row_groups = self._row_groups(len(step.scored_tokens))
        if self._sampler is None:
            with timer.timing():
                for rows in row_groups:
                    self._logits(step, hidden[rows], first_row + rows.start)
            return None

        samplings = [chunk.sequence.sampling for chunk in step.chunks if chunk.scored]
        wants_alternatives = any(sampling and sampling.top_logprobs for sampling in samplings)
        tokens = self._place(step.scored_tokens)
        self._inputs.send()
        with timer.timing():
            tables = [
                score(self._logits(step, hidden[rows], first_row + rows.start), tokens[rows], wants_alternatives)
                for rows in row_groups
            ]
            return copy_to_host(torch.cat(tables))

    def _logits(self, step: Step, hidden: Any, first_row: int = 0) -> Tensor:
        """`hidden` has the step's output rows from `first_row` on."""
        batch = step.batch
        if batch is None or batch.adapter_slots is None or self.adapters is None or not self.adapters.adapts_head:
            return self._decoder.logits(hidden)
        slots = batch.adapter_slots[batch.output_rows[first_row : first_row + len(hidden)]]
        on_device = torch.from_numpy(slots).to(self.pool.device, non_blocking=True)
        return self._decoder.logits(hidden, self._decoder.backend.array(on_device))

    def _row_groups(self, rows: int) -> list[slice]:
        return [slice(first, first + self._logit_rows) for first in range(0, rows, self._logit_rows)]


def copy_to_host(table: Tensor) -> Tensor:
    """Queue a copy into pinned memory, which may be read only once the device has made it."""
    return table.to("cpu", non_blocking=True)
