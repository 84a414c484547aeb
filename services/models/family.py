"""What a file in families/ declares, and how it refuses a config that its layers would get wrong."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from transom import TransomError
from transom.services.models.layers.specs import DecoderSpec, MoeSpec
from transom.services.models.loading.names import TensorNames
from transom.services.models.vision import TowerSpec

# The text model's config as transformers parses it, with its defaults filled in. Each family has its own fields.
Config = Any


@dataclass(frozen=True)
class Family:
    """Models that one function can compose. Each module in families/ has one, named FAMILY."""

    architectures: Mapping[str, str | tuple[str, ...]]
    """Each `model_type` of the family, with the class that its config may name in `architectures`, in any spelling."""
    compose: Callable[[Config], DecoderSpec] | None = None
    """None for a multimodal wrapper. It is always the family of the text model that composes."""
    tensor_names: TensorNames = field(default_factory=TensorNames)
    """A wrapper that has none of its own takes its text model's."""
    identity_version: int = 1
    """Raise it when a fix changes the KV that the family computes, so that old KV is neither received nor reused."""
    read_tower: Callable[[Config], TowerSpec] | None = None
    """For a family that takes images. It gets the outer config, which has a `vision_config`."""
    own_fields: tuple[str, ...] = ()
    """Config fields that `compose` deals with, and that are refused in any other family."""
    inherits_tie: bool = False
    """An outer config that leaves out `tie_word_embeddings` means its text model's, and not transformers' default.

    Where the two configs disagree, a checkpoint may or may not store a head.
    """
    prepare_config: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    """For a config.json that transformers cannot parse as it is, or would refuse without naming the cause."""
    mtp_layout: Literal["deepseek", "qwen"] | None = None
    """Whose way its checkpoints store a layer for multi-token prediction in, if that layer can draft."""


def unsupported(name: str, value: object) -> TransomError:
    return TransomError(f"the config's {name} = {value!r} is not supported")


def require(config: Config, **values: object) -> None:
    """Refuse the config unless each field has the given value, or is absent."""
    for name, value in values.items():
        given = getattr(config, name, value)
        if given != value:
            raise unsupported(name, given)


def require_at_least(config: Config, **least: int) -> None:
    for name, value in least.items():
        if getattr(config, name) < value:
            raise unsupported(name, getattr(config, name))


def check_routing(moe: MoeSpec, top_k_field: str = "num_experts_per_tok") -> None:
    """Refuse an MoE whose router could not find `top_k` experts for a token."""
    if moe.experts % moe.groups or not 0 < moe.top_groups <= moe.groups:
        raise unsupported("n_group", moe.groups)
    candidates = moe.experts // moe.groups * moe.top_groups
    if not moe.top_k or not 0 < moe.top_k <= candidates:
        raise unsupported(top_k_field, moe.top_k)
