"""Chat templates for the models that DeepSeek publishes with an encoder in Python, and no template."""

from importlib.resources import files
from pathlib import Path

_MODEL_TYPES = ("deepseek_v32", "deepseek_v4")
_V4_ENCODER = "encoding/encoding_dsv4.py"
_THIRD_EFFORT = b"Reasoning Effort: Beyond maximum"


def built_in_template(model_type: str, folder: Path) -> str | None:
    """Return our own template for the checkpoint in `folder`, if there is one for its type."""
    if model_type not in _MODEL_TYPES:
        return None
    template = files(__package__).joinpath(f"{model_type}.jinja").read_text(encoding="utf-8")
    return "{% set has_three_efforts = true %}" + template if _has_three_efforts(folder) else template


def _has_three_efforts(folder: Path) -> bool:
    """V4 got a third effort with its release 0731. No config says so, only the text of the encoder."""
    encoder = folder / _V4_ENCODER
    return encoder.is_file() and _THIRD_EFFORT in encoder.read_bytes()
