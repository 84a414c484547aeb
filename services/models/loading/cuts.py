"""Which part of a checkpoint's matrix a projection holds. An adapter's weights for it must be cut in the same way."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

Selection = range | Tensor


class Cut(NamedTuple):
    name: str
    rows: Selection
    columns: Selection
    """Both are in the order that the projection has them in."""

    def take_rows(self, rows: slice | Tensor) -> "Cut":
        return self._replace(rows=_narrowed(self.rows, rows))

    def take_columns(self, columns: slice) -> "Cut":
        return self._replace(columns=_narrowed(self.columns, columns))


class Adapting(Protocol):
    """What layers need of a rank's adapter slots."""

    def adaptable(self, projection: Callable[[Any], Any], cuts: Sequence[Cut]) -> Callable[[Any], Any]:
        """Wrap the product with these cuts, whose outputs follow one another."""

    def adaptable_by_head(
        self, projection: Callable[[Tensor], Tensor], cuts: Sequence[Cut], is_transposed: bool
    ) -> Callable[[Tensor], Tensor]:
        """Wrap the product of (tokens, heads, inputs) with a cut for each head, or with its transpose."""

    def select(self, row_slots: Any) -> None:
        """Say which slot each row has, in the projections that follow."""


def _narrowed(selection: Selection, part: slice | Tensor) -> Selection:
    if isinstance(selection, Tensor):
        return selection[part]
    return selection[part] if isinstance(part, slice) else selection.start + selection.step * part.to(torch.int64)
