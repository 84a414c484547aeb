"""A matrix of a checkpoint, or a cut of one, which is read only when its turn comes to be copied."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from transom.services.kernels.quantization.formats import WeightFormat
from transom.services.kernels.quantization.rounding import quantize
from transom.services.models.loading.cuts import Cut
from transom.services.models.loading.files.read_ahead import Footprint, read_now


@dataclass(frozen=True)
class StoredMatrix:
    read: Callable[[], Any]
    """Returns a QuantizedWeight if there is a format, and a tensor if not."""
    format: WeightFormat | None = None
    order: Tensor | None = None
    """With act-order, columns are sorted by their group. This is the input that each of them belongs to."""
    footprint: Footprint = field(default_factory=Footprint)
    """The bytes of the files that `read` touches."""
    cut: Cut | None = None
    """Which part of the checkpoint's matrix this is. None if no adapter can change it."""

    def named(self, name: str, outputs: int, inputs: int) -> Self:
        """Keep track of the cuts of a matrix that is still whole."""
        return replace(self, cut=Cut(name, range(outputs), range(inputs) if self.order is None else self.order))

    def take_rows(self, rows: slice | Tensor) -> Self:
        footprint = self.footprint.take_rows(rows)
        cut = self.cut and self.cut.take_rows(rows)
        if self.format is None:
            return replace(self, read=lambda: self.read()[rows], footprint=footprint, cut=cut)
        return replace(self, read=lambda: self.read().take_rows(rows), footprint=footprint, cut=cut)

    def take_columns(self, columns: slice) -> Self:
        """A cut that the format cannot have leaves the matrix wide."""
        packing = self.format and self.format.cut_at(columns.start)
        order = None if self.order is None else self.order[columns]
        narrower = replace(self, format=packing, order=order, cut=self.cut and self.cut.take_columns(columns))
        if packing is None:
            return replace(narrower, read=lambda: self.widened().read()[:, columns])
        return replace(narrower, read=lambda: self.read().take_columns(columns))

    def rounded(self, target: WeightFormat | None) -> Self:
        return self if target is None else replace(self, read=lambda: quantize(self.read(), target), format=target)

    def widened(self) -> Self:
        return self if self.format is None else replace(self, read=lambda: self.read().dequantize(), format=None)

    def plain(self) -> Tensor:
        """Read it as a wide tensor whose columns are in the order of the inputs."""
        read_now([self.footprint])
        weight: Tensor = self.widened().read()
        return weight if self.order is None else weight[:, self.order.argsort()]

    def unpacked(self) -> "StoredMatrix":
        """What `plain` reads. It must have all of its columns."""
        return StoredMatrix(self.plain, cut=self.cut and self.cut._replace(columns=range(len(self.cut.columns))))

    def fuses_with(self, other: Self) -> bool:
        if self.order is None or other.order is None:
            return self.format == other.format and self.order is other.order
        return self.format == other.format and torch.equal(self.order, other.order)
