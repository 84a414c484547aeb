"""What a model that is quantized at load is compared with."""

import torch

from support.checkpoints import stored_tensors
from support.packers import with_tensors
from transom.services.kernels.quantization.formats import LAYER_FORMATS, VOCABULARY_FORMATS
from transom.services.kernels.quantization.rounding import quantize


def rounded_twin(source, target, name):
    """The checkpoint with the weights that --quantization gives it. Routers and MLA's expansion stay as they are."""
    tensors = stored_tensors(source)
    for key, tensor in tensors.items():
        chosen = VOCABULARY_FORMATS.get(name) if "embed_tokens" in key or "lm_head" in key else LAYER_FORMATS[name]
        if tensor.dim() == 3:
            tensors[key] = torch.stack([quantize(expert.T, chosen).dequantize().T for expert in tensor])
        elif (
            chosen
            and tensor.dim() == 2
            and not key.endswith(("bias", "gate.weight", "router.weight", "kv_b_proj.weight"))
        ):
            tensors[key] = quantize(tensor, chosen).dequantize()
    return with_tensors(source, target, tensors)
