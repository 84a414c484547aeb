"""Compares the whole matrices that PEFT has saved beside an adapter with the checkpoint's."""

import torch
from torch import Tensor

from transom.services.models.adapters.adapter import Adapter
from transom.services.models.adapters.device_slots import as_tensor
from transom.services.models.adapters.targets import HEAD
from transom.services.models.loading.checkpoint import Checkpoint
from transom.services.models.loading.quantized import open_matrix
from transom.services.models.loading.weights import Weights
from transom.services.models.spec import ModelSpec

_TIED_TO = {HEAD: "embed_tokens", "embed_tokens": HEAD}
_ROWS_AT_ONCE = 4096


def differing_base_copy(adapter: Adapter, checkpoint: Checkpoint, spec: ModelSpec) -> str | None:
    """The name of one that differs, as it does if it was trained too."""
    if not adapter.base_copies:
        return None
    weights = Weights(checkpoint.weight_files(), spec.tensor_names, spec.quantization)
    for name, copy in adapter.base_copies.items():
        is_stored = f"{name}.weight" in weights or weights.is_quantized(name)
        own = open_matrix(weights, name if is_stored else _TIED_TO[name], *copy.shape).plain()
        if not all(map(_are_equal, torch.split(own, _ROWS_AT_ONCE), torch.split(as_tensor(copy), _ROWS_AT_ONCE))):
            return name
    return None


def _are_equal(own: Tensor, copy: Tensor) -> bool:
    """The model may have been loaded in another type for training."""
    return own.to(copy.dtype).equal(copy)
