"""Tiny drafters' checkpoints, for the tiny targets of `checkpoints.py`.

Random drafters serve to compare with a reference. They are hardly ever right, so the others here are constructed to be
right more often than not, and to need their KV for that. A random target's next token cannot be guessed, so those
are for a `predictable` one.
"""

import json
import math
import re
import shutil

import torch
import transformers as hf
from safetensors.torch import save_file

from support.checkpoints import BOS, FULL, SLIDING, WINDOWED, save_checkpoint, stored_tensors
from transom.services.models.config import read_spec

_ROPE_THETA = 500.0
# With the seed of the target, its embedding would be drawn again.
_OWN_SEED = 1000
_EMBEDDINGS = r"(embed_tokens|wte|embeddings?)\.weight$"
_FINAL_NORMS = r"(model\.norm|ln_f|norm_f)\.weight$"


def predictable(source, folder):
    """A copy of a target in which a token's own embedding outweighs its context, which still changes many a choice.

    Its greedy replies have only ids below 256, and so never end by themselves.
    """
    decoder = read_spec(source).decoder
    tensors = stored_tensors(source)
    name = _only(tensors, _EMBEDDINGS)
    embedding = tensors[name] / tensors[name].square().mean(1, keepdim=True).sqrt()
    tensors[name] = embedding * _strength(decoder) / decoder.embedding_scale
    output_head = _matrix(torch.Generator().manual_seed(_OWN_SEED), *embedding.shape)
    output_head[BOS:] = 0
    tensors[next((name for name in tensors if name.endswith("lm_head.weight")), "lm_head.weight")] = output_head
    return _saved_copy(source, folder, tensors, tie_word_embeddings=False)


def _strength(decoder):
    """The size of a predictable target's embedding. Each of its sublayers adds about 1, in another direction."""
    return 8 * math.sqrt(len(decoder.layers))


def random_eagle3(target, folder, layout="authors", seed=0, layers=None, has_embedding=False, **fields):
    """A head in its authors' layout or in that of "speculators". `layers` are changes to its layers' config."""
    decoder = read_spec(target).decoder
    shape = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 24} | (layers or {})
    config = _eagle3_config(decoder, layout, shape, {"draft_vocab_size": 200} | fields)
    generator = torch.Generator().manual_seed(seed)
    tensors = _random_eagle3_tensors(config, generator)
    if has_embedding:
        tensors["embed_tokens.weight"] = _matrix(generator, decoder.vocab_size, decoder.hidden_size)
    ids = torch.randperm(decoder.vocab_size, generator=generator)[: config["draft_vocab_size"]].sort().values
    return _save_eagle3(folder, config, tensors, ids, decoder.vocab_size)


def good_eagle3(target, folder, layout="authors", is_always_wrong=False):
    """For a `predictable` target. It guesses what the following token's embedding alone would give.

    Its state starts as about the embedding of the row's own token. Two attention heads read that same embedding from
    the row before and take it away, so without that row's KV it is mostly wrong. Two more add the following token's.
    The others are random, so that all of its KV has a say.
    """
    decoder = read_spec(target).decoder
    width = decoder.hidden_size
    shape = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": width // 2, "attention_bias": True}
    ids = torch.arange(BOS + 2, decoder.vocab_size) if is_always_wrong else torch.arange(4, BOS)
    config = _eagle3_config(decoder, layout, shape, {"draft_vocab_size": len(ids)})
    tensors = _random_eagle3_tensors(config, torch.Generator().manual_seed(_OWN_SEED))
    tensors |= {name: torch.ones(width) for name in tensors if name.endswith("norm.weight")}
    taps = tensors["fc.weight"].shape[1] // width
    tensors["fc.weight"] = torch.eye(width).repeat(1, taps) / (taps * _strength(decoder))
    tensors["layers.0.mlp.down_proj.weight"] *= 0.05
    _attend_by_position(tensors, width)

    stored = stored_tensors(target)
    tensors["norm.weight"] = stored[_only(stored, _FINAL_NORMS)] + decoder.final_norm.weight_offset
    tensors["lm_head.weight"] = stored[_only(stored, r"lm_head\.weight$")][ids]
    return _save_eagle3(folder, config, tensors, ids, decoder.vocab_size)


def _attend_by_position(tensors, width):
    """With a constant query and key, RoPE makes a head's score largest at the distance that the query is turned by."""
    attention = {name.removeprefix("layers.0.self_attn."): tensor for name, tensor in tensors.items()}
    head_size = width // 2
    frequencies = _ROPE_THETA ** -(torch.arange(0, head_size, 2) / head_size)

    def turned_back(distance):
        return 10 * torch.cat([(distance * frequencies).cos(), -(distance * frequencies).sin()])

    placed = slice(0, 2 * width)
    attention["q_proj.weight"][placed] = attention["k_proj.weight"][placed] = 0
    attention["q_proj.bias"][placed] = torch.cat([turned_back(distance) for distance in (0, 0, 1, 1)])
    attention["k_proj.bias"][placed] = turned_back(0).repeat(4)
    attention["v_proj.weight"][placed] = torch.eye(width, 2 * width).repeat(2, 1)
    attention["v_proj.bias"][:] = attention["o_proj.bias"][:] = 0
    attention["o_proj.weight"] *= 0.15
    attention["o_proj.weight"][:, placed] = torch.cat([torch.eye(width), -torch.eye(width)], dim=1)


