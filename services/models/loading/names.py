"""How a family's checkpoints name their tensors. This module imports no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

# Layers ask for these parts by their role, since families use the same stored name for different roles.
_USUAL_PARTS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm", "gated_norm": "norm"}
# What transformers puts before the names of the text model's tensors.
_WRAPPERS = re.compile(r"^((language_model|text_model|model|transformer|backbone)\.)+")
# The other halves of a multimodal checkpoint.
TOWERS = re.compile(
    r"^(vision_tower|vision_model|visual|embed_vision|audio_tower|embed_audio"
    r"|multi_modal_projector|mm_projector|connector)\."
)
_NEVER_USED = (
    TOWERS.pattern,
    # Layers that draft tokens for speculative decoding.
    r"^mtp\.",
    # Constants that older files store.
    r"(inv_freq|self_attn\.(masked_)?bias)$",
)


@dataclass(frozen=True)
class StackedExperts:
    """The layout of a tensor that holds a matrix of every expert. The default is that of most of transformers."""

    has_inputs_first: bool = False
    """Its axes are (expert, input, output), rather than (expert, output, input)."""
    is_interleaved: bool = False
    """The outputs of gate and up alternate, rather than each taking a half."""
    is_mxfp4_only: bool = False
    """MXFP4 is the one quantized format that it can be read in."""

    def gate_and_up_rows(self, width: int) -> tuple[slice, slice]:
        if self.is_interleaved:
            return slice(0, None, 2), slice(1, None, 2)
        return slice(0, width), slice(width, None)


@dataclass(frozen=True)
class TensorNames:
    """Translates the names that layers ask for, which are mostly Llama's, into those of a family's checkpoints.

    With `parts={"layers": "h", "up_proj": "c_fc"}`, `layers.3.mlp.up_proj.weight` is read from `h.3.mlp.c_fc.weight`.
    """

    parts: Mapping[str, str] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    """Regular expressions for the stored tensors that the decoder is right not to read."""
    stacked_experts: StackedExperts = StackedExperts()
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Regular expressions, with what replaces each in a stored name that has lost its wrappers, in this order.

    They are for names that `parts` cannot reach, and for a second spelling, such as that of `save_pretrained`.
    """

    def translate(self, name: str) -> str:
        stored_parts = {**_USUAL_PARTS, **self.parts}
        return ".".join([stored_parts.get(part, part) for part in name.split(".")])

    def normalize(self, stored_name: str) -> str:
        """Return the name of a stored tensor as `translate` gives it."""
        name = _WRAPPERS.sub("", stored_name)
        for pattern, replacement in self.aliases.items():
            name = re.sub(pattern, replacement, name)
        return name

    def is_ignored(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in (*_NEVER_USED, *self.ignored))
