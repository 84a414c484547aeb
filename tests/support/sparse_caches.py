"""The caches of the published models with sparse and compressed attention."""

from transom.transceiver.cache_specs import BufferSpec, EntrySpec, KvSpec

_SPARSE_MLA = [KvSpec(1, 576, is_latent=True, rope_size=64), EntrySpec(128, is_indexer=True)]
V3_2 = _SPARSE_MLA * 61
GLM_5 = _SPARSE_MLA * 78

_WINDOW = KvSpec(1, 512, window=128, is_latent=True, rope_size=64)
_INDEXER = [EntrySpec(128, 4, is_indexer=True), *[BufferSpec(128, 4, overlaps=True, is_indexer=True)] * 4]
_BY_4 = [_WINDOW, EntrySpec(512, 4, rope_size=64), *[BufferSpec(512, 4, overlaps=True)] * 4, *_INDEXER]
_BY_128 = [_WINDOW, EntrySpec(512, 128, rope_size=64), *[BufferSpec(512, 128)] * 2]
V4_FLASH = [_WINDOW] * 2 + (_BY_4 + _BY_128) * 20 + _BY_4