def _eagle3_config(target, layout, shape, fields):
    layers = {"model_type": "llama", "vocab_size": target.vocab_size, "hidden_size": target.hidden_size}
    layers |= {"num_hidden_layers": 1, "intermediate_size": 96, "rms_norm_eps": 1e-5, "rope_theta": _ROPE_THETA}
    layers |= {"max_position_embeddings": 32} | shape
    # The usual three layers are different ones only in a model of seven or more.
    count = len(target.layers)
    taps = [0, count // 2, count - 1] if count < 7 else None
    if layout == "speculators":
        named = {"architectures": ["Eagle3DraftModel"], "speculators_model_type": "eagle3"}
        return named | {"transformer_layer_config": layers, "eagle_aux_hidden_state_layer_ids": taps} | fields
    left = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in taps]}} if taps else {}
    return {"architectures": ["LlamaForCausalLMEagle3"]} | layers | left | fields


def _random_eagle3_tensors(config, generator):
    layers = config.get("transformer_layer_config", config)
    width, head_size, mlp_size = layers["hidden_size"], layers["head_dim"], layers["intermediate_size"]
    queries, keys = layers["num_attention_heads"] * head_size, layers["num_key_value_heads"] * head_size
    taps = len(config.get("eagle_aux_hidden_state_layer_ids") or range(3))
    matrices = {"fc": (width, taps * width), "lm_head": (config["draft_vocab_size"], width)}
    norms = {"norm": width, "layers.0.hidden_norm": width}
    norms |= {"input_norm": taps * width} if config.get("norm_before_fc") else {}
    norms |= {f"fc_norm.{tap}": width for tap in range(taps) if config.get("fc_norm")}
    for index in range(layers["num_hidden_layers"]):
        inputs = width if index else 2 * width
        attention, mlp = f"layers.{index}.self_attn", f"layers.{index}.mlp"
        matrices |= {f"{attention}.q_proj": (queries, inputs), f"{attention}.o_proj": (width, queries)}
        matrices |= {f"{attention}.k_proj": (keys, inputs), f"{attention}.v_proj": (keys, inputs)}
        matrices |= {f"{mlp}.gate_proj": (mlp_size, width), f"{mlp}.up_proj": (mlp_size, width)}
        matrices |= {f"{mlp}.down_proj": (width, mlp_size)}
        norms |= {f"layers.{index}.input_layernorm": width, f"layers.{index}.post_attention_layernorm": width}
        if layers["model_type"] == "qwen3":
            norms |= {f"{attention}.q_norm": head_size, f"{attention}.k_norm": head_size}

    tensors = {f"{name}.weight": _matrix(generator, *shape) for name, shape in matrices.items()}
    tensors |= {f"{name}.weight": 1 + _noise(generator, size) for name, size in norms.items()}
    if layers.get("attention_bias"):
        tensors |= {f"{name}.bias": _noise(generator, rows) for name, (rows, _) in matrices.items() if "attn" in name}
    return tensors


def _save_eagle3(folder, config, tensors, target_ids, target_vocab_size):
    if len(target_ids) < target_vocab_size:
        tensors["d2t"] = target_ids - torch.arange(len(target_ids))
        tensors["t2d"] = torch.isin(torch.arange(target_vocab_size), target_ids)
    if "speculators_model_type" not in config:
        tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def with_random_mtp(target, folder, seed=0):
    """A copy of a DeepSeek V3 or V3.2, GLM-5, Kimi, Qwen3-Next or Qwen3.5 that has an MTP layer, as they publish it."""
    generator = torch.Generator().manual_seed(seed)
    decoder = read_spec(target).decoder
    width = decoder.hidden_size
    tensors = stored_tensors(target)

    def shuffled(tensor):
        return tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)].view_as(tensor)

    layer = {name: shuffled(tensors[stored]) for name, stored in sorted(_sources_of_mtp(tensors).items())}
    norms = [1 - decoder.final_norm.weight_offset + _noise(generator, width) for _ in range(3)]
    return _save_mtp(target, folder, tensors, layer, _matrix(generator, width, 2 * width), *norms)


