"""A model's identity keeps its released strings, and covers every field of every spec."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace

import pytest

from support.checkpoints import ARCHITECTURES, FULL, SLIDING, VARIANTS
from transom.services.models.config import read_spec
from transom.services.models.layers import specs

ROPE = "[('rope_theta', 10000.0), ('rope_type', 'default')]"
YARN = (
    "[('factor', 4.0), ('mscale', 1.0), ('mscale_all_dim', 0.7), ('original_max_position_embeddings', 64.0), "
    "('rope_theta', 500.0), ('rope_type', 'yarn')]"
)
EXPERTS = (
    "Experts(count=12, chosen=3, size=22, is_normalized=True, scoring='sigmoid', scale=1.5, groups=3, "
    "chosen_groups=2, shared_size=22, first_layer={})"
)
SAMPLES = ["gemma3", "gpt-neo", "gpt-oss", "deepseek-v3"]
# What a field that is None becomes, if not a number.
WHEN_SET = {
    "rope": {"rope_type": "default", "rope_theta": 3.0},
    "shared_expert": specs.MlpSpec(8, "silu"),
    "query_scaling": specs.QueryScaling(0.1, 8),
    "side_moe": specs.SideMoeSpec(specs.MoeSpec(4, 2, 8, "silu", renormalize=True), specs.NormSpec(1e-6)),
    "indexer": specs.IndexerSpec(4, 16, 8, False, specs.NormSpec(1e-6, is_layer_norm=True)),
    "own_input": specs.LayerInputSpec(8, 300, "silu", specs.NormSpec(1e-6)),
    "compressor": specs.CompressorSpec(4, overlaps=True),
    "hyper_connections": specs.HyperConnectionSpec(4, 20, 1e-6, 1e-6),
    **dict.fromkeys(
        ["qk_norm", "joint_qk_norm", "value_norm", "mixer_output_norm", "mlp_output_norm"], specs.NormSpec(1e-6)
    ),
}


@pytest.fixture
def spec_of(tmp_path):
    def read(name, **changes):
        config = (ARCHITECTURES | VARIANTS)[name]()
        config.update(changes)
        config.save_pretrained(tmp_path)
        return read_spec(tmp_path)

    return read


def test_the_names_formats_and_order_are_the_released_ones(spec_of):
    assert list(spec_of("deepseek-v3").identity().items()) == [
        ("model_type", "deepseek_v3"),
        ("vocab_size", "300"),
        ("hidden_size", "64"),
        ("mlp_size", "88"),
        ("query_heads", "4"),
        ("kv_heads", "1"),
        ("head_size", "48"),
        ("max_positions", "256"),
        ("windows", "(None, None, None)"),
        ("attention_scale", "0.2691103539202878"),
        ("norm_epsilon", "1e-06"),
        ("activation", "silu"),
        ("tied_embeddings", "False"),
        ("full_rope", YARN),
        ("window_rope", YARN),
        ("latent", "Latent(size=40, rotary_size=8, key_size=12, value_size=20, query_rank=24, is_interleaved=True)"),
        ("experts", EXPERTS.format(1)),
        ("draft_layers", "1"),
    ]


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("deepseek-v3", {"first_k_dense_replace": 3}, {"experts": None, "moe_layers": None}),
        ("deepseek-v3", {"first_k_dense_replace": 0}, {"experts": EXPERTS.format(0), "mlp_size": "88"}),
        ("gpt-oss", {}, {"mlp_size": "96", "activation": "clamped", "moe_bias": None, "mlp_bias": None}),
        ("gpt-neo", {}, {"full_rope": None, "learned_positions": None, "gated_mlp": "False"}),
        ("mistral", {"rope_parameters": {"rope_type": "default", "rope_theta": 10000}}, {"full_rope": ROPE}),
        ("gemma3", {"layer_types": [FULL] * 6}, {"window_rope": "[('rope_theta', 100.0), ('rope_type', 'default')]"}),
        (
            "gemma3",
            {"layer_types": [SLIDING] * 6},
            {"full_rope": "[('factor', 4.0), ('rope_theta', 5000.0), ('rope_type', 'linear')]"},
        ),
    ],
)
def test_fields_are_there_or_absent_as_released_whether_or_not_a_layer_uses_them(spec_of, name, changes, expected):
    identity = spec_of(name, **changes).identity()
    assert {field: identity.get(field) for field in expected} == expected


def test_only_a_raised_version_is_written(spec_of):
    spec = spec_of("llama")
    assert "version" not in spec.identity()
    assert replace(spec, identity_version=2).identity() == spec.identity() | {"version": "2"}


def changed_values(name, value):
    """Each way to change one thing in a field's value, with the path to that thing and the class that owns it."""
    if is_dataclass(value):
        for field in fields(value):
            for path, changed in changed_values(field.name, getattr(value, field.name)):
                yield (type(value), field.name, *path), replace(value, **{field.name: changed})
        if name in WHEN_SET:
            yield (), None
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            for path, changed in changed_values(name, item):
                yield (index, *path), (*value[:index], changed, *value[index + 1 :])
    elif isinstance(value, Mapping):
        for key, item in value.items():
            for _, changed in changed_values(key, item):
                yield (key,), {**value, key: changed}
    elif value is None:
        yield (), WHEN_SET.get(name, 7)
    elif isinstance(value, bool):
        yield (), not value
    else:
        yield (), value + ("x" if isinstance(value, str) else 1)


