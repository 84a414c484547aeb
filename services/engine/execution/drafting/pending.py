"""What each slot runs next, kept on the device so that a step can be queued before the one before it has ended.

It is one table, with a column for each slot:

    line 0          the newest token
    lines 1 to k    its drafts
    line k + 1      the newest token's position
    line k + 2      how many of the slot's rows the last step kept

A negative token t in a batch stands for element ~t of the table, so `last_sample_of` names line 0. Such a row also
takes its position from here.
"""

import numpy as np
import torch
from torch import Tensor

from transom.services.engine.scheduling.decode_batch import Slots
from transom.services.engine.step import Verdicts
from transom.services.kernels.batch import Indices

_POSITION, _KEPT_ROWS = -2, -1


class PendingTokens:
    def __init__(self, capacity: int, most_drafts: int, device: torch.device) -> None:
        self.table = torch.zeros(1 + most_drafts + 2, capacity, dtype=torch.int32, device=device)
        self._drafts = self.table[1:_POSITION]
        self._depths = torch.arange(1 + most_drafts, dtype=torch.int32, device=device)[:, None]
        self._newest_lines = torch.tensor([0, _POSITION, _KEPT_ROWS], device=device)[:, None]

    def resolve(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The true tokens and positions of a batch's rows. A missing draft runs as token 0."""
        is_pending = tokens < 0
        elements = (~tokens).clamp(min=0).long()
        pending_tokens = self.table.take(elements).clamp(min=0)
        pending_positions = (self.table[_POSITION] + self._depths).take(elements)
        return torch.where(is_pending, pending_tokens, tokens), torch.where(is_pending, pending_positions, positions)

    def set_newest(self, slots: Tensor, tokens: Tensor, positions: Tensor, kept_rows: Tensor) -> None:
        self.table[self._newest_lines, slots] = torch.stack([tokens, positions, kept_rows])

    def set_positions(self, slots: Tensor, positions: Tensor) -> None:
        self.table[_POSITION, slots] = positions

    def newest(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The slots' newest tokens, and how many rows they have kept."""
        tokens, _, kept_rows = self.table[self._newest_lines, slots]
        return tokens, kept_rows

    def set_drafts(self, slots: Tensor, drafts: Tensor) -> None:
        self._drafts[: drafts.shape[1], slots] = drafts.T


class PendingOnHost:
    """A copy of the table as a step has left it. It may be read once that step has ended."""

    def __init__(self, pending: PendingTokens) -> None:
        self._table = pending.table.to("cpu", non_blocking=True, copy=True)

    def verdicts(self, slots: Slots) -> Verdicts:
        columns = self._table.numpy()[:, slots]
        return Verdicts(columns[_KEPT_ROWS], columns[_POSITION], columns[1:_POSITION].T)

    def resolve(self, tokens: Indices, positions: Indices) -> tuple[Indices, Indices]:
        """As `PendingTokens.resolve`, but a missing draft stays NO_DRAFT."""
        table = self._table.numpy()
        is_pending = tokens < 0
        depths, slots = np.divmod(np.maximum(~tokens, 0), table.shape[1])
        return (
            np.where(is_pending, table[depths, slots], tokens),
            np.where(is_pending, table[_POSITION, slots] + depths, positions),
        )
