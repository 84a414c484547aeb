"""Owns the KV tensor, and runs one step on it."""

from typing import Any

import torch

from transom import TransomError
from transom.services.engine.sampler import sample
from transom.services.engine.step import Sample, Step
from transom.services.kvcache.layout import Layout
from transom.services.models.decoder import Decoder


def allocate_pool(layout: Layout, pages: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    try:
        return torch.empty(pages, *layout.page_shape, dtype=dtype, device=device)
    except RuntimeError:
        raise TransomError(
            f"{device} has no room for a KV cache of {pages * layout.page_bytes:,} bytes; lower --kv-cache-size"
        ) from None


class Runner:
    def __init__(self, decoder: Decoder[Any], pool: torch.Tensor) -> None:
        self.pool = pool
        self._decoder = decoder
        self._pool_array = decoder.backend.array(pool)

    def page_bytes(self) -> Any:
        """The pool as rows of bytes, in the form that UCX sends and receives in place."""
        pages = self.pool.view(torch.uint8).flatten(1)
        return pages if pages.is_cuda else pages.numpy()

    def run(self, step: Step) -> list[Sample]:
        """When this returns, the step's KV is in the pool, and the device no longer touches the pool."""
        backend = self._decoder.backend
        with torch.inference_mode():
            batch = step.batch.converted(lambda array: backend.array(torch.from_numpy(array)))
            logits = self._decoder.forward(batch, self._pool_array)
            samples = [] if logits is None else sample(logits, step.draws)
        if self.pool.is_cuda:
            torch.cuda.synchronize(self.pool.device)
        return samples
