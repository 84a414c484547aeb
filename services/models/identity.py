"""Writes a model's identity: the named strings that two workers must share, and that key the disk cache.

Every name and format here is frozen, whatever the specs call the same thing. Releases compare identities string for
string, so a change for an existing model splits fleets and orphans disk caches. These rules let the identity grow:

- A field is left out while it has its default. Give a new field the default that all existing models have.
- A field that layers share is written once. Where they differ, it lists the value of each layer that has the field.
- A fix that changes the KV of a family raises that family's `identity_version`, and changes nothing here.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from transom.services.models.layers.specs import (
    AttentionSpec,
    CompressedAttentionSpec,
    DecoderSpec,
    HyperConnectionSpec,
    IndexerSpec,
    LayerInputSpec,
    LayerSpec,
    MixerSpec,
    MlaSpec,
    MlpSpec,
    MoeSpec,
    NormSpec,
    RecurrentSpec,
    RopeParameters,
)

Fields = Iterator[tuple[str, object]]

# Each field and its default. The order decides which field a refusal names, when several differ.
_DEFAULTS: dict[str, object] = {
    "model_type": None,
    "version": 1,
    **dict.fromkeys(["vocab_size", "hidden_size", "mlp_size", "query_heads", "kv_heads", "head_size"]),
    **dict.fromkeys(["max_positions", "windows", "attention_scale", "norm_epsilon", "activation", "tied_embeddings"]),
    **dict.fromkeys(["full_rope", "window_rope"]),
    "gated_mlp": True,
    **dict.fromkeys(["qkv_bias", "output_bias", "mlp_bias", "layer_norm"], False),
    "norm_offset": 0.0,
    "qk_norm": False,
    "post_norms": False,
    "embedding_scale": 1.0,
    **dict.fromkeys(["attention_soft_cap", "logit_soft_cap"]),
    "has_sinks": False,
    "latent": None,
    "experts": None,
    "draft_layers": 0,
    "mla_norm_epsilon": 1e-6,
    **dict.fromkeys(["moe_layers", "moe_bias", "learned_positions"]),
    "mixer": "attention",
    "has_mlp": True,
    "norm_weight": True,
    **dict.fromkeys(["chunked", "interleaved_rope", "value_norm", "output_gate"], False),
    "value_projection": True,
    **dict.fromkeys(["rotary_size", "query_scaling", "kv_source", "recurrence", "moe_latent_size", "layer_input"]),
    **dict.fromkeys(["shared_expert_gate", "side_moe", "layer_scale"], False),
    "gated_experts": True,
    "activation_limit": None,
    "hashed_experts": False,
    **dict.fromkeys(["compressed_attention", "compressor", "entry_indexer", "hyper_connections"]),
    "optional_head": False,
    "joint_qk_norm": False,
    "indexer": None,
    "shares_choice": False,
}


def write_identity(model_type: str, version: int, decoder: DecoderSpec) -> dict[str, str]:
    values: dict[str, list[object]] = defaultdict(list)
    for name, value in [("model_type", model_type), ("version", version), *_decoder_fields(decoder)]:
        values[name].append(value)
    for name, value in _declared_fields(decoder):
        values.setdefault(name, [value])

    identity = {}
    for name in sorted(values, key=list(_DEFAULTS).index):
        if any(value != _DEFAULTS[name] for value in values[name]):
            identity[name] = _once_or_listed(values[name])
    return identity


def _once_or_listed(values: Sequence[object]) -> str:
    texts = [str(value) for value in values]
    if len(set(texts)) == 1:
        return texts[0]
    return f"[{', '.join(texts)}]"


def _decoder_fields(decoder: DecoderSpec) -> Fields:
    layers = decoder.layers
    yield from {
        "vocab_size": decoder.vocab_size,
        "hidden_size": decoder.hidden_size,
        "max_positions": decoder.max_positions,
        "windows": tuple(attention.window for attention in decoder.attentions),
        "tied_embeddings": decoder.tied_embeddings,
        "optional_head": decoder.is_head_optional,
        "embedding_scale": decoder.embedding_scale,
        "logit_soft_cap": decoder.logit_soft_cap,
        "draft_layers": decoder.draft_layers,
        "hyper_connections": _hyper_connections_text(decoder.hyper_connections),
    }.items()

    # A model without RoPE is taken to have learned positions.
    has_rope = any(attention.rope is not None for attention in decoder.attentions)
    if decoder.learned_positions == has_rope:
        yield "learned_positions", decoder.learned_positions

    # If a model has MoE layers, they are taken to be all those from the first on.
    first_moe_layer = decoder.declared.first_moe_layer
    moe_layers = tuple(index for index, layer in enumerate(layers) if isinstance(layer.mlp, MoeSpec))
    if moe_layers and moe_layers != tuple(range(max(first_moe_layer, 0), len(layers))):
        yield "moe_layers", moe_layers

    for layer in layers:
        yield from _layer_fields(layer, first_moe_layer)
    yield from _norm_fields(decoder.final_norm)


def _declared_fields(decoder: DecoderSpec) -> Fields:
    """These count only where no layer has the field."""
    yield "full_rope", _rope_text(decoder.declared.full_rope)
    yield "window_rope", _rope_text(decoder.declared.window_rope)
    yield "mlp_size", decoder.declared.mlp_size
    yield "mlp_bias", decoder.declared.mlp_bias


def _layer_fields(layer: LayerSpec, first_moe_layer: int) -> Fields:
    for norm in (layer.mixer_norm, layer.mixer_output_norm, layer.mlp_norm, layer.mlp_output_norm):
        if norm is not None:
            yield from _norm_fields(norm)
    yield "post_norms", _post_norms(layer)
    yield from _mixer_fields(layer.mixer)

    yield "has_mlp", layer.mlp is not None
    if isinstance(layer.mlp, MoeSpec):
        yield from _moe_fields(layer.mlp, first_moe_layer)
    elif layer.mlp is not None:
        yield "mlp_size", layer.mlp.size
        yield from _mlp_fields(layer.mlp)

    yield "side_moe", layer.side_moe is not None
    if layer.side_moe is not None:
        yield from _moe_fields(layer.side_moe.moe, first_moe_layer)
        yield from _norm_fields(layer.side_moe.norm)
    yield from _layer_input_fields(layer.own_input)
    yield "layer_scale", layer.has_scale


def _mixer_fields(mixer: MixerSpec | None) -> Fields:
    if mixer is None:
        yield "mixer", None
        return
    if isinstance(mixer, RecurrentSpec):
        yield "mixer", "recurrent"
        yield "recurrence", mixer.identity
        return
    yield "mixer", "attention"
    has_entries = isinstance(mixer, CompressedAttentionSpec) and mixer.compressor is not None
    rope_field = "full_rope" if mixer.window is None or has_entries else "window_rope"
    yield rope_field, _rope_text(mixer.rope)
    yield "query_heads", mixer.query_heads
    yield "kv_heads", mixer.kv_heads
    yield "head_size", mixer.head_size
    yield "attention_scale", mixer.scale
    match mixer:
        case AttentionSpec():
            yield from _attention_fields(mixer)
        case MlaSpec():
            yield from _mla_fields(mixer)
        case CompressedAttentionSpec():
            yield from _compressed_attention_fields(mixer)


def _layer_input_fields(spec: LayerInputSpec | None) -> Fields:
    yield "layer_input", spec and f"{spec.vocab_size}x{spec.size} gated by {spec.activation}"
    if spec is not None:
        yield from _norm_fields(spec.norm)


def _post_norms(layer: LayerSpec) -> bool | str:
    after_attention = layer.mixer_output_norm is not None
    after_mlp = layer.mlp_output_norm is not None
    if after_attention == after_mlp:
        return after_attention
    return "attention" if after_attention else "mlp"


def _norm_fields(norm: NormSpec) -> Fields:
    yield "norm_weight", norm.has_weight
    yield from _norm_settings(norm)


def _head_norm_fields(name: str, norm: NormSpec | None) -> Fields:
    """These often have no weight while the other norms do, which would make `norm_weight` list every norm."""
    if norm is None:
        yield name, False
        return
    yield name, norm.has_weight or "weightless"
    yield from _norm_settings(norm)


def _norm_settings(norm: NormSpec) -> Fields:
    yield "norm_epsilon", norm.epsilon
    yield "layer_norm", norm.is_layer_norm
    yield "norm_offset", norm.weight_offset


def _rope_text(rope: RopeParameters | None) -> str | None:
    return None if rope is None else str(sorted(rope.items()))


def _attention_fields(attention: AttentionSpec) -> Fields:
    yield "latent", None
    yield "qkv_bias", attention.qkv_bias
    yield "output_bias", attention.output_bias
    yield "attention_soft_cap", attention.soft_cap
    yield "has_sinks", attention.has_sinks
    yield from _head_norm_fields("qk_norm", attention.qk_norm)
    yield from _head_norm_fields("value_norm", attention.value_norm)
    yield from _head_norm_fields("joint_qk_norm", attention.joint_qk_norm)
    yield "chunked", attention.is_chunked
    yield "rotary_size", attention.rotary_size
    yield "interleaved_rope", attention.is_rope_interleaved
    scaling = attention.query_scaling
    yield "query_scaling", scaling and f"1 + {scaling.strength} ln(1 + (p + {scaling.offset}) // {scaling.period})"
    yield "value_projection", attention.projects_values
    yield "output_gate", attention.has_output_gate
    yield "kv_source", attention.kv_source


def _mla_fields(mla: MlaSpec) -> Fields:
    shape = (
        f"Latent(size={mla.latent_size}, rotary_size={mla.rope_size}, key_size={mla.nope_size}, "
        f"value_size={mla.value_size}, query_rank={mla.query_rank}, is_interleaved={mla.is_rope_interleaved})"
    )
    yield "latent", shape
    yield "qkv_bias", mla.has_bias
    yield "output_bias", mla.has_bias
    yield "mla_norm_epsilon", mla.norm_epsilon
    yield "indexer", mla.indexer and _indexer_text(mla.indexer)
    yield "shares_choice", mla.shares_choice


def _indexer_text(indexer: IndexerSpec) -> str:
    """Its norm is written here, since among the others it would make their fields list every norm."""
    norm = ", ".join(f"{name}={value}" for name, value in _norm_fields(indexer.key_norm))
    shape = f"top {indexer.top_k} by {indexer.heads}x{indexer.head_size}"
    return f"({shape}, is_interleaved={indexer.is_rope_interleaved}, {norm})"


def _compressed_attention_fields(attention: CompressedAttentionSpec) -> Fields:
    output = f"{attention.output_groups} output groups of {attention.output_rank}"
    yield "compressed_attention", f"query rank {attention.query_rank}, {output}, epsilon {attention.norm_epsilon}"
    yield "rotary_size", attention.rope_size
    compressor = attention.compressor
    yield "compressor", compressor and f"{compressor.tokens_per_entry}{' overlapping' if compressor.overlaps else ''}"
    indexer = attention.indexer
    yield "entry_indexer", indexer and f"top {indexer.top_k} by {indexer.heads}x{indexer.head_size}"


def _hyper_connections_text(spec: HyperConnectionSpec | None) -> str | None:
    if spec is None:
        return None
    return f"{spec.streams} streams, {spec.sinkhorn_rounds} rounds, epsilons {spec.epsilon} and {spec.input_epsilon}"


def _mlp_fields(mlp: MlpSpec) -> Fields:
    """All but the size, which has another field in a shared expert than in a dense layer."""
    yield "activation", mlp.activation
    yield "gated_mlp", mlp.is_gated
    yield "mlp_bias", mlp.has_bias
    yield "activation_limit", mlp.activation_limit


def _moe_fields(moe: MoeSpec, first_moe_layer: int) -> Fields:
    shared_size = moe.shared_expert.size if moe.shared_expert else 0
    shape = (
        f"Experts(count={moe.experts}, chosen={moe.top_k}, size={moe.expert_size}, is_normalized={moe.renormalize}, "
        f"scoring='{moe.scoring}', scale={moe.routed_scale}, groups={moe.groups}, chosen_groups={moe.top_groups}, "
        f"shared_size={shared_size}, first_layer={first_moe_layer})"
    )
    yield "experts", shape
    yield "activation", moe.activation
    # Experts are taken to have biases if, and only if, their activation is the clamped one.
    is_implied = moe.has_bias == (moe.activation == "clamped")
    yield "moe_bias", None if is_implied else moe.has_bias
    yield "gated_experts", moe.is_gated
    yield "activation_limit", moe.activation_limit
    yield "hashed_experts", moe.is_hashed
    yield "moe_latent_size", moe.latent_size
    yield "shared_expert_gate", moe.has_shared_gate
    if moe.shared_expert is not None:
        yield from _mlp_fields(moe.shared_expert)
