"""Tiny checkpoints in which every parameter is random, and large enough to matter.

The configs here are those that tests of many areas share, by name, through the `tiny` fixture. A config that only its
family's tests need belongs in that family's test file, which passes it to `save_checkpoint`.
"""

import json
import random
import shutil
from functools import partial

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from support.hybrid_checkpoints import HYBRIDS, scaled_in_a_hybrid
from support.reference import auto_class
from support.v4_checkpoints import as_published_v4, deepseek_v4

WINDOW = 10
CHUNK = 22
VOCAB = 300
POSITIONS = 256
LATENT, ROTARY_PART = 40, 8
TOP_K = 11
BOS, EOS = 256, 257
GPT_NEO = "EleutherAI/gpt-neo-125m"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

SLIDING, FULL = "sliding_attention", "full_attention"
COMMON = {"vocab_size": VOCAB, "hidden_size": 64, "max_position_embeddings": POSITIONS}
COMMON |= {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
ROTARY = COMMON | {"intermediate_size": 88, "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
WINDOWED = ROTARY | {"sliding_window": WINDOW}
QWEN = WINDOWED | {"use_sliding_window": True, "max_window_layers": 1}
GEMMA4 = WINDOWED | {"intermediate_size": 96, "head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 5.0}
GEMMA4["rope_parameters"] = {
    SLIDING: {"rope_type": "default", "rope_theta": 100.0},
    FULL: {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
}
# As E2B and E4B: the last two layers read the KV of the two before them.
GEMMA4_SHARING = {"num_hidden_layers": 6, "layer_types": [SLIDING, SLIDING, SLIDING, FULL, SLIDING, FULL]}
GEMMA4_SHARING |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_SHARING |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB + 4}
LLAMA4 = ROTARY | {"head_dim": 16, "attention_chunk_size": CHUNK, "no_rope_layer_interval": 2}
LLAMA4 |= {"floor_scale": 7, "attn_scale": 0.4, "num_local_experts": 4, "num_experts_per_tok": 1}
LLAMA4 |= {"intermediate_size": 32, "intermediate_size_mlp": 96}
# As in Scout, equal factors leave no frequencies between the scaled and the unscaled.
LLAMA4["rope_parameters"] = {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 64}
LLAMA4["rope_parameters"] |= {"factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
)


def gemma3_text():
    ropes = {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0},
    }
    layers = {"num_hidden_layers": 6, "layer_types": [SLIDING, SLIDING, FULL] * 2}
    return hf.Gemma3TextConfig(**WINDOWED | layers, head_dim=32, query_pre_attn_scalar=20, rope_parameters=ropes)


def gemma3_multimodal():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return hf.Gemma3Config(
        text_config=gemma3_text(),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
        image_token_index=VOCAB + 1,
    )


def llama(**rope):
    return hf.LlamaConfig(**ROTARY, attention_bias=True, mlp_bias=True, rope_parameters={"rope_theta": 500.0, **rope})


def yarn(**fields):
    return llama(rope_type="yarn", factor=4.0, original_max_position_embeddings=64, **fields)


def gpt_oss():
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
    shape = WINDOWED | {"intermediate_size": 96, "num_hidden_layers": 4, "head_dim": 16}
    return hf.GptOssConfig(
        **shape, num_local_experts=5, num_experts_per_tok=2, rope_parameters=rope | {"truncate": False}
    )


def deepseek(kind, **fields):
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
    shape = ROTARY | {"num_key_value_heads": 4, "rope_parameters": rope | {"mscale": 1.0, "mscale_all_dim": 0.7}}
    shape |= {"kv_lora_rank": LATENT, "qk_rope_head_dim": ROTARY_PART, "qk_nope_head_dim": 12, "v_head_dim": 20}
    shape |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 22, "first_k_dense_replace": 1}
    return kind(**shape | {"q_lora_rank": 24, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5} | fields)


def sparse_mla(kind, **fields):
    # With few heads, ReLU would give many tokens a score of 0, and transformers breaks ties in no fixed way.
    return deepseek(kind, **{"index_topk": TOP_K, "index_n_heads": 20, "index_head_dim": 24} | fields)


def glm_5(**fields):
    sharing = {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]}
    plain = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}, "n_group": 1, "topk_group": 1}
    return sparse_mla(hf.GlmMoeDsaConfig, **sharing | plain | fields)


