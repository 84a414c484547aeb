"""A checkpoint's decoder without an engine, which a test or a benchmark gives its steps by hand."""

from dataclasses import replace

import numpy as np
import torch

from transom.services.engine.execution.model_runner import view_of
from transom.services.engine.startup import devices
from transom.services.kernels.batch import flat_batch
from transom.services.kernels.cpu.cores import FixedCores
from transom.services.kvcache.layout import Layout
from transom.services.models.config import read_spec
from transom.services.models.decoder import load_decoder
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.models.loading.shard import Shard
from transom.services.models.loading.weights import Weights
from transom.services.models.ranks import Ranks
from transom.transceiver.sharding import Sharding

MOST_DECODE_ROWS = 32


class SteppedDecoder:
    """Each of its sequences owns pages for `length` tokens, which are NaN until they are written."""

    def __init__(self, model, backend, sequences, length, tokens_per_block=4, kv_element=None, threads=2):
        checkpoint = find_checkpoint(str(model), None)
        spec = read_spec(checkpoint.folder)
        dtype = torch.float32
        layout = Layout.for_sharding(spec.caches, Sharding(1, tokens_per_block), dtype.itemsize, kv_element)
        self._backend = devices.create_backend(backend, torch.device("cpu"), dtype, FixedCores(threads))
        weights = Weights(checkpoint.weight_files(), spec.tensor_names, spec.quantization)
        sizes = (spec.decoder.hidden_size, tokens_per_block, kv_element)
        shard = Shard(weights, self._backend, dtype, Ranks(), *sizes, most_decode_rows=MOST_DECODE_ROWS)
        self.decoder = load_decoder(shard, spec.decoder, layout.slots, length, kv_only=False)

        blocks = [layout.blocks_for(length) if group.spec.can_rewind else 1 for group in layout.groups]
        pages = np.repeat(
            [count * group.pages_per_block for count, group in zip(blocks, layout.groups, strict=True)], sequences
        )
        self._offsets = (pages.cumsum() - pages).astype(np.int32).reshape(-1, sequences)
        pool = torch.full((pages.sum(), layout.page_bytes), 0xFF, dtype=torch.uint8)
        self._page_table = np.arange(len(pool), dtype=np.int32)
        self._pools = [self._backend.array(view_of(pool, group, dtype)) for group in layout.groups]

    @torch.inference_mode()
    def step(self, streams=(), chunks=(), accepted=None):
        """Both have (sequence, first position, tokens). A stream's later tokens are drafts, of which `accepted` stay.

        Returns the hidden state of every token of the streams.
        """
        rows = [(owner, start + i, [token], i) for owner, start, tokens in streams for i, token in enumerate(tokens)]
        owners, starts, tokens, depths = zip(*rows, *[(*chunk, 0) for chunk in chunks], strict=True)
        arrays = (np.concatenate(tokens), starts, list(map(len, tokens)), range(len(rows)))
        offsets = self._offsets.take(owners, axis=1)
        batch = flat_batch(*(np.array(array, np.int32) for array in arrays), offsets, self._page_table)
        batch = replace(batch, draft_depths=np.array(depths, np.int32))
        placed = batch.converted(lambda array: self._backend.array(torch.from_numpy(array)))
        hidden = self.decoder.forward(placed, self._pools, ())

        states = self.decoder.draft_states
        runs = states and states.runs_of(batch)
        if runs:
            first_rows = np.flatnonzero(batch.draft_depths[: len(rows)] == 0)
            last_rows = torch.tensor(first_rows + accepted, dtype=torch.int32)
            states.keep(runs.converted(torch.from_numpy), last_rows, self._pools)
        return None if hidden is None else self._backend.tensor(hidden).clone()
