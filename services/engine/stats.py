"""What an engine counts and times, for its metrics and for the routers that poll it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from transom.services.engine.read_stats import ReadTotals
from transom.services.engine.step import Step
from transom.services.kvcache.layout import Layout
from transom.transceiver.parts import Geometry
from transom.transceiver.sharding import Sharding

_DECAY = 0.8  # the weight that the past keeps at each new measurement
_FEWEST_PREFILL_TOKENS = 8  # the time of a smaller step is mostly the reading of the weights


class TtftStages(NamedTuple):
    """A request's time to first token, in seconds, by what it was spent on."""

    queue: float
    prefill: float
    transfer: float | None
    """The part of the transfer that prefill did not overlap. None if there was no transfer."""


class MovingAverage:
    """Recent seconds for each unit of work. It is 0 until something has been measured."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._units = 0.0

    def add(self, seconds: float, units: int = 1) -> None:
        self._seconds = self._seconds * _DECAY + seconds
        self._units = self._units * _DECAY + units

    @property
    def seconds(self) -> float:
        return self._seconds / self._units if self._units else 0.0


class TransferTotals:
    """What committed transfers have moved, by group, and what did not have to move."""

    def __init__(self, layout: Layout) -> None:
        self.blocks = [0] * len(layout.groups)
        """Counted in the receiver's block size."""
        self.bytes = [0] * len(layout.groups)
        self.bytes_outside_windows = 0
        self.bytes_already_cached = 0
        self.sending_seconds = 0.0

    def add(
        self,
        sender: Sharding,
        receiver: Sharding,
        geometries: Sequence[Geometry],
        moved: Sequence[Sequence[int]],
        group_bytes: Sequence[int],
        tokens: int,
    ) -> None:
        """Count one transfer of the KV of `tokens` tokens. `moved` has each group's block positions.

        All sizes are those on the link, for each group, and for all of the receiver's ranks together.
        """
        for index, size in enumerate(group_bytes):
            self.bytes[index] += size

        for index, (geometry, positions) in enumerate(zip(geometries, moved, strict=True)):
            live = geometry.spec.live_blocks(tokens, receiver.tokens_per_block)
            written = geometry.spec.all_blocks(tokens, receiver.tokens_per_block)
            outside_window = set(range(written.start, live.start)).difference(positions)
            already_cached = set(live).difference(positions)
            self.blocks[index] += len(positions)
            self.bytes_outside_windows += geometry.blocks_bytes(sender, receiver, outside_window, tokens)
            self.bytes_already_cached += geometry.blocks_bytes(sender, receiver, already_cached, tokens)


class Stats:
    def __init__(self, layout: Layout) -> None:
        self.transfers = TransferTotals(layout)
        self.reads = ReadTotals(layout)
        self.remote_prefill_failures = 0
        self.prefilled_tokens = 0
        self.generated_tokens = 0
        self.accepted_drafts = 0
        self.rejected_drafts = 0
        self.migrations_in = 0
        self.migrations_out = 0
        self.migrated_bytes = 0
        """What it has sent of streams, also of those that then stayed."""
        self.device_seconds = 0.0
        self.prefill_seconds = 0.0
        # Routers choose between local and remote prefill by these three.
        self.prefill_token = MovingAverage()
        self.decode_step = MovingAverage()
        self.transfer_tail = MovingAverage()
        """From the end of a prefill to its commit."""
        self.on_first_token: Callable[[TtftStages], None] = lambda stages: None

    def time_step(self, step: Step, seconds: float) -> None:
        self.device_seconds += seconds
        if step.chunks or step.setups:
            self.prefilled_tokens += step.prompt_tokens
        if step.prefill_tokens >= _FEWEST_PREFILL_TOKENS:
            self.prefill_token.add(seconds, step.tokens)
            self.prefill_seconds += seconds
        elif step.tokens and not step.chunks:
            self.decode_step.add(seconds)

    def expected_seconds(self, step: Step) -> float:
        """How long a step will take, going by recent ones."""
        prefill_seconds = step.tokens * self.prefill_token.seconds if step.chunks else 0.0
        return max(prefill_seconds, self.decode_step.seconds)
