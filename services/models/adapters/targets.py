"""The linear layers of a model that an adapter may change, and which of them a module of PEFT's is."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from transom import TransomError
from transom.services.models.layers.specs import DecoderSpec
from transom.services.models.loading.names import TOWERS
from transom.services.models.quantization.matrices import MatrixSpec
from transom.services.models.spec import ModelSpec

HEAD = "lm_head"
_ROUTED_EXPERT = re.compile(r"\.experts(\.|$)")


def adaptable_matrices(
    spec: DecoderSpec, ranks: int = 1, stage: range | None = None, kv_only: bool = False
) -> Iterator[MatrixSpec]:
    """As `DecoderSpec.matrices`. A tied head counts, since an adapter changes it and not the embedding."""
    linear_parts = replace(spec, tied_embeddings=False, learned_positions=False, hyper_connections=None)
    for matrix in linear_parts.matrices(ranks, stage, kv_only):
        if matrix.role != "embedding" and not matrix.is_routed:
            yield matrix


class Targets:
    """They are those of the whole model, so that every role and stage accepts the same adapters."""

    def __init__(self, spec: ModelSpec, has_towers: bool) -> None:
        self._names = spec.tensor_names
        self._has_towers = has_towers
        self._matrices = self._by_stored_name(adaptable_matrices(spec.decoder))
        self._embeddings = self._by_stored_name(
            matrix for matrix in spec.decoder.matrices(ranks=1) if matrix.name.startswith("embed_")
        )

    def find(self, module: str) -> MatrixSpec | None:
        return self._matrices.get(self._normalize(module))

    def find_embedding(self, module: str) -> MatrixSpec | None:
        return self._embeddings.get(self._normalize(module))

    def is_in_a_tower(self, module: str) -> bool:
        """Whether it is in the half of a multimodal model that text never passes through."""
        return self._has_towers and TOWERS.match(self._normalize(module)) is not None

    def refusal(self, tensor: str, module: str) -> TransomError:
        if _ROUTED_EXPERT.search(module):
            return TransomError(f"its tensor {tensor} is for routed experts, and adapting those is not supported")
        return TransomError(f"its tensor {tensor} matches no linear layer of the model")

    def _by_stored_name(self, matrices: Iterable[MatrixSpec]) -> dict[str, MatrixSpec]:
        return {self._names.translate(f"{matrix.name}.weight"): matrix for matrix in matrices}

    def _normalize(self, module: str) -> str:
        return self._names.normalize(f"{module}.weight")
