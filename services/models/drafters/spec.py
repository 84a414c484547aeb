"""All that Transom knows of a drafter's model before it reads the weights."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Literal

from transom.services.models.layers.specs import DecoderSpec, mixer_prefix
from transom.services.models.layers.taps import Taps
from transom.services.models.quantization.matrices import MatrixSpec
from transom.services.models.spec import ModelSpec
from transom.transceiver.cache_specs import CacheSpec

ModelMethod = Literal["draft_model", "eagle3", "mtp"]


@dataclass(frozen=True)
class Eagle3Spec:
    """What an EAGLE-3 head has besides its layers. The fields that begin with `norm` are named as in its config."""

    taps: Taps
    norm_before_residual: bool
    """The first layer's residual is the normalized state."""
    norm_before_fc: bool
    """One norm spans all features."""
    norm_each_tap: bool
    norm_output: bool
    """The state is fed back after the final norm, rather than before."""
    has_embedding: bool
    """Whether its maker stores one. This only sizes it: the loader sees which tensors there are."""

    def matrices(self, own: DecoderSpec, target: DecoderSpec, ranks: int, kv_only: bool) -> Iterator[MatrixSpec]:
        yield MatrixSpec("fc", "attention", own.hidden_size, self.taps.count * target.hidden_size)
        if self.has_embedding:
            yield MatrixSpec("embed_tokens", "embedding", target.vocab_size, own.hidden_size, "outputs")
        first_attention = mixer_prefix("layers.0", own.mixers[0])
        doubled = [f"{first_attention}.{name}" for name in ("q_proj", "k_proj", "v_proj")]
        for matrix in own.matrices(ranks, kv_only=kv_only):
            if matrix.role != "embedding":
                yield matrix._replace(inputs=2 * matrix.inputs) if matrix.name in doubled else matrix


@dataclass(frozen=True)
class MtpSpec:
    """Multi-token prediction, by the first such layer of the target's checkpoint. It has the target's vocabulary."""

    layer: int
    """Its number in the names of its tensors."""

    @property
    def taps(self) -> Taps:
        return Taps(final_state=True)

    def matrices(self, own: DecoderSpec, target: DecoderSpec, ranks: int, kv_only: bool) -> Iterator[MatrixSpec]:
        yield MatrixSpec("eh_proj", "wide", own.hidden_size, 2 * own.hidden_size)
        for matrix in own.matrices(ranks, kv_only=kv_only):
            if matrix.role not in ("embedding", "head"):
                yield matrix._replace(name=matrix.name.replace("layers.0.", f"layers.{self.layer}."))


@dataclass(frozen=True)
class DrafterSpec:
    method: ModelMethod
    target: ModelSpec
    model: ModelSpec
    """The drafter's own layers and vocabulary, and how its checkpoint stores them."""
    head: Eagle3Spec | MtpSpec | None = None
    """None for a draft model."""

    @property
    def caches(self) -> tuple[CacheSpec | None, ...]:
        """As `ModelSpec.caches`, but marked as a drafter's."""
        return tuple(cache and cache.as_draft() for cache in self.model.caches)

    @property
    def looks_ahead(self) -> bool:
        """Whether a token's KV depends on the token after it, which its key must then cover."""
        return self.head is not None

    @property
    def taps(self) -> Taps | None:
        """What the target must keep of each pass."""
        return None if self.head is None else self.head.taps

    def identity(self) -> str:
        """What two workers must share to use each other's draft KV, besides the weights and the target's identity."""
        head = {} if self.head is None else asdict(self.head)
        head.pop("has_embedding", None)
        return json.dumps({"method": self.method} | head | self.model.identity())

    def tensor_fault(self, ranks: int) -> str | None:
        """Why that many tensor-parallel ranks cannot share out the drafter's heads, if they cannot."""
        fault = self.model.tensor_fault(ranks)
        return fault and fault.replace("the model's", "the drafter's")

    def rounding(self, quantization: str | None) -> str | None:
        """The target's --quantization is also the drafter's, unless that is quantized already."""
        return None if self.model.quantization.rules else quantization

    def matrices(self, ranks: int, kv_only: bool = False) -> Iterator[MatrixSpec]:
        """Those that it does not share with the target."""
        if self.head is None:
            return self.model.decoder.matrices(ranks, kv_only=kv_only)
        return self.head.matrices(self.model.decoder, self.target.decoder, ranks, kv_only)
