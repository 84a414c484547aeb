"""The two ends of a decoder: the embedding and the output head. Each rank has a share of the vocabulary."""

from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor
from torch.nn import functional

from transom.services.kernels.backend import Backend, Matrix, Norm
from transom.services.kernels.batch import Array, Batch
from transom.services.models.layers.projection import load_norm
from transom.services.models.layers.specs import DecoderSpec
from transom.services.models.loading.shard import Shard
from transom.services.models.ranks import Ranks


@dataclass(frozen=True)
class Embedding(Generic[Array]):
    backend: Backend[Array]
    ranks: Ranks
    tokens: Matrix[Array]
    own_ids: slice
    scale: float
    positions: Matrix[Array] | None

    def __call__(self, batch: Batch[Array]) -> tuple[Array, Array | None]:
        """Return the residual, and what the first norm is to add to it: the positions' embeddings, if there are any."""
        residual: Any = self.tokens.rows(batch.tokens) if self.ranks.count == 1 else self._vocab_parallel(batch.tokens)
        if self.scale != 1:
            residual *= self.scale
        update = None if self.positions is None else self.positions.rows(batch.positions)
        return residual, update

    def _vocab_parallel(self, tokens: Array) -> Array:
        """Each rank looks up the ids that it has, and gives zeros for the others."""
        ids = self.backend.tensor(tokens)
        nearest_own = ids.clamp(self.own_ids.start, self.own_ids.stop - 1)
        rows = self.tokens.rows(self.backend.array(nearest_own - self.own_ids.start))
        tensor = self.backend.tensor(rows)
        tensor.masked_fill_((nearest_own != ids)[:, None], 0)
        self.ranks.all_reduce(tensor)
        return rows


@dataclass(frozen=True)
class OutputHead(Generic[Array]):
    backend: Backend[Array]
    ranks: Ranks
    spec: DecoderSpec
    norm: Norm[Array]
    matrix: Matrix[Array]

    def logits(self, hidden: Array) -> Tensor:
        logits = self.backend.tensor(self.matrix.multiply(hidden))
        if self.ranks.count > 1:
            logits = self._all_gather(logits)
        cap = self.spec.logit_soft_cap
        if cap is None:
            return logits.float()
        return torch.tanh(logits.float() / cap) * cap

    def _all_gather(self, own_logits: Tensor) -> Tensor:
        """The ranks' shares may differ in width, so each is padded to the widest for the exchange."""
        count = self.ranks.count
        shares = [Ranks(index, count).share(self.spec.vocab_size) for index in range(count)]
        widths = [share.stop - share.start for share in shares]
        padded = functional.pad(own_logits, (0, max(widths) - own_logits.shape[1]))
        parts = self.ranks.all_gather(padded)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)


def load_embedding(shard: Shard[Array], spec: DecoderSpec) -> Embedding[Array]:
    tokens = shard.column_parallel({_embedding_name(shard, spec): spec.vocab_size})
    positions = shard.replicated("embed_positions", spec.max_positions) if spec.learned_positions else None
    # Models are trained with this factor rounded to the weights' type.
    scale = torch.tensor(spec.embedding_scale, dtype=shard.dtype).item()
    return Embedding(shard.backend, shard.ranks, tokens, shard.ranks.share(spec.vocab_size), scale, positions)


def load_output_head(shard: Shard[Array], spec: DecoderSpec, embedding: Embedding[Array]) -> OutputHead[Array]:
    norm = load_norm(shard, spec.final_norm, "norm", spec.hidden_size)
    matrix = embedding.tokens if _is_tied(shard, spec) else shard.column_parallel({"lm_head": spec.vocab_size})
    return OutputHead(shard.backend, shard.ranks, spec, norm, matrix)


def _embedding_name(shard: Shard[Array], spec: DecoderSpec) -> str:
    """Tied weights are usually stored once, and some trainers keep the head's name for them."""
    is_stored_as_head = "embed_tokens.weight" not in shard.weights and "lm_head.weight" in shard.weights
    return "lm_head" if spec.tied_embeddings and is_stored_as_head else "embed_tokens"


def _is_tied(shard: Shard[Array], spec: DecoderSpec) -> bool:
    """As in transformers, a stored head that differs from the embedding overrides the config's tie."""
    if not spec.tied_embeddings:
        return False
    if "lm_head.weight" not in shard.weights or "embed_tokens.weight" not in shard.weights:
        return True
    head = shard.weights.read("lm_head.weight", spec.vocab_size, spec.hidden_size)
    return head.equal(shard.weights.read("embed_tokens.weight", spec.vocab_size, spec.hidden_size))
