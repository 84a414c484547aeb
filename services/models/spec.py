"""All that Transom knows of a model before it reads the weights."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transom import TransomError
from transom.services.models.identity import write_identity
from transom.services.models.layers.specs import (
    AttentionSpec,
    CompressedAttentionSpec,
    CompressorSpec,
    DecoderSpec,
    MixerSpec,
    MlaSpec,
    RecurrentSpec,
)
from transom.services.models.loading.names import TensorNames
from transom.services.models.quantization.scheme import Quantization
from transom.services.models.vision import VisionSpec
from transom.transceiver.cache_specs import CacheSpec


@dataclass(frozen=True)
class ModelSpec:
    """A model's layers and how its checkpoint stores them, with what the router and the cache ask about them."""

    model_type: str
    identity_version: int
    decoder: DecoderSpec
    checkpoint_dtype: str
    tensor_names: TensorNames
    quantization: Quantization
    vision: VisionSpec | None = None
    """None unless the model can be served with images."""
    draft_caches: tuple[CacheSpec | None, ...] = ()
    """Those of a drafter that a worker runs beside the model."""

    @property
    def vocab_size(self) -> int:
        return self.decoder.vocab_size

    @property
    def max_positions(self) -> int:
        """The config's `max_position_embeddings`, or the length that YaRN scales to if that is more.

        The identity keeps the config's value: the KV of a position does not depend on how many may follow it.
        """
        return max(self.decoder.max_positions, _yarn_positions(self.decoder))

    @property
    def caches(self) -> tuple[CacheSpec | None, ...]:
        """All that a worker keeps of a sequence. A drafter's come last, and so are in a pipeline's last stage."""
        return self.own_caches + self.draft_caches

    @property
    def own_caches(self) -> tuple[CacheSpec | None, ...]:
        """What the layers keep of a sequence, in order: one cache or several for each, or None if it keeps nothing."""
        return tuple(cache for layer in self.decoder.layers for cache in layer.caches or [None])

    def identity(self) -> dict[str, str]:
        """The fields that two workers must share, as text. It also names the disk cache's entries."""
        return write_identity(self.model_type, self.identity_version, self.decoder)

    def weights_identity(self, fingerprint: str, round_to: str | None) -> str:
        """Name the weights that a worker computes with: the files' bytes, and how they are read or rounded.

        This is frozen as the identity is. A change to how --quantization rounds needs other words here.
        """
        if round_to is not None:
            return f"{fingerprint} rounded to {round_to}"
        # MXFP4 can be read in one way only, and the first release names it by its bytes alone.
        if all(rule.scheme.storage == "mxfp4" for rule in self.quantization.rules):
            return fingerprint
        return f"{fingerprint} as {self.quantization.describe()}"

    def check_quantization(self, round_to: str | None) -> None:
        if round_to is not None and self.quantization.rules:
            raise TransomError(
                f"--quantization {round_to} is for 16- and 32-bit checkpoints; this one is quantized already, "
                f"to {self.quantization.describe()}, and needs no flag"
            )

    def length_limit(self, requested: int | None) -> int:
        """The most tokens that a request may have, given --max-model-len."""
        if requested is not None and requested > self.max_positions:
            raise TransomError(f"--max-model-len is {requested}, but the model has {self.max_positions} positions")
        return requested or self.max_positions

    @property
    def tensor_sizes(self) -> list[int]:
        """The numbers of tensor-parallel ranks that can share out the heads."""
        mixers = self.decoder.mixers
        most = max(mixer.key_heads if isinstance(mixer, RecurrentSpec) else mixer.query_heads for mixer in mixers)
        return [size for size in range(1, most + 1) if all(mixer.suits(size) for mixer in mixers)]

    def tensor_fault(self, ranks: int) -> str | None:
        """Why that many cannot, if they cannot."""
        unsuited = [mixer for mixer in self.decoder.mixers if not mixer.suits(ranks)]
        if not unsuited:
            return None
        return (
            f"--tensor-parallel-size {ranks} does not divide the model's {unsuited[0].describe_heads()}; "
            f"these sizes would: {', '.join(map(str, self.tensor_sizes))}"
        )

    def describe_windows(self) -> str:
        counts = Counter(map(_describe_reach, self.decoder.mixers))
        return ", ".join(f"{count} layers with {reach}" for reach, count in counts.items())


def _describe_reach(mixer: MixerSpec) -> str:
    match mixer:
        case RecurrentSpec():
            return "a recurrent state"
        case AttentionSpec(kv_source=int()):
            return "another layer's KV"
        case AttentionSpec(is_chunked=True):
            return f"{mixer.window}-token chunks"
        case MlaSpec(is_sparse=True):
            return "sparse attention"
        case CompressedAttentionSpec(compressor=CompressorSpec(tokens_per_entry=rate)):
            return f"a {mixer.window}-token window and an entry for every {rate} tokens"
    return "full attention" if mixer.window is None else f"a {mixer.window}-token window"


def _yarn_positions(decoder: DecoderSpec) -> int:
    """Return how many positions YaRN gives the whole model, or 0 if a layer cannot go past the config's length."""
    lengths = []
    for attention in decoder.attentions:
        rope: Mapping[str, Any] = attention.rope or {}
        rope_type = rope.get("rope_type")
        sees_all = attention.window is None or any(cache.keeps_all for cache in attention.caches)
        if rope_type == "yarn" and rope["factor"]:
            lengths.append(int(rope["original_max_position_embeddings"] * rope["factor"]))
        # A windowed layer sees the same distances at any length, unless its angles change with the length.
        elif sees_all or rope_type == "dynamic":
            return 0
    return min(lengths, default=0)
