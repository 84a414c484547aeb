"""What each layer computes, as plain values that a family composes. This package imports no torch.

A spec's `matrices` method lists its weights, other than norms and biases, so that they can be sized without being read.

A new field that changes the model's KV or its answers needs a place in identity.py.
"""

from transom.services.models.layers.specs.attention import (
    AttentionSpec,
    IndexerSpec,
    MlaSpec,
    QueryScaling,
    RopeParameters,
    kv_heads_per_rank,
)
from transom.services.models.layers.specs.compressed import CompressedAttentionSpec, CompressorSpec, EntryIndexerSpec
from transom.services.models.layers.specs.decoder import (
    DeclaredSettings,
    DecoderSpec,
    LayerInputSpec,
    LayerSpec,
    MixerSpec,
    mixer_prefix,
)
from transom.services.models.layers.specs.hyper_connections import HyperConnectionSpec
from transom.services.models.layers.specs.mlp import MlpSpec, MoeSpec, SideMoeSpec
from transom.services.models.layers.specs.norm import NormSpec
from transom.services.models.layers.specs.recurrent import RecurrentSpec

__all__ = [
    "AttentionSpec",
    "CompressedAttentionSpec",
    "CompressorSpec",
    "DeclaredSettings",
    "DecoderSpec",
    "EntryIndexerSpec",
    "HyperConnectionSpec",
    "IndexerSpec",
    "LayerInputSpec",
    "LayerSpec",
    "MixerSpec",
    "MlaSpec",
    "MlpSpec",
    "MoeSpec",
    "NormSpec",
    "QueryScaling",
    "RecurrentSpec",
    "RopeParameters",
    "SideMoeSpec",
    "kv_heads_per_rank",
    "mixer_prefix",
]
