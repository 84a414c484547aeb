"""A target and its head on one sequence, without an engine."""

import numpy as np
import torch

from transom.services.engine.execution.model_runner import view_of
from transom.services.engine.startup.devices import create_backend
from transom.services.kernels.batch import flat_batch
from transom.services.kernels.cpu.cores import FixedCores
from transom.services.kvcache.layout import Layout
from transom.services.models.config import read_spec
from transom.services.models.decoder import load_decoder
from transom.services.models.drafters.config import read_drafter
from transom.services.models.drafters.loading import load_head, open_weights
from transom.services.models.loading.shard import Shard
from transom.services.models.loading.weights import Weights
from transom.services.models.mesh import Mesh
from transom.transceiver.sharding import Sharding

TOKENS_PER_BLOCK = 16
MOST_TOKENS = 128


class HeadRig:
    """The head is the target's own MTP layer, unless the folder of an EAGLE-3 head is given."""

    def __init__(self, target, eagle3=None, backend="torch", kv_only=False, stages=(None,), **shard_fields):
        spec = read_spec(target)
        self.drafter = read_drafter("eagle3" if eagle3 else "mtp", spec, target, eagle3)
        head_weights = open_weights(self.drafter, list((eagle3 or target).glob("*.safetensors")))
        ranks = shard_fields.get("mesh", Mesh()).stage
        sharding = Sharding(ranks.count, TOKENS_PER_BLOCK)
        self.layout = Layout.for_sharding(
            spec.caches + self.drafter.caches, sharding, 4, shard_fields.get("kv_element")
        )
        self.backend = create_backend(backend, torch.device("cpu"), torch.float32, FixedCores(1))
        slots, taps, width = self.layout.slots, self.drafter.taps, spec.decoder.hidden_size
        self.stages = []
        for layers in stages:
            weights = Weights(list(target.glob("*.safetensors")), spec.tensor_names, spec.quantization)
            shard = Shard(weights, self.backend, torch.float32, ranks, width, TOKENS_PER_BLOCK, **shard_fields)
            stage = load_decoder(
                shard, spec.decoder, slots, MOST_TOKENS, kv_only, layers, taps=taps, most_rows=MOST_TOKENS
            )
            self.stages.append(stage)
        self.target = self.stages[-1]
        self.head = load_head(shard, self.target, self.drafter, head_weights, slots[len(spec.caches) :], MOST_TOKENS)

        self._pages = [group.pages_per_block * MOST_TOKENS // TOKENS_PER_BLOCK for group in self.layout.groups]
        self.pool = torch.zeros(sum(self._pages), self.layout.page_bytes, dtype=torch.uint8)
        self._pools = [self.backend.array(view_of(self.pool, group, torch.float32)) for group in self.layout.groups]

    @property
    def draft_pages(self):
        """A view of those that hold the head's KV."""
        groups = zip(self.layout.groups, self._pages, strict=True)
        return self.pool[sum(pages for group, pages in groups if not group.spec.is_draft) :]

    def _batch(self, tokens, start, has_output):
        def indices(values):
            return np.array(values, np.int32)

        offsets = indices(np.cumsum([0, *self._pages[:-1]]))[:, None]
        output_rows = indices([len(tokens) - 1] if has_output and self.target.head else [])
        table = indices(range(len(self.pool)))
        batch = flat_batch(indices(tokens), indices([start]), indices([len(tokens)]), output_rows, offsets, table)
        return batch.converted(lambda array: self.backend.array(torch.from_numpy(array)))

    @torch.inference_mode()
    def run_target(self, tokens, start=0, has_output=True):
        """Return the logits after the last token, if they are wanted."""
        batch = self._batch(tokens, start, has_output)
        received = None
        for stage in self.stages[:-1]:
            received = self.backend.tensor(stage.forward(batch, self._pools, (), received))
        hidden = self.target.forward(batch, self._pools, (), received)
        return None if hidden is None else self.target.logits(hidden)[0]

    @torch.inference_mode()
    def run_head(self, following, start=0, has_output=True):
        """Run it on the features of the target's latest pass, and return the last row's state."""
        states = self.head.project(self.target.features(len(following)))
        return self.head.forward(self._batch(following, start, has_output), states, self._pools)

    def prefill(self, tokens, chunk=MOST_TOKENS):
        """Run both on all tokens but the last, and return the head's last state."""
        last = len(tokens) - 1
        for start in range(0, last, chunk):
            end = min(start + chunk, last)
            self.run_target(tokens[start:end], start, has_output=end == last)
            state = self.run_head(tokens[start + 1 : end + 1], start, has_output=end == last)
        return state

    @torch.inference_mode()
    def draft(self, state, position, count):
        """Return the drafts that follow the token at `position`, and the head's logits for each."""
        drafts, logits = [], []
        for depth in range(count):
            if depth:
                batch = self._batch(drafts[-1:], position + depth - 1, has_output=True)
                state = self.head.forward(batch, state, self._pools)
            logits.append(self.head.logits(state)[0])
            drafts.append(int(self.head.greedy(state)))
        return drafts, torch.stack(logits)

    def drafts_after(self, tokens, count=4, chunk=MOST_TOKENS):
        return self.draft(self.prefill(tokens, chunk), len(tokens) - 1, count)

    def acceptance(self, prompt, length, loses_kv=False):
        """For each of two depths, the share of the drafts that the target's greedy reply bears out."""
        tokens = [*prompt, int(self.run_target(prompt).argmax())]
        state = self.run_head(tokens[1:])
        guesses = []
        for position in range(len(prompt), len(prompt) + length + 1):
            guesses.append(self.draft(state, position, 2)[0])
            tokens.append(int(self.run_target(tokens[-1:], position).argmax()))
            if loses_kv:
                self.draft_pages.zero_()
            state = self.run_head(tokens[-1:], position)
        reply = torch.tensor(tokens[len(prompt) + 1 :])
        return (torch.tensor(guesses[:-1]) == reply.unfold(0, 2, 1)).cumprod(1).float().mean(0).tolist()
