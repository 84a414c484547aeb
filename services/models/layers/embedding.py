"""The two ends of a decoder: the embedding and the output head. Each rank has a share of the vocabulary."""

from dataclasses import dataclass
from typing import Any, Generic, cast

import torch
from torch import Tensor
from torch.nn import functional

from transom.services.kernels.backend import Backend, Matrix
from transom.services.kernels.batch import Array
from transom.services.models.layers.specs import DecoderSpec
from transom.services.models.loading.cuts import Cut
from transom.services.models.loading.projections import Projection, load_matrix
from transom.services.models.loading.shard import Shard
from transom.services.models.loading.stored import StoredMatrix
from transom.services.models.ranks import Ranks


@dataclass(frozen=True)
class TokenTable(Generic[Array]):
    """A scaled row for each token id."""

    backend: Backend[Array]
    ranks: Ranks
    matrix: Matrix[Array]
    own_ids: slice
    scale: float

    def __call__(self, tokens: Array) -> Array:
        rows: Any = self.matrix.rows(tokens) if self.ranks.count == 1 else self._vocab_parallel(tokens)
        if self.scale != 1:
            rows *= self.scale
        return cast(Array, rows)

    def _vocab_parallel(self, tokens: Array) -> Array:
        """Each rank looks up the ids that it has, and gives zeros for the others."""
        ids = self.backend.tensor(tokens)
        nearest_own = ids.clamp(self.own_ids.start, self.own_ids.stop - 1)
        rows = self.matrix.rows(self.backend.array(nearest_own - self.own_ids.start))
        tensor = self.backend.tensor(rows)
        tensor.masked_fill_((nearest_own != ids)[:, None], 0)
        self.ranks.all_reduce(tensor)
        return rows


@dataclass(frozen=True)
class OutputHead(Generic[Array]):
    backend: Backend[Array]
    ranks: Ranks
    spec: DecoderSpec
    projection: Projection[Array]

    def logits(self, hidden: Array) -> Tensor:
        logits = self.backend.tensor(self.projection(hidden))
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


def load_embedding(shard: Shard[Array], spec: DecoderSpec) -> TokenTable[Array]:
    own_rows = _open_vocabulary(shard, spec, _embedding_name(shard, spec))
    return load_token_table(shard, own_rows, spec.vocab_size, spec.embedding_scale)


def load_token_table(shard: Shard[Array], own_rows: StoredMatrix, vocab_size: int, scale: float) -> TokenTable[Array]:
    # Models are trained with this factor rounded to the weights' type.
    scale = torch.tensor(scale, dtype=shard.dtype).item()
    return TokenTable(shard.backend, shard.ranks, _load_table(shard, own_rows), shard.ranks.share(vocab_size), scale)


def load_learned_positions(shard: Shard[Array], spec: DecoderSpec) -> Matrix[Array]:
    return _load_table(shard, shard.open("embed_positions", spec.max_positions, spec.hidden_size))


def load_output_head(shard: Shard[Array], spec: DecoderSpec, embedding: TokenTable[Array] | None) -> OutputHead[Array]:
    """A stage that lacks the `embedding` loads a copy of its own for a tied head."""
    projection: Projection[Array]
    if _is_tied(shard, spec):
        projection = (embedding or load_embedding(shard, spec)).matrix.multiply
        if shard.adapters is not None:
            whole = Cut("lm_head", range(spec.vocab_size), range(spec.hidden_size))
            projection = shard.adapters.adaptable(projection, [whole.take_rows(shard.ranks.share(spec.vocab_size))])
    else:
        projection = shard.fuse([_open_vocabulary(shard, spec, "lm_head")], [])
    return OutputHead(shard.backend, shard.ranks, spec, projection)


def _open_vocabulary(shard: Shard[Array], spec: DecoderSpec, name: str) -> StoredMatrix:
    stored = shard.open(name, spec.vocab_size, spec.hidden_size)
    return shard.rounded(stored.take_rows(shard.ranks.share(spec.vocab_size)), "head")


def _load_table(shard: Shard[Array], stored: StoredMatrix) -> Matrix[Array]:
    """Rows are looked up as they are stored, so act-order is undone."""
    return load_matrix(shard.backend, [stored if stored.order is None else StoredMatrix(stored.plain)], None)


def _embedding_name(shard: Shard[Array], spec: DecoderSpec) -> str:
    """Tied weights are usually stored once, and some trainers keep the head's name for them."""
    is_stored_as_head = is_stored(shard, "lm_head") and not is_stored(shard, "embed_tokens")
    return "lm_head" if spec.tied_embeddings and is_stored_as_head else "embed_tokens"


def is_stored(shard: Shard[Array], name: str) -> bool:
    return f"{name}.weight" in shard.weights or shard.weights.is_quantized(name)


def _is_tied(shard: Shard[Array], spec: DecoderSpec) -> bool:
    """As in transformers, a stored head that differs from the embedding overrides the config's tie."""
    if not spec.tied_embeddings:
        return spec.is_head_optional and not is_stored(shard, "lm_head")
    if _embedding_name(shard, spec) == "lm_head" or not is_stored(shard, "lm_head"):
        return True
    if shard.weights.is_quantized("lm_head") or shard.weights.is_quantized("embed_tokens"):
        return False
    head = shard.weights.read("lm_head.weight", spec.vocab_size, spec.hidden_size)
    return head.equal(shard.weights.read("embed_tokens.weight", spec.vocab_size, spec.hidden_size))