def kimi_k2(**fields):
    """`as_kimi` gives its checkpoint the published names. Its epsilon is not that of MLA's two inner norms."""
    return deepseek(hf.DeepseekV3Config, **{"n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-2} | fields)


def kimi_k25(**fields):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"pos_emb_height": 2, "pos_emb_width": 2}
    text = kimi_k2(**fields)
    return hf.Kimi_K25Config(
        text_config=text, vision_config=vision, projection_hidden_size=16, tie_word_embeddings=False
    )


def minimax(**fields):
    shape = ROTARY | {"head_dim": 24, "rotary_dim": 8, "rope_theta": 500.0, "intermediate_size": 24}
    return hf.MiniMaxM2Config(**shape | {"num_local_experts": 12, "num_experts_per_tok": 3} | fields)


ARCHITECTURES = {
    "gemma3": gemma3_text,
    "gemma3-multimodal": gemma3_multimodal,
    "gemma2": lambda: hf.Gemma2Config(
        **WINDOWED, head_dim=24, query_pre_attn_scalar=12, attn_logit_softcapping=2.0, final_logit_softcapping=5.0
    ),
    "mistral": lambda: hf.MistralConfig(**WINDOWED),
    "llama": lambda: llama(
        rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
    ),
    "qwen2": lambda: hf.Qwen2Config(**QWEN),
    "qwen3": lambda: hf.Qwen3Config(**QWEN, head_dim=48, attention_bias=True, tie_word_embeddings=True),
    "gpt-neo": lambda: hf.GPTNeoConfig(
        **COMMON, num_layers=4, num_heads=4, attention_types=[[["global", "local"], 2]], window_size=WINDOW
    ),
}
LARGE = {"gpt-oss": gpt_oss, "deepseek-v3": lambda: deepseek(hf.DeepseekV3Config)}
VARIANTS = LARGE | {
    "deepseek-v2": lambda: deepseek(hf.DeepseekV2Config, topk_method="group_limited_greedy", attention_bias=True),
    "deepseek-v2-lite": lambda: deepseek(hf.DeepseekV2Config, q_lora_rank=None),
    "deepseek-v3-halves": lambda: deepseek(hf.DeepseekV3Config, rope_interleave=False, norm_topk_prob=False),
    "ministral": lambda: hf.MinistralConfig(**WINDOWED, head_dim=16, layer_types=[SLIDING, FULL, SLIDING]),
    "llama-plain": lambda: llama(rope_type="default"),
    "llama-linear": lambda: llama(rope_type="linear", factor=3.0),
    "llama-dynamic": lambda: llama(rope_type="dynamic", factor=3.0),
    "llama-yarn": yarn,
    "llama-yarn-tuned": lambda: yarn(beta_fast=4.0, beta_slow=0.5, truncate=False, mscale=2.0, mscale_all_dim=0.5),
}
# Their families' own tests run them through every scenario.
MIXED_CACHES = {
    "gemma4": lambda: hf.Gemma4TextConfig(**GEMMA4 | GEMMA4_SHARING),
    "llama4": lambda: hf.Llama4TextConfig(**LLAMA4),
}


# These take changes to their configs' fields, and also have tests of their own.
FLAGSHIPS = {
    "deepseek-v3.2": partial(sparse_mla, hf.DeepseekV32Config),
    "deepseek-v4": partial(deepseek_v4, **COMMON),
    "glm-5": glm_5,
    "kimi": kimi_k25,
    "kimi-k2": kimi_k2,
    "minimax": minimax,
}


def build_checkpoint(name, folder, seed=0, **fields):
    config = (ARCHITECTURES | VARIANTS | MIXED_CACHES | HYBRIDS | FLAGSHIPS)[name](**fields)
    # Qwen's files are sharded, and the others' are whole.
    save_checkpoint(config, folder, seed, max_shard_size="100KB" if name.startswith("qwen") else "1GB")
    if name == "deepseek-v4":
        return as_published_v4(folder, seed, **COMMON | fields)
    return as_kimi(folder) if name.startswith("kimi") else folder


def as_kimi(folder):
    """Rewrite what transformers has saved as Moonshot publishes it, with classes that are the checkpoint's own."""
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["model_type"] = "kimi_k2"
    config["auto_map"] = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "remote.Class")
    if "text_config" in config:
        config["architectures"] = ["KimiK25ForConditionalGeneration"]
    (folder / "config.json").write_text(json.dumps(config))
    stored = stored_tensors(folder)
    tensors = {name.replace(".model.blocks.", ".model.layers."): tensor for name, tensor in stored.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_checkpoint(config, folder, seed=0, max_shard_size="1GB"):
    """Write a model of the given transformers config to `folder`, with random weights and a byte tokenizer."""
    model = auto_class(config).from_config(config)
    generator = torch.Generator().manual_seed(seed)
    # Some stored weights are buffers, such as the selection bias of a router.
    stored = model.state_dict(keep_vars=True)
    randomized = set()
    for key, tensor in stored.items():
        if id(tensor) not in randomized:  # a tied weight is listed twice
            randomized.add(id(tensor))
            tensor.data = _scaled(config.model_type, key, torch.randn(tensor.shape, generator=generator))
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    byte_tokenizer().save_pretrained(folder)
    return folder


def _scaled(model_type, key, noise):
    """Scale a tensor of unit noise so that activations keep their size from layer to layer."""
    special = scaled_in_a_hybrid(model_type, key, noise)
    if special is not None:
        return special
    if noise.dim() <= 1 and model_type.startswith("gemma4"):
        # All its vectors are gains. Scores are not scaled down, so the queries' norm must do that.
        return (0.2 * noise + 1) * (0.3 if key.endswith("q_norm.weight") else 1)
    if noise.dim() == 1:
        is_gain = key.endswith("weight") and not model_type.startswith("gemma")  # Gemma adds the 1 itself
        return 0.3 * noise + (1 if is_gain else 0)
    if model_type == "gpt_oss" and noise.dim() == 3:
        # Its experts have the axes (expert, input, output), and must reach the limit of their activation.
        gain = 4 if key.endswith("gate_up_proj") else 1.2
        return noise * gain / noise.shape[1] ** 0.5
    has_inputs_last = noise.dim() == 3 and not model_type.startswith("llama4")
    inputs = noise.shape[-1] if has_inputs_last else noise.shape[1]
    return noise * 1.2 / inputs**0.5


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def edited_copy(source, target, **config_fields):
    shutil.copytree(source, target)
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | config_fields))
    return target


def folder_with_config(folder, **config):
    """A model without weights, which is enough for `read_spec` and `transom plan`."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def stored_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def random_prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)
