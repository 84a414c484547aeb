"""All that Transom knows of a model before it reads the weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd
from typing import Any

from transom import TransomError
from transom.services.models.identity import write_identity
from transom.services.models.layers.specs import AttentionSpec, DecoderSpec, MlaSpec
from transom.services.models.loading.names import TensorNames
from transom.services.models.quantization.scheme import Quantization
from transom.services.models.vision import VisionSpec
from transom.transceiver.cache_specs import CacheSpec
from transom.transceiver.windows import Window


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
        """What each layer keeps of a sequence. None for a layer that keeps nothing of its own."""
        return tuple(layer.attention.cache for layer in self.decoder.layers)

    @property
    def windows(self) -> tuple[Window, ...]:
        """One for each layer."""
        return tuple(layer.attention.window for layer in self.decoder.layers)

    @property
    def kv_heads(self) -> int:
        return self._cached_attention().kv_heads

    @property
    def head_size(self) -> int:
        return self._cached_attention().head_size

    @property
    def mla(self) -> MlaSpec | None:
        """The first layer's attention, if the cache holds MLA's latents rather than K and V."""
        attention = self._cached_attention()
        return attention if isinstance(attention, MlaSpec) else None

    def _cached_attention(self) -> AttentionSpec | MlaSpec:
        """The cache has entries of one shape, so the first layer can speak for all."""
        attentions = [layer.attention for layer in self.decoder.layers]
        if len({(type(each), each.kv_heads, each.head_size) for each in attentions}) > 1:
            raise TransomError("layers whose KV differs in shape are not supported")
        return attentions[0]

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

    def check_ranks(self, ranks: int) -> None:
        """Refuse a tensor-parallel size that cannot share out the heads, and name the sizes that can."""
        query_heads = gcd(*(layer.attention.query_heads for layer in self.decoder.layers))
        kv_heads = self.kv_heads

        def works(size: int) -> bool:
            splits_or_copies_kv = kv_heads % size == 0 or size % kv_heads == 0
            return query_heads % size == 0 and splits_or_copies_kv

        if not works(ranks):
            sizes = ", ".join(str(size) for size in range(1, query_heads + 1) if works(size))
            raise TransomError(
                f"--tensor-parallel-size {ranks} does not divide the model's {query_heads} query heads and "
                f"{kv_heads} KV heads; these sizes would: {sizes}"
            )

    def describe_windows(self) -> str:
        windows = self.windows
        phrases = []
        for window in dict.fromkeys(windows):
            kind = "full attention" if window is None else f"a {window}-token window"
            phrases.append(f"{windows.count(window)} layers with {kind}")
        return ", ".join(phrases)


def _yarn_positions(decoder: DecoderSpec) -> int:
    """Return how many positions YaRN gives the whole model, or 0 if a layer cannot go past the config's length."""
    lengths = []
    for layer in decoder.layers:
        rope: Mapping[str, Any] = layer.attention.rope or {}
        rope_type = rope.get("rope_type")
        if rope_type == "yarn" and rope["factor"]:
            lengths.append(int(rope["original_max_position_embeddings"] * rope["factor"]))
        # A windowed layer sees the same distances at any length, unless its angles change with the length.
        elif layer.attention.window is None or rope_type == "dynamic":
            return 0
    return min(lengths, default=0)
