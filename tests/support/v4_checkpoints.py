"""A tiny DeepSeek V4, with the published names of its config fields and its tensors, which transformers reads too."""

import json
import re
from copy import deepcopy

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

SLIDING, SPARSE, DENSE = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "float32",
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "head_dim": 48,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 24,
    "o_groups": 2,
    "o_lora_rank": 20,
    "sliding_window": 10,
    # The last is the MTP layer's.
    "compress_ratios": [0, 4, 128, 4, 0],
    # With few heads, ReLU would leave several entries a score of exactly 0, and transformers breaks ties in no set way.
    "index_n_heads": 24,
    "index_head_dim": 16,
    "index_topk": 5,
    "rope_theta": 100,
    "compress_rope_theta": 500,
    "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64},
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "num_hash_layers": 2,
    "swiglu_limit": 1.5,
    "hc_mult": 4,
    # Few rounds and a large epsilon, so that both show in the answer.
    "hc_sinkhorn_iters": 3,
    "hc_eps": 0.01,
    # transformers takes these in place of 4 and 128, unless this is None. They divide no usual block size.
    "compress_rates": {SPARSE: 3, DENSE: 12},
}

_PUBLISHED_NAMES = {
    r"^model\.": "",
    r"^embed_tokens\.": "embed.",
    r"^hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
}


def deepseek_v4(**fields):
    return hf.DeepseekV4Config.from_dict(deepcopy(CONFIG | fields))


def as_published_v4(folder, seed, **fields):
    """Rewrite what transformers has saved. Also fill the tensors for which plain noise would not do."""
    config = deepseek_v4(**fields)
    generator = torch.Generator().manual_seed(seed)
    tensors = {_published(name): tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, tensor in tensors.items():
        if name.endswith("tid2eid"):
            shuffled = torch.rand(config.vocab_size, config.n_routed_experts, generator=generator).argsort()
            tensors[name] = shuffled[:, : config.num_experts_per_tok].contiguous()
        elif name.endswith("_scale"):
            tensors[name] = tensor + 1
        elif name.endswith(("attn_sink", ".ape")):
            tensors[name] = torch.randn(tensor.shape, generator=generator)
    tensors["mtp.0.attn.wq_a.weight"] = torch.ones(config.q_lora_rank, config.hidden_size)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG | fields))
    return folder


def _published(saved_name):
    for pattern, replacement in _PUBLISHED_NAMES.items():
        saved_name = re.sub(pattern, replacement, saved_name)
    return saved_name
