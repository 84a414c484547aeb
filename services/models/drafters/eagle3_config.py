"""Reads an EAGLE-3 head's config, in either of the two published layouts.

Its authors' is a Llama config with a few more fields. That of the speculators library has the Llama or Qwen3 config in
a section, `transformer_layer_config`.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from transom import TransomError
from transom.services.models.drafters.spec import DrafterSpec, Eagle3Spec
from transom.services.models.family import Config, unsupported
from transom.services.models.layers.specs import DecoderSpec, LayerSpec, NormSpec
from transom.services.models.layers.taps import Taps
from transom.services.models.loading.checkpoint import read_json
from transom.services.models.loading.names import TensorNames
from transom.services.models.quantization.announcement import MODELOPT_FILE, read_quantization
from transom.services.models.readers import read_attention, read_decoder, read_mlp, read_windows
from transom.services.models.spec import ModelSpec

_LAYER_SECTION = "transformer_layer_config"
_TAPS_FIELD = "eagle_aux_hidden_state_layer_ids"
# `t2d` and the verifier's tensors serve only in training.
_TENSOR_NAMES = TensorNames(ignored=(r"^t2d$", r"^verifier_"), aliases={r"^midlayer\.": "layers.0."})
# NVIDIA's heads spell out in `eagle_config` what makes them EAGLE-3's.
_REQUIRED = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}


def is_eagle(raw: dict[str, Any]) -> bool:
    """Whether a config is that of a head of any version, as far as it says so."""
    return _is_eagle3(raw) or "eagle" in _kind(raw)


def _kind(raw: dict[str, Any]) -> str:
    return str(raw.get("speculators_model_type") or raw.get("architectures")).lower()


def _is_eagle3(raw: dict[str, Any]) -> bool:
    """The first heads call themselves LlamaForCausalLM, as those of EAGLE-1 and 2 do."""
    return "eagle3" in _kind(raw) or ("draft_vocab_size" in raw and "speculators_model_type" not in raw)


def read_eagle3(target: ModelSpec, folder: Path) -> DrafterSpec:
    path = folder / "config.json"
    raw = read_json(path)
    if not _is_eagle3(raw):
        raise TransomError("it is not an EAGLE-3 head; those of EAGLE-1, EAGLE-2 and other kinds are not supported")
    if target.decoder.hyper_connections is not None:
        raise TransomError(f"a head reads one residual stream, and {target.model_type} models have hyper-connections")
    modelopt = read_json(folder / MODELOPT_FILE) if (folder / MODELOPT_FILE).exists() else {}
    quantization = read_quantization(raw, modelopt, is_mxfp4_only=False)
    try:
        config = _parse_layers(raw.get(_LAYER_SECTION) or raw)
        _check_target(raw, config, target)
        decoder = replace(_compose(config), vocab_size=_draft_vocab_size(raw, target), tied_embeddings=False)
        head = _read_head(raw, config, target)
    except TransomError:
        raise
    except Exception as error:  # transformers raises many types for a bad value
        raise TransomError(f"{path} is not valid: {' '.join(str(error).split())}") from None
    model = ModelSpec(config.model_type, 1, decoder, target.checkpoint_dtype, _TENSOR_NAMES, quantization)
    return DrafterSpec("eagle3", target, model, head)


def _parse_layers(section: dict[str, Any]) -> Config:
    if section.get("model_type") not in ("llama", "qwen3"):
        raise TransomError(f"its layers are of the type {section.get('model_type')!r}, and must be llama or qwen3")
    # Some Llama configs were made from their target's Qwen config, and keep a window that is turned off.
    turned_off: dict[str, Any] = {"sliding_window": None} if section.get("use_sliding_window") is False else {}
    return AutoConfig.for_model(**section | turned_off)


def _check_target(raw: dict[str, Any], config: Config, target: ModelSpec) -> None:
    hidden_size = raw.get("target_hidden_size") or config.hidden_size
    if hidden_size != target.decoder.hidden_size:
        raise TransomError(
            f"it is for a hidden size of {hidden_size}, and the target's is {target.decoder.hidden_size}"
        )
    if config.vocab_size != target.vocab_size:
        raise TransomError(f"it is for a vocabulary of {config.vocab_size}, and the target's is {target.vocab_size}")


def _compose(config: Config) -> DecoderSpec:
    norm = NormSpec(config.rms_norm_eps)
    qk_norm = norm if config.model_type == "qwen3" else None
    layers = []
    for window in read_windows(config):
        attention = read_attention(config, window, qk_norm=qk_norm)
        layers.append(LayerSpec(mixer_norm=norm, mixer=attention, mlp_norm=norm, mlp=read_mlp(config)))
    if not layers:
        raise unsupported("num_hidden_layers", config.num_hidden_layers)
    return read_decoder(config, layers, final_norm=norm)


def _draft_vocab_size(raw: dict[str, Any], target: ModelSpec) -> int:
    size = raw.get("draft_vocab_size") or target.vocab_size
    if type(size) is not int or not 0 < size <= target.vocab_size:
        raise unsupported("draft_vocab_size", size)
    return size


def _read_head(raw: dict[str, Any], config: Config, target: ModelSpec) -> Eagle3Spec:
    fields = raw | (raw.get("eagle_config") or {})
    for name, value in _REQUIRED.items():
        if fields.get(name, value) != value:
            raise unsupported(name, fields[name])
    return Eagle3Spec(
        taps=Taps(_read_taps(raw, len(target.decoder.layers))),
        norm_before_residual=bool(fields.get("norm_before_residual")),
        norm_before_fc=bool(fields.get("norm_before_fc")),
        norm_each_tap=bool(fields.get("fc_norm")),
        norm_output=bool(fields.get("norm_output")),
        has_embedding=_LAYER_SECTION in raw or config.hidden_size != target.decoder.hidden_size,
    )


def _read_taps(raw: dict[str, Any], layers: int) -> tuple[int, ...]:
    """speculators names the layers that the features enter. `eagle_config` names those that they leave."""
    left = (raw.get("eagle_config") or {}).get(_TAPS_FIELD)
    entered = raw.get(_TAPS_FIELD)
    given = entered or left
    if not given:
        taps = [2, layers // 2, layers - 3]
    elif isinstance(given, list) and all(type(layer) is int for layer in given):
        taps = given if entered else [layer + 1 for layer in given]
    else:
        raise unsupported(_TAPS_FIELD, given)
    if taps != sorted(set(taps)) or taps[0] < 0 or taps[-1] > layers:
        raise TransomError(
            f"it reads the residual before layers {taps}, which must be rising and among the target's {layers}; "
            f"its config's {_TAPS_FIELD} sets them"
        )
    return tuple(taps)