def with_all_parts(spec):
    """Add layers with what none of the samples has."""
    layer = spec.decoder.layers[0]
    attention = replace(layer.mixer, query_scaling=WHEN_SET["query_scaling"], value_norm=WHEN_SET["value_norm"])
    full = replace(layer, mixer=attention, side_moe=WHEN_SET["side_moe"], own_input=WHEN_SET["own_input"])
    recurrent = replace(layer, mixer=specs.RecurrentSpec("delta", 2, 4, 8, 8, 4, 1e-6, "separate"))
    mla = specs.MlaSpec(4, 24, 40, 8, 12, 20, 0.2, None, WHEN_SET["rope"], True, 1e-6, False, WHEN_SET["indexer"])
    entries = {"compressor": WHEN_SET["compressor"], "indexer": specs.EntryIndexerSpec(4, 16, 8)}
    compressed = replace(
        layer, mixer=specs.CompressedAttentionSpec(4, 8, 16, 4, 10, WHEN_SET["rope"], 2, 8, 1e-6, **entries)
    )
    decoder = replace(spec.decoder, hyper_connections=WHEN_SET["hyper_connections"])
    return replace(spec, decoder=replace(decoder, layers=(full, compressed, recurrent, replace(layer, mixer=mla))))


def test_each_field_of_each_spec_changes_the_identity_even_in_one_layer_alone(spec_of):
    classes_met = set()
    samples = {name: spec_of(name) for name in SAMPLES}
    for name, spec in (samples | {"all parts": with_all_parts(samples["gemma3"])}).items():
        for path, decoder in changed_values("decoder", spec.decoder):
            classes_met.update(step for step in path if isinstance(step, type))
            if specs.DeclaredSettings not in path:  # which count only where no layer overrides them
                assert replace(spec, decoder=decoder).identity() != spec.identity(), f"{name} ignores {path}"
    assert classes_met == {each for each in vars(specs).values() if is_dataclass(each)}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_change_to_all_layers_differs_from_none_and_from_a_change_to_one(spec_of, name):
    spec = spec_of(name)
    last = spec.decoder.layers[-1]
    count = len(spec.decoder.layers)

    def identity_with(*layers):
        return replace(spec, decoder=replace(spec.decoder, layers=layers)).identity()

    for path, changed in changed_values("layer", last):
        identities = [
            identity_with(*[last] * count),
            identity_with(*[changed] * count),
            identity_with(changed, *[last] * (count - 1)),
            identity_with(*[last] * (count - 1), changed),
        ]
        assert len({str(identity) for identity in identities}) == len(identities), path


def test_the_places_of_the_moe_layers_are_written_only_if_the_first_does_not_imply_them(spec_of):
    spec = spec_of("deepseek-v3")
    dense, moe, _ = spec.decoder.layers
    reordered = replace(spec, decoder=replace(spec.decoder, layers=(moe, dense, moe)))
    assert reordered.identity() == spec.identity() | {"moe_layers": "(0, 2)"}
