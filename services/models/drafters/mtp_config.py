"""Finds a checkpoint's own layer for multi-token prediction (MTP), as DeepSeek or as Qwen stores it."""

from dataclasses import dataclass, replace
from typing import Any

from transom import TransomError
from transom.services.models.drafters.spec import DrafterSpec, MtpSpec
from transom.services.models.families import families_by_model_type, find_family
from transom.services.models.layers.specs import AttentionSpec, LayerSpec
from transom.services.models.loading.names import TensorNames
from transom.services.models.spec import ModelSpec

# The parts around the layer are asked for by DeepSeek's names.
_QWEN_PARTS = {
    "layers": "mtp.layers",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "final_norm": "mtp.norm",
}


@dataclass(frozen=True)
class _MtpNames(TensorNames):
    """The head's tensors lie among the target's, of which it reads none."""

    prefix: str = ""

    def is_ignored(self, name: str) -> bool:
        return not name.startswith(self.prefix) or super().is_ignored(name.removeprefix(self.prefix))


def read_mtp(target: ModelSpec, config: dict[str, Any]) -> DrafterSpec:
    """`config` is the content of the target's config.json."""
    match find_family(target.model_type).mtp_layout:
        case "deepseek":
            return _read_deepseeks(target)
        case "qwen":
            return _read_qwens(target, config.get("text_config") or config)
    supported = sorted(name for name, family in families_by_model_type().items() if family.mtp_layout)
    raise TransomError(f"the method mtp does not support {target.model_type} models, only {', '.join(supported)}")


def _read_deepseeks(target: ModelSpec) -> DrafterSpec:
    """It follows the last layer, and has copies of the embedding and of the output head."""
    decoder = target.decoder
    if not decoder.draft_layers:
        raise _no_layers("num_nextn_predict_layers")
    number = len(decoder.layers)
    prefix = f"layers.{number}."
    parts = {name: prefix + name for name in ("enorm", "hnorm", "eh_proj")}
    parts["final_norm"] = f"{prefix}shared_head.norm"
    names = _names(target.tensor_names, prefix, parts, ignored=r"^(embed_tokens|shared_head\.head)\.")
    # The last layer may share another's choice of tokens. The first makes its own, as the head must.
    return _drafter(target, replace(decoder.layers[-1], mixer=decoder.layers[0].mixer), number, names)


def _read_qwens(target: ModelSpec, config: dict[str, Any]) -> DrafterSpec:
    """Qwen3-Next has one, and its config does not say so."""
    if not config.get("mtp_num_hidden_layers", 1):
        raise _no_layers("mtp_num_hidden_layers")
    if config.get("mtp_use_dedicated_embeddings"):
        raise TransomError("the config's mtp_use_dedicated_embeddings is not supported")
    attending = [layer for layer in target.decoder.layers if isinstance(layer.mixer, AttentionSpec)]
    if not attending:
        raise TransomError("the method mtp needs a full_attention layer among the config's layer_types")
    names = _names(target.tensor_names, "mtp.", _QWEN_PARTS, ignored=r"^layers\.[1-9]")
    return _drafter(target, attending[-1], 0, names)


def _no_layers(field: str) -> TransomError:
    return TransomError(f"the method mtp needs a checkpoint with MTP layers, and the config's {field} is 0 or absent")


def _names(targets: TensorNames, prefix: str, parts: dict[str, str], ignored: str) -> TensorNames:
    return _MtpNames({**targets.parts, **parts}, (ignored,), targets.stacked_experts, targets.aliases, prefix)


def _drafter(target: ModelSpec, layer: LayerSpec, number: int, names: TensorNames) -> DrafterSpec:
    decoder = replace(target.decoder, layers=(layer,), draft_layers=0)
    model = ModelSpec(
        target.model_type, target.identity_version, decoder, target.checkpoint_dtype, names, target.quantization
    )
    return DrafterSpec("mtp", target, model, MtpSpec(number))
