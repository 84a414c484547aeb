"""Layers of the largest families at their published widths, with few experts, a small vocabulary and made-up weights.

A step runs on a cache of noise, so that it reaches well past the indexers' top-k without a long prefill.
"""

import zlib

import numpy as np
import torch

from support.checkpoints import BOS, EOS, VOCAB, folder_with_config
from transom.services.engine.execution.model_runner import view_of
from transom.services.kernels.batch import flat_batch
from transom.services.kvcache.layout import Layout
from transom.services.models.config import read_spec
from transom.services.models.decoder import load_decoder
from transom.services.models.loading.shard import Shard
from transom.services.models.loading.weights import Weights
from transom.services.models.ranks import Ranks
from transom.transceiver.sharding import Sharding

EXPERTS = 4
TOKENS_PER_BLOCK = 32
# A decode, and a chunk in whose middle entries of 4 and of 128 tokens end.
SPANS = ((2300, 2301), (4219, 4227))
_CACHE_SCALE = 2  # so that attention has favourites, and does not average its values away
_FEW = {"vocab_size": VOCAB, "num_hidden_layers": 1, "num_experts_per_tok": 2, "hidden_act": "silu"}
_FEW |= {"bos_token_id": BOS, "eos_token_id": EOS}
_MLA = _FEW | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_MLA |= {"hidden_size": 7168, "q_lora_rank": 1536, "num_attention_heads": 64, "num_key_value_heads": 64}
_MLA |= {"moe_intermediate_size": 2048, "n_routed_experts": EXPERTS, "n_shared_experts": 1, "first_k_dense_replace": 0}
_MLA |= {"n_group": 1, "topk_group": 1}
_INDEXER = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
CONFIGS = {
    "kimi_k25": {"text_config": _MLA | {"model_type": "kimi_k2", "max_position_embeddings": 262_144}},
    "minimax_m2": _FEW
    | {"hidden_size": 3072, "num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128, "rotary_dim": 64}
    | {"intermediate_size": 1536, "num_local_experts": EXPERTS, "max_position_embeddings": 196_608},
    "deepseek_v32": _MLA
    | _INDEXER
    | {"num_attention_heads": 128, "num_key_value_heads": 128, "n_group": 2, "max_position_embeddings": 163_840},
    "glm_moe_dsa": _MLA
    | _INDEXER
    | {"hidden_size": 6144, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32}
    | {"max_position_embeddings": 202_752},
    # V4-Flash has three kinds of layer. The first of these also routes by token.
    "deepseek_v4": _FEW
    | _INDEXER
    | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1, "index_topk": 512}
    | {"hidden_size": 4096, "num_attention_heads": 64, "head_dim": 512, "qk_rope_head_dim": 64, "sliding_window": 128}
    | {"q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "hc_mult": 4, "hc_sinkhorn_iters": 20}
    | {"moe_intermediate_size": 2048, "n_routed_experts": EXPERTS, "max_position_embeddings": 1 << 20},
}


class MadeUpWeights(Weights):
    """The same for every backend. A matrix's rows are overlapping runs of one vector of noise, which is quick."""

    def reader(self, name, *shape, dtypes=(), **_):
        return lambda: self._make_up(name, shape, is_table="I64" in dtypes)

    @staticmethod
    def _make_up(name, shape, is_table):
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        if is_table:
            return torch.rand(shape[0], EXPERTS, generator=generator).argsort()[:, : shape[1]]
        if len(shape) != 2:
            return 0.2 * torch.randn(shape, generator=generator) + ("norm" in name)
        scale = 1 if "embed" in name else shape[1] ** -0.5
        noise = scale * torch.randn(sum(shape), generator=generator)
        return noise.bfloat16().as_strided(shape, (1, 1)).contiguous()


class Layers:
    """A model of one of `CONFIGS`, loaded on a backend."""

    def __init__(self, model_type, folder, backend, dtype, device="cpu", **changes):
        config = CONFIGS[model_type] | changes
        spec = read_spec(folder_with_config(folder, model_type=model_type, **config))
        self._layout = Layout.for_sharding(spec.caches, Sharding(1, TOKENS_PER_BLOCK), dtype.itemsize, None)
        self._backend, self._dtype, self._device = backend, dtype, device
        weights = MadeUpWeights([], spec.tensor_names, spec.quantization)
        shard = Shard(weights, backend, dtype, Ranks(), spec.decoder.hidden_size, TOKENS_PER_BLOCK)
        self._decoder = load_decoder(shard, spec.decoder, self._layout.slots, 8192, kv_only=False)

    def step(self, spans=SPANS):
        """Return the final hidden state of every token."""
        batch, pages = _batch_of(self._layout, spans)
        items = self._layout.page_bytes // self._dtype.itemsize
        noise = _CACHE_SCALE * torch.randn(pages, items, generator=torch.Generator().manual_seed(0))
        pool = noise.bfloat16().to(self._device, self._dtype).view(torch.uint8)
        pools = [self._backend.array(view_of(pool, group, self._dtype)) for group in self._layout.groups]
        batch = batch.converted(lambda array: self._backend.array(torch.from_numpy(array)))
        with torch.inference_mode():
            return self._backend.tensor(self._decoder.forward(batch, pools, ())).float()


def _batch_of(layout, spans):
    """Also return how many pages it needs. Each block that the step reads or writes has its own."""
    offsets = np.zeros((len(layout.groups), len(spans)), np.int32)
    pages = 0
    for number, group in enumerate(layout.groups):
        for sequence, (start, end) in enumerate(spans):
            first_block = group.spec.first_live_token(start) // TOKENS_PER_BLOCK
            offsets[number, sequence] = pages - first_block * group.pages_per_block
            pages += (layout.blocks_for(end) - first_block) * group.pages_per_block
    starts, ends = np.array(spans, np.int32).T
    rows = np.arange((ends - starts).sum(), dtype=np.int32)
    return flat_batch(7 * rows % VOCAB, starts, ends - starts, rows, offsets, np.arange(pages, dtype=np.int32)), pages


def relative_errors(ours, theirs):
    """For each token."""
    return (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
