"""Runs the vision tower, and keeps its latest outputs.

The prefix cache reuses an image only after the same words. This cache serves the same image after other words, a tile
that two chunks share, and a prompt that is computed again after a preemption.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Self

from torch import Tensor

from transom.proto.images import Tile
from transom.services.engine.tiles import TileRows, visible_ends
from transom.services.kernels.batch import Batch, Indices
from transom.services.models.vision import VisionSpec


class TileEncoder:
    def __init__(self, vision: VisionSpec, tower: Callable[[bytes], Tensor], cache_bytes: int) -> None:
        self.vision = vision
        self._tower = tower
        self._cache_bytes = cache_bytes
        self._embeddings: OrderedDict[bytes, Tensor] = OrderedDict()
        """By digest, least recently used first."""

        # Running totals, for the metrics.
        self.encoded_tiles = 0
        self.reused_tiles = 0

    @property
    def most_bytes(self) -> int:
        """How much memory its cache may come to take."""
        return self._cache_bytes

    def emptied(self) -> Self:
        """The same tower, with a new cache and new totals."""
        return type(self)(self.vision, self._tower, self._cache_bytes)

    def masked(self, batch: Batch[Indices], tiles: tuple[TileRows, ...]) -> Batch[Indices]:
        """The batch, with the attention mask that the model wants for its tiles."""
        if not self.vision.is_bidirectional:
            return batch
        return replace(batch, visible_ends=visible_ends(batch.positions, tiles))

    def embeddings(self, tiles: tuple[TileRows, ...]) -> Iterator[tuple[slice, Tensor]]:
        """Yield each tile's rows of the batch, and their embeddings. The tower runs only as they are taken."""
        for tile, tokens, rows in tiles:
            yield rows, self._encode(tile)[tokens]

    def _encode(self, tile: Tile) -> Tensor:
        if tile.digest in self._embeddings:
            self.reused_tiles += 1
            self._embeddings.move_to_end(tile.digest)
            return self._embeddings[tile.digest]

        self.encoded_tiles += 1
        embeddings = self._tower(tile.pixels)
        self._embeddings[tile.digest] = embeddings
        # All tiles have one size. The newest stays in any case, since the next chunk may have the rest of it.
        if len(self._embeddings) > max(1, self._cache_bytes // embeddings.nbytes):
            self._embeddings.popitem(last=False)
        return embeddings


class TileCounter(TileEncoder):
    """What a stage after the first has. It needs the mask, and the first rank needs the totals for its metrics.

    Its tower gives tensors with a size but no memory. So it evicts as the real cache does, and counts the same.
    """

    @property
    def most_bytes(self) -> int:
        return 0

    def embeddings(self, tiles: tuple[TileRows, ...]) -> Iterator[tuple[slice, Tensor]]:
        for rows in tiles:
            self._encode(rows.tile)
        return iter(())