def with_good_mtp(target, folder):
    """As `with_random_mtp`, of a `predictable` target.

    One attention layer of the target is made nearly as strong as its embedding, and the head has a copy of that. So it
    is right only if it has the KV of the whole sequence.
    """
    decoder = read_spec(target).decoder
    width, strength = decoder.hidden_size, _strength(decoder)
    tensors = stored_tensors(target)
    sources = _sources_of_mtp(tensors)
    is_gated = getattr(decoder.attentions[0], "has_output_gate", False)
    tensors[sources["self_attn.o_proj.weight"]] *= strength * (2 if is_gated else 1)
    layer = {name: tensors[stored].clone() for name, stored in sources.items()}
    of_state = 0.3 * _matrix(torch.Generator().manual_seed(_OWN_SEED), width, width)
    projection = torch.cat([strength * torch.eye(width), of_state], dim=1)
    plain_norms = [torch.full((width,), 1 - decoder.final_norm.weight_offset) for _ in range(2)]
    final_norm = tensors[_only(tensors, _FINAL_NORMS)].clone()
    return _save_mtp(target, folder, tensors, layer, projection, *plain_norms, final_norm)


def _sources_of_mtp(tensors):
    """For each tensor of an MTP layer, one of the target's like it: the first attention's, and the last MLP's."""
    layers = {}
    for stored in tensors:
        if found := re.search(r"model\.layers\.(\d+)\.(.*)", stored):
            layers.setdefault(int(found[1]), {})[found[2]] = stored
    attending = min(index for index, layer in layers.items() if "self_attn.o_proj.weight" in layer)
    mixer = {name: stored for name, stored in layers[attending].items() if not name.startswith("mlp.")}
    return mixer | {name: stored for name, stored in layers[max(layers)].items() if name.startswith("mlp.")}


def _save_mtp(target, folder, tensors, layer, projection, embedding_norm, state_norm, final_norm):
    spec = read_spec(target)
    parts = (projection, embedding_norm, state_norm, final_norm)
    if spec.model_type.startswith("qwen"):
        names = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        head = {f"mtp.layers.0.{name}": tensor for name, tensor in layer.items()}
        head |= {f"mtp.{name}.weight": part for name, part in zip(names, parts, strict=True)}
        fields = {} if spec.model_type == "qwen3_next" else {"mtp_num_hidden_layers": 1}
        return _saved_copy(target, folder, tensors | head, **fields)

    embedding = _only(tensors, _EMBEDDINGS)
    names = ("eh_proj", "enorm", "hnorm", "shared_head.norm", "embed_tokens", "shared_head.head")
    parts += (tensors[embedding].clone(), tensors[_only(tensors, r"lm_head\.weight$")].clone())
    layer |= {f"{name}.weight": part for name, part in zip(names, parts, strict=True)}
    prefix = f"{embedding.removesuffix('embed_tokens.weight')}layers.{len(spec.decoder.layers)}"
    head = {f"{prefix}.{name}": tensor for name, tensor in layer.items()}
    return _saved_copy(target, folder, tensors | head, num_nextn_predict_layers=1)


def good_draft_model(target, folder, vocab_size=None):
    """For a `predictable` target: a windowed and a full layer, at random, between the target's two ends.

    Its vocabulary may be cut or padded. A padding token has a logit so large that it must not be looked at.
    """
    decoder = read_spec(target).decoder
    size = vocab_size or decoder.vocab_size
    shape = {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "head_dim": 8, "vocab_size": size}
    save_checkpoint(hf.MinistralConfig(**WINDOWED | shape | {"hidden_size": decoder.hidden_size}), folder, seed=1)
    tensors, stored = stored_tensors(folder), stored_tensors(target)
    shared = min(size, decoder.vocab_size)
    embedding = stored[_only(stored, _EMBEDDINGS)] * decoder.embedding_scale
    tensors["model.embed_tokens.weight"][:shared] = embedding[:shared]
    tensors["model.norm.weight"] = stored[_only(stored, _FINAL_NORMS)] + decoder.final_norm.weight_offset
    tensors["lm_head.weight"] *= 100
    tensors["lm_head.weight"][:shared] = stored[_only(stored, r"lm_head\.weight$")][:shared]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def perturbed_copy(target, folder, noise=0.02):
    """A draft model for any target without recurrent layers, `predictable` or not. It needs all of its KV."""
    generator = torch.Generator().manual_seed(_OWN_SEED)
    tensors = dict(sorted(stored_tensors(target).items()))
    for name, tensor in tensors.items():
        if tensor.dim() > 1 and tensor.is_floating_point():
            tensors[name] = tensor + noise * tensor.std() * torch.randn(tensor.shape, generator=generator)
    return _saved_copy(target, folder, tensors)


def _saved_copy(source, folder, tensors, **fields):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(fields)
    config |= {name: value for name, value in fields.items() if name in config}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _only(tensors, pattern):
    [name] = [name for name in tensors if re.search(pattern, name) and "vision" not in name]
    return name


def _matrix(generator, outputs, inputs):
    return torch.randn(outputs, inputs, generator=generator) * 1.2 / inputs**0.5


def _noise(generator, size):
    return 0.3 * torch.randn(size, generator=generator)
