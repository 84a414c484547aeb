"""Reads config.json into a ModelSpec, by way of the family that its `model_type` names."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from transom import TransomError
from transom.services.models.families import find_family
from transom.services.models.family import Config, Family, unsupported
from transom.services.models.loading.checkpoint import read_json
from transom.services.models.loading.names import TensorNames
from transom.services.models.quantization.announcement import MODELOPT_FILE, read_quantization
from transom.services.models.quantization.scheme import Quantization
from transom.services.models.spec import ModelSpec
from transom.services.models.vision import VisionSpec, read_vision

log = logging.getLogger(__name__)

# These must be absent, null or false, unless they are among a family's `own_fields`.
_UNSUPPORTED = (
    "quantization",
    "per_layer_config",
    "use_bidirectional_attention",
    "rope_interleaved",
    "attention_chunk_size",
    "add_cross_attention",
)


def read_spec(folder: Path, by_type_alone: bool = False) -> ModelSpec:
    """Describe the model in `folder`, or refuse by name whatever the decoder would get wrong.

    `by_type_alone` is for sizing, which does not depend on the class of the head.
    """
    path = folder / "config.json"
    raw = read_json(path)
    model_type = str(raw.get("model_type"))
    family = find_family(model_type)

    if not by_type_alone:
        _check_architectures(raw, family.architectures[model_type])
    _check_features(raw, family)
    _warn_of_a_lost_rope_theta(raw)
    modelopt = read_json(folder / MODELOPT_FILE) if (folder / MODELOPT_FILE).exists() else {}
    quantization = read_quantization(raw, modelopt, family.tensor_names.stacked_experts.is_mxfp4_only)

    try:
        return _compose(folder, raw, family, quantization)
    except TransomError:
        raise
    except Exception as error:  # transformers raises many types for a bad value
        reason = " ".join(str(error).split())
        raise TransomError(f"{path} is not valid: {reason}") from None


def _check_architectures(raw: dict[str, Any], supported: str | tuple[str, ...]) -> None:
    names = (supported,) if isinstance(supported, str) else supported
    for architecture in raw.get("architectures") or []:
        if architecture not in names:
            raise TransomError(f"architecture {architecture} is not supported, only {names[0]}")


def _check_features(raw: dict[str, Any], family: Family) -> None:
    for section in _sections(raw):
        for name in _UNSUPPORTED:
            if section.get(name) and name not in family.own_fields:
                raise TransomError(f"the config's {name} is not supported")
        if section.get("is_causal") is False:
            raise unsupported("is_causal", False)


def _warn_of_a_lost_rope_theta(raw: dict[str, Any]) -> None:
    """Model cards say to add `rope_scaling`, which in a newer config replaces the section that has the base."""
    scaling = raw.get("rope_scaling")
    parameters = raw.get("rope_parameters")
    if not (scaling and isinstance(scaling, dict) and isinstance(parameters, dict)):
        return
    if "rope_theta" in parameters and "rope_theta" not in scaling and "rope_theta" not in raw:
        log.warning(
            "as in transformers, the config's rope_scaling replaces its rope_parameters, and so their rope_theta is "
            "not used; to keep it, move the fields of rope_scaling into rope_parameters"
        )


def _sections(raw: dict[str, Any]) -> list[dict[str, Any]]:
    """A multimodal config has the text model's fields in a section of their own."""
    return [raw, raw.get("text_config") or {}]


def _parse(folder: Path, raw: dict[str, Any], family: Family) -> Config:
    if family.prepare_config is None:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return AutoConfig.for_model(**family.prepare_config(raw))


def _compose(folder: Path, raw: dict[str, Any], outer_family: Family, quantization: Quantization) -> ModelSpec:
    outer = _parse(folder, raw, outer_family)
    config = outer.get_text_config()
    is_head_optional = outer_family.inherits_tie and bool(outer.tie_word_embeddings or config.tie_word_embeddings)
    # In a multimodal model the head belongs to the outer model, and so does the tie.
    if "tie_word_embeddings" in raw or not outer_family.inherits_tie:
        config.tie_word_embeddings = bool(outer.tie_word_embeddings)
    dtype = str(outer.dtype or config.dtype or quantization.default_dtype).removeprefix("torch.")
    family = find_family(config.model_type)
    if family.compose is None:
        raise unsupported("text_config.model_type", config.model_type)
    decoder = replace(family.compose(config), is_head_optional=is_head_optional)
    if not decoder.layers:
        raise unsupported("num_hidden_layers", config.num_hidden_layers)
    if not decoder.mixers:
        raise TransomError("a model with neither attention nor recurrent layers is not supported")
    vision = _read_vision(folder, outer_family, outer)
    names = family.tensor_names if outer_family.tensor_names == TensorNames() else outer_family.tensor_names
    return ModelSpec(config.model_type, family.identity_version, decoder, dtype, names, quantization, vision)


def _read_vision(folder: Path, family: Family, outer: Config) -> VisionSpec | None:
    """A fault in the vision half does not keep a model from serving text."""
    if family.read_tower is None or not hasattr(outer, "vision_config"):
        return None
    try:
        return read_vision(folder, family.read_tower, outer)
    except (TransomError, ArithmeticError, AttributeError, TypeError, ValueError) as error:
        log.warning("this model will take no images, since its vision settings cannot be used: %s", error)
        return None


def read_stop_tokens(folder: Path) -> tuple[int, ...]:
    """Every end-of-sequence id that the generation config or the model's config names."""
    sections = _sections(read_json(folder / "config.json"))
    generation_config = folder / "generation_config.json"
    if generation_config.exists():
        sections.append(read_json(generation_config))

    tokens: set[object] = set()
    for section in sections:
        named = section.get("eos_token_id")
        tokens.update(named if isinstance(named, list) else [named])
    return tuple(sorted(token for token in tokens if isinstance(token, int)))
